"""Advantages and statistics. Only scored rollouts enter either."""

import math
from collections.abc import Sequence

from orchestrator.calls.replica_table import ReplicaTable
from orchestrator.config.training import Advantage
from orchestrator.training_types import Batch, BatchStats, Group

# Keeps rewards that differ by a rounding error from being scaled up to a full unit.
_SMALLEST_STD = 1e-6


def advantages(rewards: Sequence[float], kind: Advantage) -> list[float]:
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    count, mean = len(rewards), mean_of(rewards)
    centred = [reward - mean for reward in rewards]
    if kind == "standardised":
        scale = 1 / (math.hypot(*centred) / math.sqrt(count - 1) + _SMALLEST_STD)
    else:
        scale = count / (count - 1) if kind == "leave_one_out" else 1.0
    return [value * scale for value in centred]


def set_advantages(group: Group, kind: Advantage) -> None:
    scored = [(rollout, rollout.reward) for rollout in group.rollouts if rollout.reward is not None]
    for (rollout, _), value in zip(scored, advantages([reward for _, reward in scored], kind), strict=True):
        rollout.advantage = value


def staleness(groups: Sequence[Group], version: int | None) -> list[int]:
    versions = (r.policy_version for group in groups for r in group.rollouts if r.reward is not None)
    return [] if version is None else [max(version - own, 0) for own in versions if own is not None]


def has_unknown_weights(batch: Batch, table: ReplicaTable) -> bool:
    """Whether a stale replica sampled a turn. Calls that bypass the policy have no version either."""
    return any(state.doubts for state in table.replicas.values()) and any(
        turn.policy_version is None
        for rollout in batch.rollouts
        if rollout.trajectory and rollout.reward is not None
        for turn in rollout.trajectory.policy_turns
    )


def statistics(groups: Sequence[Group], version: int | None, waited_s: float) -> BatchStats:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    turns = [turn for rollout in rollouts if rollout.trajectory for turn in rollout.trajectory.policy_turns]
    mean, lags = mean_of(rewards) if rewards else None, staleness(groups, version)
    if len(lags) < len(rewards):
        lags = []  # a figure for the rest would pass for that of the batch
    std = None if mean is None else math.dist(rewards, [mean] * len(rewards)) / math.sqrt(len(rewards))
    return BatchStats(
        rollouts=len(rollouts),
        scored=len(rewards),
        mean_reward=mean,
        reward_std=std,
        uniform_groups=sum(len({r.reward for r in group.rollouts} - {None}) == 1 for group in groups),
        mean_staleness=mean_of(lags) if lags else None,
        max_staleness=max(lags, default=None),
        prompt_tokens=sum(turn.prompt_tokens for turn in turns),
        completion_tokens=sum(turn.completion_tokens for turn in turns),
        waited_s=waited_s,
    )


def mean_of(values: Sequence[float]) -> float:
    return math.fsum(value / len(values) for value in values)
