"""Reads a rollout's token records for the trainer adapters."""

from typing import NamedTuple

from orchestrator.errors import ConfigError
from orchestrator.types import Message, Rollout, StopReason, TokenRecord, Trajectory

NO_TOKENS = (
    "the policy gave no token ids, so there is nothing to train on. Set policy.tokens to vllm, sglang or "
    "llama.cpp, or return the ids from a Python policy."
)


class Response(NamedTuple):
    ids: list[int]
    mask: list[int]
    logprobs: list[float] | None


def records_of(rollout: Rollout) -> list[TokenRecord]:
    """The token records to train on. A rollout without a reward has none, however far it got."""
    found = rollout.trajectory.tokens if rollout.trajectory and rollout.reward is not None else []
    return [record.as_lists() for record in found]


def replies(trajectory: Trajectory) -> list[Message]:
    """One for each of `all_turns`."""
    found = [trajectory.messages[turn.message] for turn in trajectory.turns]
    for branch in trajectory.branches:
        found += (branch.messages[turn.message - branch.shared] for turn in branch.turns)
    return found


def were_withheld(rollout: Rollout) -> bool:
    """Whether it had records that would spell a secret. Its policy then does give ids."""
    return rollout.trajectory is not None and rollout.trajectory.tokens_withheld


def response_of(record: TokenRecord, *, logprobs: bool, limit: int | None) -> Response:
    """verl and slime want a number for every logprob, so a token that has none is masked."""
    if limit is not None and limit < 1:
        raise ConfigError("response_length must be at least 1")
    ids, mask, known = record.response_ids[:limit], record.mask[:limit], record.logprobs[:limit]
    if not logprobs:
        return Response(ids, mask, None)
    mask = [0 if value is None else bit for bit, value in zip(mask, known, strict=True)]
    if not any(bit and value is not None for bit, value in zip(record.mask, record.logprobs, strict=True)):
        raise ConfigError("the policy gave no logprobs. Ask it for them, or pass logprobs=False.")
    return Response(ids, mask, [value or 0.0 for value in known])


def was_cut(rollout: Rollout, record: TokenRecord, response: Response) -> bool:
    ended = rollout.trajectory is not None and rollout.trajectory.stop_reason is StopReason.DONE
    return not ended or len(response.ids) < len(record.response_ids)


def turn_rewards(rollout: Rollout, record: TokenRecord) -> list[float]:
    """The rewards of the record's turns. Empty unless a grader gave rewards by turn.

    Graders give them to the main line, so a turn in a branch has earned 0.
    """
    rewards = rollout.turn_rewards or []
    return [rewards[turn] if turn < len(rewards) else 0.0 for turn, _, _ in record.spans] if rewards else []


def versions(rollout: Rollout, record: TokenRecord) -> list[int]:
    """Empty if any is unknown, since the others would pass for all."""
    turns = rollout.trajectory.all_turns if rollout.trajectory else []
    found: list[int | None] = []
    for turn in (turns[number] for number, _, _ in record.spans):
        found += [version for version, _, _ in turn.version_spans or ()] or [turn.policy_version]
    return [] if None in found else [version for version in found if version is not None]
