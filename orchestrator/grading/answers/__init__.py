"""The built-in graders that compare a reply with the task's answer."""
