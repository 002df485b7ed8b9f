"""Turns the tree of a finished episode into a main line and branches."""

import itertools

from orchestrator.recording.matching import content_of
from orchestrator.recording.tree import Node
from orchestrator.types import Branch, TokenRecord, Trajectory


def main_reply(replies: list[Node], output: str | None) -> Node:
    """The reply that ends the main line: the last in the conversation that `output` came from."""
    source = replies[-1]
    if said := content_of([{"content": output}]).text:
        # An agent may choose among replies, or make a side call after it has its answer.
        equal = (node for node in reversed(replies) if node.content.text == said)
        source = next(equal, source)
    after = {source}
    for node in replies:
        if _reply_before(node) in after:
            after.add(source := node)
    return source


def is_cut_off_aside(last: Node, replies: list[Node], output: str | None) -> bool:
    """Whether `last` was cut off, as a title may be, and the agent has its answer from another reply."""
    if last.stop is None or not (said := content_of([{"content": output}]).text):
        return False
    text = last.content.text
    return said not in text and not (text and text in said) and any(own.stop is None for own in replies)


def _reply_before(node: Node) -> Node | None:
    before = node.parent
    while before is not None and before.turn is None:
        before = before.parent
    return before


def fill(trajectory: Trajectory, replies: list[Node], last: Node, records: list[TokenRecord]) -> None:
    """Each node goes into one line: the main line if it leads to `last`, or else a branch."""
    main = last.path()
    trajectory.messages = [node.message for node in main]
    trajectory.turns, trajectory.tools = [node.turn for node in main if node.turn], last.tools
    placed: dict[Node, tuple[int | None, int]] = {node: (None, at + 1) for at, node in enumerate(main)}
    ordered, trajectory.branches = [node for node in main if node.turn], []
    continued = set(map(_reply_before, replies))
    for leaf in replies:
        if leaf in continued or leaf in placed:
            continue
        own, node = [], leaf
        while node.parent is not None and node not in placed:
            own.append(node)
            node = node.parent
        own.reverse()
        parent, shared = placed.get(node, (None, 0))
        placed |= {node: (len(trajectory.branches), shared + at + 1) for at, node in enumerate(own)}
        branch = Branch(
            parent=parent,
            shared=shared,
            messages=[node.message for node in own],
            turns=[node.turn for node in own if node.turn],
            tools=None if leaf.tools is last.tools else leaf.tools,
        )
        trajectory.branches.append(branch)
        ordered += [node for node in own if node.turn]
    number = {node: index for index, node in enumerate(ordered)}
    for record in records:
        record.spans = [(number[replies[turn]], start, end) for turn, start, end in record.spans]
    main_turns = len(trajectory.turns)
    on_main = sorted((record for record in records if record.spans[0][0] < main_turns), key=lambda r: r.spans)
    for earlier, later in itertools.pairwise(on_main):
        _move_main_turns(earlier, later, main_turns)
    # As in our own loop, the last record is the one that ends with the final reply.
    trajectory.tokens = sorted(records, key=lambda record: (record.spans[0][0] < main_turns, record.spans[0]))


def _move_main_turns(earlier: TokenRecord, later: TokenRecord, main_turns: int) -> None:
    """Where a discarded reply was first to continue a record, give its start back to the main line."""
    own = [span for span in earlier.spans if span[0] < main_turns]
    discarded, end = earlier.spans[len(own) :], own[-1][2]
    held = earlier.prompt_ids + earlier.response_ids[:end]
    if not discarded or later.prompt_ids[: len(held)] != held:
        return
    shown = later.prompt_ids[len(held) :]
    later.prompt_ids, later.split = earlier.prompt_ids, earlier.split
    later.response_ids[:0] = earlier.response_ids[:end] + shown
    later.mask[:0] = earlier.mask[:end] + [0] * len(shown)
    later.logprobs[:0] = earlier.logprobs[:end] + [0.0] * len(shown)
    later.spans = own + _shifted(later.spans, end + len(shown))
    start = discarded[0][1]
    earlier.prompt_ids, earlier.split = earlier.prompt_ids + earlier.response_ids[:start], False
    del earlier.response_ids[:start], earlier.mask[:start], earlier.logprobs[:start]
    earlier.spans = _shifted(discarded, -start)


def _shifted(spans: list[tuple[int, int, int]], by: int) -> list[tuple[int, int, int]]:
    return [(turn, start + by, end + by) for turn, start, end in spans]
