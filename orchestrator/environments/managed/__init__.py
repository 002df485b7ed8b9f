"""Starts, watches, scales and stops the servers of an environment whose section has `server`."""
