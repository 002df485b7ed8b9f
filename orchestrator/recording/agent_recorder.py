"""Records the calls of an agent that keeps its own conversations."""

import asyncio
import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from orchestrator.calls.deadlines import Allowance
from orchestrator.errors import Fault, Refused
from orchestrator.policies.base import Episode, Options, Tools
from orchestrator.policies.config import token_limit
from orchestrator.recording import branches
from orchestrator.recording.recorder import RecordedPolicy, Recorder, message_of, turn_of
from orchestrator.recording.tree import Node, Tree
from orchestrator.types import Message, Reply, StopReason, TokenRecord, Trajectory
from orchestrator.util import codec

_NOTHING_ASKED = Options()


class EpisodeOver(Exception):
    """The model takes no more calls from this rollout. That is no fault: what was played is graded."""

    def __init__(self, stop_reason: StopReason, message: str) -> None:
        super().__init__(message)
        self.stop_reason = stop_reason


class AgentRecorder(Recorder):
    """What an environment that `brings_its_agent` gets for each attempt.

    It passes on each of the agent's calls with `call`, and ends with `finish`. The recorder decides the
    outcome: after a `fault` the attempt fails, and after a limit it has that `stop_reason`, whatever the
    agent goes on to do.
    """

    def __init__(
        self, policy: RecordedPolicy, episode: Episode, max_turns: float, main: "AgentRecorder | None" = None
    ) -> None:
        super().__init__(policy, episode)
        self.roles: dict[str, AgentRecorder] = {}
        """In a job with `roles`: the recorder of each, in the job's order. This one is the main role's."""
        self.failed_role: str | None = None
        """The role whose model raised `fault`."""
        self._main = main
        self.stop_reason: StopReason | None = None
        """The limit that has ended the episode, if one has."""
        self.over: asyncio.Event = main.over if main else asyncio.Event()
        """Set once a call has raised a `Fault` or `EpisodeOver`. The agent can then be stopped."""
        self.calls = 0
        """Those that were passed to the policy, in flight or not."""
        self.sampling: dict[str, Any] = {}
        """For an environment whose protocol has sampling settings. They override the policy's."""
        self._turns_left = max_turns
        self._tree = Tree()
        self._records: list[TokenRecord] = []
        self._finished = False

    async def call(self, messages: list[Message], tools: Tools = (), options: Options | None = None) -> Reply:
        """One model call. Several may be in flight, and one that is cancelled leaves no turn.

        `messages` and `tools` are in the OpenAI chat format, and belong to the recorder afterwards.
        Raises a `Fault` if the model failed, and `EpisodeOver` at a limit.
        So does every later call. A reply that was cut off is returned.
        """
        try:
            self._admit()
            return await self._call(messages, tools, options)
        except (Fault, EpisodeOver):
            self.over.set()
            raise

    def count_replies(self) -> int:
        """So far, of all roles."""
        return sum(len(recorder._tree.replies) for recorder in self.roles.values() or [self])

    def finish(self, output: str | None = None) -> None:
        """Choose the main line, and fill in the trajectory. Only the first call counts.

        `output` is the text that the agent returned, which becomes the completion. The main line is the
        conversation that it came from, or else that of the last reply.
        """
        if self._finished:
            return
        self._finished, trajectory = True, self.trajectory
        for recorder in self.roles.values():
            recorder.finish()
        if self._tree.replies:
            last = branches.main_reply(self._tree.replies, output)
            branches.fill(trajectory, self._tree.replies, last, self._records)
            for node in self._tree.replies:
                node.held = None  # the tree has cycles, and would keep the ids until the collector comes by
            is_aside = branches.is_cut_off_aside(last, self._tree.replies, output)
            trajectory.stop_reason = StopReason.DONE if is_aside else last.stop or StopReason.DONE
            # Only a conversation's last tools are stored, so the ledger would not see a secret in others.
            tools = codec.dumps(self._tree.tool_lists) if self._records else b""
            if tools and self.policy.telemetry.secrets.mask_json(tools) != tools:
                trajectory.tokens, trajectory.tokens_withheld = [], True
        trajectory.stop_reason = self.stop_reason or trajectory.stop_reason
        # What an agent says after it was refused a call is its handling of an error, and no answer.
        if output not in (None, trajectory.completion) and not self.over.is_set():
            trajectory.output = output

    def give_rewards(self, rewards: Mapping[str, float]) -> None:
        """By role, after `finish`."""
        for name, reward in rewards.items():
            if name not in self.roles:
                known = f"The job's roles are {', '.join(self.roles)}" if self.roles else "The job has none"
                raise Refused(f"there is a reward for the role {name!r}. {known}", kind="bad_result")
            trajectory = self.roles[name].trajectory
            trajectory.reward = reward
            if trajectory.turns:
                trajectory.turns[-1].reward = reward

    def fail(self, fault: Fault) -> Fault:
        """A fault of any role's model is the whole attempt's."""
        main = self._main or self
        if main.fault is None:
            main.fault, main.failed_role = fault, self.trajectory.role
        return super().fail(fault)

    def _admit(self) -> None:
        if (fault := (self._main or self).fault) is not None:
            raise fault.with_traceback(None)
        if self._finished:
            raise EpisodeOver(StopReason.DONE, "the episode has ended")
        if self.stop_reason is None and self._turns_left <= 0:
            self.stop_reason = StopReason.MAX_TURNS
        if self.stop_reason is not None:
            raise EpisodeOver(self.stop_reason, f"the episode has ended: {self.stop_reason}")

    async def _call(self, messages: list[Message], tools: Tools, options: Options | None) -> Reply:
        path, tools = self._tree.join(messages), self._tree.known_tools(tools)
        call = _Call(self.episode, self.calls, path, tools)
        sampling = self.sampling | (self.episode.options.sampling if self.episode.options else {})
        if sampling:
            options = replace(options or Options(), sampling=sampling)
        call.options = None if options == _NOTHING_ASKED else options  # so the policy merges no settings
        asked = options and options.max_tokens
        most = token_limit(sampling) or self.policy.config.max_tokens or math.inf
        has_own_limit = asked and asked < most
        self.calls += 1
        self._turns_left -= 1
        try:
            reply = await self._generate(call.trajectory.messages, tools, call)
        except asyncio.CancelledError:
            self._turns_left += 1
            raise
        if self._finished:
            raise EpisodeOver(StopReason.DONE, "the episode has ended")
        # An agent that asks for a short reply, such as a title, expects that it may be cut off.
        if reply.stop is not None and not (reply.stop is StopReason.LENGTH and has_own_limit):
            if self.trajectory.model is not None:  # the trained roles must neither gain nor lose by it
                problem = f"its model reached a limit ({reply.stop}). Raise its max_tokens, or its context."
                raise self.fail(Refused(problem, kind="role_limit"))
            # A side call that was answered does not show that the agent's own prompt fits.
            if reply.stop is StopReason.CONTEXT_OVERFLOW and not self._tree.has_models_words(path):
                raise self._no_room(reply)
            self.stop_reason = self.stop_reason or reply.stop
        if reply.stop is StopReason.CONTEXT_OVERFLOW:
            raise EpisodeOver(reply.stop, reply.text or "the conversation does not fit the context")
        number = len(self._tree.replies)
        node = self._tree.add_reply(path, message_of(reply, number), turn_of(reply, len(path), call))
        node.tools, node.stop, node.opaque = tools, reply.stop, call.opaque.get(len(path))
        if self.trajectory.trained and (self._has_ids or reply.completion_ids is not None):
            self._add_tokens(self._records, number, reply, call)
            node.held = call.held
        return reply


class _Call(Episode):
    """The episode as the policy sees it in one call: that call's conversation, and the rollout's memory."""

    __slots__ = ("_number", "_rollout")

    def __init__(self, rollout: Episode, number: int, path: list[Node], tools: list[dict[str, Any]]) -> None:
        self._rollout, self._number = rollout, number
        self.trajectory = Trajectory(
            task=rollout.trajectory.task,
            messages=[node.message for node in path],
            turns=[node.turn for node in path if node.turn],
            tools=tools,
            role=rollout.trajectory.role,
        )
        # The rollout's deadline is on the agent as a whole, whose calls overlap.
        self.allowance = Allowance(spent=rollout.allowance.spent if rollout.allowance else None)
        self.sample, self.group, self.policy_version = rollout.sample, rollout.group, None
        self.opaque = {index: node.opaque for index, node in enumerate(path) if node.opaque}
        last = next((node for node in reversed(path) if node.message.get("role") == "assistant"), None)
        self.held = last.held if last else None
        # Tools are written at the start of a prompt, so with other tools the ids cannot be sent again.
        if last and last.held and last.tools is not tools:
            self.held = last.held._replace(whole=False)

    @property
    def memory(self) -> Any:
        return self._rollout.memory

    @memory.setter
    def memory(self, value: Any) -> None:
        self._rollout.memory = value

    @property
    def call_number(self) -> int:
        return self._number
