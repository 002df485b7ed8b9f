"""Decodes the scores of many rollouts at once, and only the parts that a report uses."""

from collections.abc import Iterable

import msgspec


class BriefScore(msgspec.Struct, gc=False):
    """A `Score` without its note and turns."""

    value: float
    metrics: dict[str, float] | None = None
    answer: str | None = None


_decode = msgspec.json.Decoder(list[dict[str, BriefScore]]).decode


def decode_all(texts: Iterable[str]) -> list[dict[str, BriefScore]]:
    return _decode(f"[{','.join(texts)}]")
