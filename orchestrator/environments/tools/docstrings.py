"""Splits a docstring into what a tool does and what its parameters mean.

Google and Sphinx parameter lists are understood. Any other text stays in the description, so the model
still reads it.
"""

import inspect
import re
from collections.abc import Collection

_HEADING = re.compile(r"(Args|Arguments|Parameters|Keyword Args):")
_GOOGLE = re.compile(r"(\w+)(?: *\(.*?\))? *:(.*)")
_SPHINX = re.compile(r":param (?:[^:]* )?(\w+):(.*)")


def split(docstring: str, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    kept: list[str] = []
    meanings: dict[str, str] = {}
    for head, body in _blocks(inspect.cleandoc(docstring).splitlines()):
        if _HEADING.fullmatch(head.strip()):
            rest = []
            for entry, more in _blocks(body):
                if not _take(_GOOGLE, entry, more, parameters, meanings):
                    rest += [entry, *more]
            kept += [head, *rest] if any(rest) else rest
        elif not _take(_SPHINX, head, body, parameters, meanings):
            kept += [head, *body]
    return "\n".join(kept).strip(), meanings


def _take(
    pattern: re.Pattern[str], head: str, body: list[str], names: Collection[str], meanings: dict[str, str]
) -> bool:
    found = pattern.fullmatch(head.strip())
    if found is None or found[1] not in names:
        return False
    meanings[found[1]] = " ".join(" ".join([found[2], *body]).split())
    return True


def _blocks(lines: list[str]) -> list[tuple[str, list[str]]]:
    """Each line, with the blank or deeper lines that follow it."""
    blocks: list[tuple[str, list[str]]] = []
    for line in lines:
        if blocks and (not line.strip() or _indent(line) > _indent(blocks[-1][0])):
            blocks[-1][1].append(line)
        elif line.strip():
            blocks.append((line, []))
    return blocks


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
