"""A trajectory as the ledger stores it. The task is left out: it is stored once for all its rollouts."""

from typing import Any

import msgspec

from orchestrator import codec
from orchestrator.secrets import Secrets
from orchestrator.types import Message, StopReason, Task, Trajectory, Turn


class _Body(msgspec.Struct, omit_defaults=True):
    messages: list[Message]
    turns: list[Turn]
    stop_reason: StopReason | None
    state: Any = None
    tools: list[dict[str, Any]] = []


_decode_body = msgspec.json.Decoder(_Body).decode


def encode_trajectory(trajectory: Trajectory, secrets: Secrets) -> bytes:
    body = _Body(
        trajectory.messages, trajectory.turns, trajectory.stop_reason, trajectory.state, trajectory.tools
    )
    return secrets.mask_json(codec.dumps(body))


def decode_trajectory(data: bytes, task: Task) -> Trajectory:
    return Trajectory(task=task, **msgspec.structs.asdict(_decode_body(data)))
