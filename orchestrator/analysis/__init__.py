"""Reports and exports, read from a run directory."""
