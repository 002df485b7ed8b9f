"""Adapters for trainers: `trl`, `verl` and `slime`. Importing one does not import its trainer."""
