"""All the conversations of one rollout, as a tree with one message in each node.

A request follows the tree as far as it repeats it, and starts a branch from there. Wherever it repeats a
reply of the model, the model's own message takes the place of the agent's copy.
"""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.policies.base import Held, Tools
from orchestrator.recording.matching import (
    Content,
    call_ids,
    content_of,
    key_of,
    quotes_calls,
    without_cache_marks,
)
from orchestrator.types import Message, StopReason, Turn, text_of

# A client may send a reply back as one message each for its reasoning, its text and its calls.
_MOST_PARTS = 16
_QUOTED_CHARS = 80
_LATER = "The result follows."


@dataclass(slots=True, eq=False)
class Node:
    message: Message
    parent: "Node | None" = None
    key: Hashable = None
    children: dict[Hashable, "Node"] = field(default_factory=dict)
    """The messages that the agent has put after this one."""
    replies: list["Node"] = field(default_factory=list)
    """What the model sampled after it."""
    opaque: Message | None = None
    turn: Turn | None = None
    """With the fields below, set where the message was sampled, and not where it was only repeated."""
    ids: tuple[str, ...] = ()
    tools: list[dict[str, Any]] = field(default_factory=list)
    stop: StopReason | None = None
    held: Held | None = None
    _content: Content | None = None

    @property
    def content(self) -> Content:
        """Worked out only when needed, which it never is while an agent sends replies back unaltered."""
        self._content = self._content or content_of([self.message])
        return self._content

    def path(self) -> list["Node"]:
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class Tree:
    """Joins requests to the conversations so far. One that adds to the latest goes on from its end."""

    def __init__(self) -> None:
        self._root = Node({})
        self.replies: list[Node] = []
        """In the order in which they arrived."""
        self._messages: dict[Hashable, tuple[Hashable, Message]] = {}
        self._by_content: dict[Hashable, Node] = {}
        self._indexed = 0
        """How many of the replies are in `_by_content`."""
        self.tool_lists: list[list[dict[str, Any]]] = []
        self._latest: list[Message] = []
        """The messages of the latest request. They led to `_latest_ends`."""
        self._latest_ends = [self._root]

    def known_tools(self, tools: Tools) -> list[dict[str, Any]]:
        """The same list for equal tools."""
        listed = [without_cache_marks(tool) for tool in tools]
        if (known := next((known for known in reversed(self.tool_lists) if known == listed), None)) is None:
            self.tool_lists.append(known := listed)
        return known

    def join(self, messages: list[Message]) -> list[Node]:
        """The conversation that the model is to read for this request."""
        # Several, while the request fits replies that were sampled apart and came out alike.
        ends, at = [self._root], 0
        if _adds_a_reply(messages, self._latest):
            ends, at = self._latest_ends, len(self._latest)
        given, messages = messages, [*messages]
        while at < len(messages):
            if messages[at].get("role") != "assistant":
                ends, at = self._follow(ends, messages[at]), at + 1
                continue
            if reply := _exact_copy(ends, messages, at):
                ends, at = [reply], at + 1
                continue
            following = messages[at : at + _MOST_PARTS]
            parts = list(itertools.takewhile(lambda message: message.get("role") == "assistant", following))
            ends, parts = self._follow_reply(ends, parts)
            at += len(parts)
            _answer_own_calls(messages, at, call_ids(parts), ends[-1].ids)
        self._latest, self._latest_ends = [*given], ends
        return _least_used(ends).path()

    def add_reply(self, path: list[Node], message: Message, turn: Turn) -> Node:
        parent = path[-1] if path else self._root
        node = Node(message, parent, turn=turn, ids=call_ids([message]))
        parent.replies.append(node)
        self.replies.append(node)
        if parent not in self._latest_ends:  # the latest request may now fit this reply
            self._latest = []
        return node

    def has_models_words(self, path: list[Node]) -> bool:
        """Whether a conversation holds a reply of the model's, as a message or quoted in one."""
        own = {id(reply.message) for reply in self.replies}
        text = "\n".join(text_of(node.message) for node in path)
        starts = (text_of(reply.message).strip()[:_QUOTED_CHARS] for reply in self.replies)
        return any(id(node.message) in own for node in path) or any(s and s in text for s in starts)

    def _follow(self, ends: list[Node], message: Message) -> list[Node]:
        key = key_of(message)
        if found := [end.children[key] for end in ends if key in end.children]:
            return found
        # A message that many branches repeat, as with a sliding window, is still held once.
        key, message = self._messages.setdefault(key, (key, without_cache_marks(message)))
        parent = _least_used(ends)
        parent.children[key] = node = Node(message, parent, key, ids=call_ids([message]))
        return [node]

    def _follow_reply(self, ends: list[Node], run: list[Message]) -> tuple[list[Node], list[Message]]:
        """Where the first messages of `run` lead, and which they are."""
        sampled = [reply for end in ends for reply in end.replies]
        spans = [run[:count] for count in range(len(run), 0, -1)]
        for parts in spans if sampled else ():
            if found := _alike(sampled, parts):
                return found, parts
        for reply in self.replies[self._indexed :]:
            self._by_content[reply.content, reply.ids or (reply.parent or self._root).key] = reply
        self._indexed = len(self.replies)
        for parts in spans:
            # Text alone may be an example that happens to be equal, so it must follow the same message.
            if original := self._by_content.get((content_of(parts), call_ids(parts) or ends[-1].key)):
                return self._repeat(ends, original), parts
        return self._follow(ends, run[0]), run[:1]

    def _repeat(self, ends: list[Node], original: Node) -> list[Node]:
        """A reply after another history than the one that it was sampled from."""
        key = (original.content, original.ids)
        if found := [end.children[key] for end in ends if key in end.children]:
            return found
        parent = _least_used(ends)
        node = parent.children[key] = Node(original.message, parent, opaque=original.opaque, ids=original.ids)
        return [node]


def _adds_a_reply(messages: list[Message], earlier: list[Message]) -> bool:
    """Whether they repeat `earlier` and then begin a reply, which cannot change how `earlier` is read."""
    count = len(earlier)
    return (
        0 < count < len(messages)
        and messages[count].get("role") == "assistant"
        and earlier[-1].get("role") != "assistant"
        and messages[:count] == earlier
    )


def _exact_copy(ends: list[Node], messages: list[Message], at: int) -> Node | None:
    """The usual case, which needs no search: one reply was sampled here, and it came back as it was."""
    if len(ends) == 1 and len(replies := ends[0].replies) == 1 and messages[at] == replies[0].message:
        is_whole = at + 1 == len(messages) or messages[at + 1].get("role") != "assistant"
        return replies[0] if is_whole else None
    return None


def _least_used(ends: list[Node]) -> Node:
    """The latest, of those that nothing follows yet if there are any."""
    return min(reversed(ends), key=lambda node: bool(node.children or node.replies))


def _alike(sampled: list[Node], parts: list[Message]) -> list[Node]:
    """Those of the replies that `parts` may be a copy of. They all have the same call ids."""
    ids = call_ids(parts)
    same_ids = [reply for reply in sampled if ids and reply.ids == ids]
    if len(same_ids) == 1:
        return same_ids
    # Some servers number their calls, so that an id comes again. Some clients make up their own.
    content = content_of(parts)
    found = [reply for reply in same_ids or sampled if reply.content == content] or same_ids
    if not found and not ids:
        text = "".join(map(text_of, parts))
        found = [reply for reply in sampled if quotes_calls(text, reply.ids)]
    if len(found) > 1 and (thought := parts[0].get("reasoning_content") or parts[0].get("reasoning")):
        found = [reply for reply in found if reply.turn and reply.turn.reasoning == thought] or found
    return [reply for reply in found if reply.ids == found[-1].ids]


def _answer_own_calls(messages: list[Message], at: int, given: Sequence[str], own: Sequence[str]) -> None:
    """Fit the results from `at` on to the calls as the model made them. Servers refuse any others."""
    if given == own or at == len(messages):
        return
    if given:
        renamed = dict(zip(given, own, strict=True))
        while at < len(messages) and (id_ := str(messages[at].get("tool_call_id"))) in renamed:
            messages[at] = {**messages[at], "tool_call_id": renamed[id_]}
            at += 1
    elif messages[at].get("role") == "user":  # the calls were retold in prose, and so were their results
        results: list[Message] = [{"role": "tool", "tool_call_id": id_, "content": _LATER} for id_ in own]
        content = messages[at].get("content")
        if isinstance(content, list) and any(part.get("type", "text") != "text" for part in content):
            messages[at:at] = results  # a result cannot hold an image
        else:
            results[-1]["content"] = text_of(messages[at])
            messages[at : at + 1] = results
