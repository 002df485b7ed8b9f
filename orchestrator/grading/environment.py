"""The environment's own reward: the sum over its steps.

The verdict depends on the trajectory alone. Going by what other episodes earned would make it depend on
the order in which they finish.
"""

from orchestrator.errors import Refused
from orchestrator.types import Score, StopReason, Trajectory


class EnvironmentReward:
    def score(self, trajectory: Trajectory) -> Score:
        turns = trajectory.turns
        unrewarded = all(turn.reward is None for turn in turns)
        if unrewarded and (reason := _never_scored(trajectory)):
            raise Refused(f"{reason} and no step gave a reward; add a grader", kind="no_reward")
        rewards = [turn.reward or 0.0 for turn in turns]
        total = sum(rewards, 0.0)
        # Only the user knows what these should cost, and says so with metric_weights.
        metrics = {
            "reward": total,
            "invalid_actions": float(sum("invalid_action" in turn.info for turn in turns)),
            "unrewarded": float(unrewarded),
        }
        note = f"stopped by {trajectory.stop_reason} before any reward" if unrewarded else None
        return Score(total, metrics, note, rewards)


def _never_scored(trajectory: Trajectory) -> str | None:
    """Why 0 would be our invention. Otherwise a limit came first, and the episode has earned nothing.

    Failing those too would hide a policy's worst episodes from its mean.
    """
    if trajectory.stop_reason is StopReason.DONE:
        return "the episode ended"
    # Most tool servers never reward. Their episodes that end fail, so zeros would be all that is scored.
    if any("tool_calls" in turn.info for turn in trajectory.turns):
        return "tools were called"
    return None
