"""An engine over HTTP, for trainers in other processes."""
