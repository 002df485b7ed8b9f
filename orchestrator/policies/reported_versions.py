"""Reads from a chat completion which weights the server says have sampled it. No I/O."""

from collections.abc import Iterable
from typing import Any

from orchestrator.calls.replica_table import ReplicaState
from orchestrator.errors import RetryLater
from orchestrator.types import Reply

WRONG_WEIGHTS = "wrong_weights"
"""The kind of fault when a server does not have the weights that it was known to have."""


def version_in(label: object) -> int | None:
    """None for a label that we did not set, such as "default" on a server that has just started."""
    text = str(label)
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 16 else None


def version_spans(completion: dict[str, Any], tokens: int) -> list[tuple[int, int, int]]:
    """`(version, start, end)`. If the server names only its latest version, that is an empty span."""
    metadata = completion.get("metadata") or {}
    given = completion["choices"][0].get("weight_versions") or metadata.get("weight_versions")
    if not given and (latest := metadata.get("weight_version")) is not None:
        given = [{"version": latest, "start": tokens, "end": tokens}]
    spans = []
    for span in given or ():
        if (version := version_in(span["version"])) is None:
            raise RetryLater(f"it calls its weights {span['version']!r:.100}", kind=WRONG_WEIGHTS)
        spans.append((version, int(span["start"]), int(span["end"])))
    return spans


def known_spans(given: Iterable[dict[str, Any]]) -> list[tuple[int, int, int]] | None:
    """For a server whose labels the trainer sets. None unless each label is a version."""
    spans = [(version_in(span["version"]), int(span["start"]), int(span["end"])) for span in given]
    known = [(version, start, end) for version, start, end in spans if version is not None]
    return known if known and len(known) == len(spans) else None


def version_of(reply: Reply, sent: ReplicaState, now: ReplicaState, at_server: bool) -> int | None:
    """The oldest version that had a part in the reply, from its replica's state before and after the call."""
    if now.doubts != sent.doubts:
        if at_server:
            raise RetryLater("its weights became unknown during the call", kind=WRONG_WEIGHTS)
        return None  # a proxy may have held the call until the server was back
    if not (spans := reply.version_spans) or sent.version is None:
        return sent.version
    oldest = min(version for version, _, _ in spans)
    if oldest < sent.version and oldest != now.version:  # the trainer may have gone back meanwhile
        raise RetryLater(f"it has the version {oldest}, and not {sent.version}", kind=WRONG_WEIGHTS)
    if spans[0][1] == 0:
        return oldest
    reply.version_spans = [(oldest, 0, spans[-1][2])] if oldest == sent.version else None
    return min(oldest, sent.version)
