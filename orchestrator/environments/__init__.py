"""What the policy acts on, and the pool that lends its sessions to rollouts."""
