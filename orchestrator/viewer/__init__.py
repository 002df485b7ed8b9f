"""The HTML report and `rollout view`. Pages are drawn on the server, and hold no script."""
