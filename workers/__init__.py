"""Programs that the library starts in another process. They import `orchestrator`, never the reverse."""
