"""A user's function as the policy."""

from collections.abc import Mapping
from typing import Any

import msgspec

from orchestrator import plugins
from orchestrator.errors import Refused
from orchestrator.policies.base import Episode, Tools
from orchestrator.types import Message, Reply


class PythonPolicy:
    def __init__(self, target: Any, args: Mapping[str, Any]) -> None:
        function = plugins.load_callable(target, args)
        self._name = plugins.name_of(target)
        plugins.check_signature(function, self._name, "messages")
        self._takes_tools = plugins.accepts(function, "messages", tools=())
        self._threads = plugins.Threads()
        self._call = self._threads.wrap(function)

    async def generate(self, messages: list[Message], tools: Tools, episode: Episode) -> Reply:
        # Copies, so that a policy which edits its prompt does not rewrite the trajectory.
        prompt = [dict(message) for message in messages]
        reply = await (self._call(prompt, tools=tools) if tools and self._takes_tools else self._call(prompt))
        if isinstance(reply, str):
            return Reply(reply)
        if not isinstance(reply, Reply):
            problem = f"returned {type(reply).__name__}; return text or a Reply"
        else:
            try:
                return msgspec.convert(msgspec.structs.asdict(reply), Reply)
            except msgspec.ValidationError as error:
                problem = f"returned a malformed Reply: {error}"
        raise Refused(f"{self._name} {problem}", kind="bad_reply")

    async def aclose(self) -> None:
        self._threads.close()
