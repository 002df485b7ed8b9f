"""Plays Gymnasium environments. Numpy and Gymnasium are imported only once such a job is built."""
