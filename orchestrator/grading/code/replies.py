"""Finds the code in a reply."""

import re
import textwrap
from collections.abc import Collection
from typing import NamedTuple

from orchestrator.grading.code.problems import Problem

_FENCE = re.compile(r"([ \t]*)(`{3,}|~{3,})[ \t]*([^\s`]*)[^`]*")
_FENCE_AFTER_PROSE = re.compile(r"()(?<!`)(```)([\w+#]+)[ \t]*$")
_MARKER = re.compile(
    r"^(?:(\[PYTHON\]|\[BEGIN\]|<(?:code|answer|solution)>)|\[/PYTHON\]|\[DONE\]|</(?:code|answer|solution)>)"
    r"[ \t]*$",
    re.MULTILINE,
)
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_SIGNATURE = re.compile(r"(def|class) .*:( *(pass|\.\.\.))?|pass|\.\.\.|#.*|")
_PRINTS = re.compile(
    r"print|write|cout|console\.log|puts|^[ \t]*(main|solve)\(\)", re.MULTILINE | re.IGNORECASE
)
_CODE_START = re.compile(r"^(?:def |class |import |from \S+ import |@)", re.MULTILINE)
_SENTENCE = re.compile(r"^[A-Z][a-z]+,? [a-z`]", re.MULTILINE)
_WHOLE_PROGRAM = re.compile(r"\binput\b|stdin|\bopen\(0|\bmain\b")
_RETURNS = re.compile(r"\b(return|yield)\b")
_TAGS = [
    {"python", "python3", "py", "py3"},
    {"cpp", "c++", "cc", "cxx"},
    {"javascript", "js", "node"},
    {"rust", "rs"},
    {"go", "golang"},
]
_MOST_BLOCKS = 20


class Code(NamedTuple):
    readings: list[str]
    """Ways to take it. The first that compiles is run."""
    prelude: str = ""
    other_blocks: tuple[str, ...] = ()
    marked: bool = True
    """Whether the reply said that this is code."""


def find_code(reply: str, problem: Problem, language: str = "python") -> Code | None:
    """The last block that defines what the tests call. A reply without blocks is all code."""
    reply = reply.replace("\r\n", "\n")
    blocks = _blocks(reply, next((tags for tags in _TAGS if language in tags), {language}))
    if not (candidates := [block for block in blocks or [reply] if block.strip()]):
        return None
    names = "|".join(map(re.escape, problem.wanted))
    wanted = re.compile(rf"^[ \t]*(?:(?:def|class) +(?:{names})\b|(?:{names}) *=(?!=))", re.MULTILINE)
    fitting = [b for b in candidates if (wanted if names else _WHOLE_PROGRAM).search(_COMMENT.sub("", b))]
    # An explanation may quote parts of the solution after it.
    whole = list(filter(_has_body if names else _PRINTS.search, fitting))
    code = (whole or fitting or candidates)[-1]
    if problem.stub and not fitting:
        body = next(filter(_RETURNS.search, reversed(candidates)), code)  # examples may follow it
        return Code(_continuations(problem.stub, body), marked=bool(blocks))
    others = [block for block in candidates[-_MOST_BLOCKS:] if block is not code]
    # Only if need be, since dedent also changes blank lines inside strings.
    readings = [textwrap.dedent(code), code] if code.lstrip("\n")[0] in " \t" else [code]
    if not blocks and language == "python" and (start := _CODE_START.search(code)):
        readings.append(_SENTENCE.split(code[start.start() :])[0])
    if problem.stub:  # it may be a body that has a variable of the same name
        readings += _continuations(problem.stub, code)
    if not names and language == "python":  # APPS and LiveCodeBench allow `return` at the top level
        readings.append(f"def __program():\n{textwrap.indent(code, '    ')}\n__program()")
    return Code(readings, problem.prelude, tuple(others), bool(blocks))


def starts_with_code(reply: str) -> bool:
    """With a block, a definition or the indented body of a function. Reasoning starts with prose."""
    start = reply.lstrip("\r\n")
    opens = _CODE_START.match(start.lstrip()) or _MARKER.match(start)
    return (
        bool(opens) or start.startswith(("  ", "\t")) or start.lstrip().startswith(("```", "~~~", "#include"))
    )


def _has_body(block: str) -> bool:
    return not all(_SIGNATURE.fullmatch(line.strip()) for line in block.split("\n"))


def _continuations(stub: str, body: str) -> list[str]:
    """A body may have lost its indentation, on every line or only on the first."""
    indented = [textwrap.indent(textwrap.dedent(body), "    "), "    " + body.lstrip()]
    bodies = [body, *indented] if body.lstrip("\n")[0] in " \t" else [*indented, body]
    return [stub.rstrip(" ") + "\n" * (not stub.rstrip(" ").endswith("\n")) + text for text in bodies]


def _blocks(reply: str, tags: Collection[str]) -> list[str]:
    """Those of the language; failing that, those that name none; failing that, any."""
    if "```" not in reply:
        reply = _MARKER.sub(lambda marker: "```" + next(iter(tags)) * bool(marker[1]), reply)
    found: list[tuple[str, list[str]]] = []
    lines, opening = reply.split("\n"), None
    for line in lines:
        fence = _FENCE.fullmatch(line)
        if opening is None:
            if opening := fence or _FENCE_AFTER_PROSE.search(line):
                found.append((opening[3].lower().partition(":")[0], []))
        elif fence and fence[2].startswith(opening[2]) and len(fence[1]) < len(opening[1]) + 4:
            # With the name of a language it opens the next block. Any other text may follow a closing fence.
            if opening := fence if line[fence.end(2) :][:1].isalpha() else None:
                found.append((opening[3].lower().partition(":")[0], []))
        elif line.rstrip().endswith(opening[2]) and not fence and "#" not in line:
            found[-1][1].append(line.removeprefix(opening[1]).rstrip().removesuffix(opening[2]))
            opening = None
        else:
            found[-1][1].append(line.removeprefix(opening[1]))
    if opening and len(found) == 1 and not opening[3]:
        before = lines[: lines.index(opening[0])]
        if any(line.startswith((" ", "\t")) for line in before):  # the prompt opened the block
            found = [("", before)]
    chosen = [b for b in found if b[0] in tags] or [b for b in found if not b[0]] or found
    return ["\n".join(block) + "\n" for _, block in chosen]
