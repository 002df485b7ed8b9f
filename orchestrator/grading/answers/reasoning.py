"""Removes a model's reasoning from its reply in linear time, so that a thought never passes as an answer."""

import re

from orchestrator.util import lazy

_NAMES = "think|thinking|thought|reasoning|scratchpad|seed:think|mm:think|longcat_think"
_PAIRS = {
    **{f"<{name}>": f"</{name}>" for name in _NAMES.split("|")},
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|inner_prefix|>": "<|inner_suffix|>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}
_TAG = lazy.pattern("|".join(map(re.escape, [*_PAIRS, *_PAIRS.values()])), re.IGNORECASE | re.ASCII)
# Harmony's channels, as a server shows them when it drops the special tokens.
_BARE_ANALYSIS, _BARE_FINAL = lazy.pattern(r"analysis[A-Z][a-z ]"), "assistantfinal"
_TEMPLATE_TOKEN = lazy.pattern(
    r"<\|start\|>assistant|<end_of_turn>|<turn\|>|<｜end▁of▁sentence｜>"
    r"|<\|(?:return|end|im_end|eot_id|endoftext|(?:START|END)_RESPONSE|(?:begin|end)_of_solution)\|>"
)

UNFINISHED = "the reasoning block is never closed"


def without_reasoning(reply: str) -> str | None:
    """The trimmed text outside reasoning blocks, or None if the reply ends inside one."""
    if _BARE_FINAL in reply:
        reply = reply.rpartition(_BARE_FINAL)[2]
    elif reply.startswith("analysis") and _BARE_ANALYSIS.match(reply):
        return None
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
    return None if awaited else _TEMPLATE_TOKEN.sub("", "\n".join([*kept, reply[start:]])).strip()


def has_reasoning_tag(text: str) -> bool:
    return _TAG.search(text) is not None


def marks_reasoning(reply: str) -> bool:
    """Whether the reply itself shows where reasoning begins or ends."""
    return has_reasoning_tag(reply) or _BARE_FINAL in reply or bool(_BARE_ANALYSIS.match(reply))
