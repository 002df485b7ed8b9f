"""DashScope agentic RL."""
