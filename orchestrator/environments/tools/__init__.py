"""Offers a user's Python functions to the model as tools."""
