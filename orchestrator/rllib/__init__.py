"""Policies that train against RLlib."""
