"""Work on demand: batches for a trainer, and tasks that callers submit."""
