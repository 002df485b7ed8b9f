"""Speed and scale, measured from outside. Run `python -m benchmarks --help` in the project's root."""
