"""The environment's own reward: the sum over its steps."""

from orchestrator.errors import Refused
from orchestrator.types import Score, StopReason, Trajectory


class EnvironmentReward:
    def score(self, trajectory: Trajectory) -> Score:
        rewards = [turn.reward for turn in trajectory.turns if turn.reward is not None]
        # An episode that was cut short has earned nothing yet. One that ended without a single reward
        # was never scored at all, and 0 would be our invention.
        if not rewards and trajectory.stop_reason is StopReason.DONE:
            raise Refused("the episode ended and no step gave a reward; add a grader", kind="no_reward")
        return Score(sum(rewards, 0.0), turns=[turn.reward or 0.0 for turn in trajectory.turns])
