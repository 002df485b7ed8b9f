"""What writes the replies: a model behind HTTP, or a Python callable."""
