"""Removes a model's reasoning from its reply in linear time, so that a thought never passes as an answer."""

import re

_NAMES = "think|thinking|thought|reasoning|scratchpad|seed:think"
_PAIRS = {
    **{f"<{name}>": f"</{name}>" for name in _NAMES.split("|")},
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_TAG = re.compile("|".join(map(re.escape, [*_PAIRS, *_PAIRS.values()])), re.IGNORECASE | re.ASCII)

UNFINISHED = "the reasoning block is never closed"


def without_reasoning(reply: str) -> str | None:
    """The trimmed text outside reasoning blocks, or None if the reply ends inside one."""
    if "<" not in reply and "[" not in reply and "◁" not in reply:
        return reply.strip()
    kept: list[str] = []
    start, awaited = 0, None
    for match in _TAG.finditer(reply):
        tag = match[0].lower()
        if awaited:
            if tag == awaited:
                start, awaited = match.end(), None
        elif tag in _PAIRS:
            kept.append(reply[start : match.start()])
            awaited = _PAIRS[tag]
        else:
            # Many chat templates put the opening tag in the prompt.
            kept.clear()
            start = match.end()
    return None if awaited else "\n".join([*kept, reply[start:]]).strip()


def has_reasoning_tag(text: str) -> bool:
    return _TAG.search(text) is not None
