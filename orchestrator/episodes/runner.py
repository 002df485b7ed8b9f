"""Plays one task: the policy and a session in turn, until the episode ends.

A step is never repeated on a session. After an environment's fault the session is discarded and the
whole episode is played again.
"""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar, cast

from orchestrator.calls.deadlines import Allowance, Spent, timed
from orchestrator.calls.retrying import back_off
from orchestrator.calls.usage import Usage
from orchestrator.config.job import JobConfig
from orchestrator.environments.base import AgentSession, Session
from orchestrator.environments.pool import SessionSource
from orchestrator.episodes.reward_forwarder import RewardForwarder
from orchestrator.errors import SHARED_PROCESS_DIED, ConfigError, Fault, Refused, Replay, StopRun
from orchestrator.ledger.records import Key
from orchestrator.policies.base import Episode, GradedEpisode
from orchestrator.policies.guarded import GuardedPolicy
from orchestrator.recording.agent_recorder import AgentRecorder
from orchestrator.recording.recorder import RecordedPolicy, Recorder
from orchestrator.recording.roles import AGENT_TURNS, Role, main_recorder
from orchestrator.telemetry import activity
from orchestrator.telemetry.stats import Telemetry
from orchestrator.types import Failure, Message, Step, StopReason, Task, Trajectory, Turn

T = TypeVar("T")

# A server that restarts leaves every warm session dead. Finding that out at reset has cost no model
# call and says nothing about the task, so it is not an attempt, up to this many times.
FREE_RESETS = 5


class EpisodeRunner:
    """Plays one variant's episodes. Each ends as a whole trajectory, or as a failure that names its stage."""

    def __init__(
        self,
        job: JobConfig,
        policy: GuardedPolicy,
        pool: SessionSource,
        telemetry: Telemetry,
        usage: Usage,
        role_policies: Mapping[str, GuardedPolicy],
    ) -> None:
        self._job = job
        self.policy = policy
        self.pool = pool
        self._telemetry = telemetry
        self._recorded = RecordedPolicy(policy, job.policy, usage.policy, telemetry)
        self.role_policies = role_policies
        """Of the roles that have their own."""
        self._roles = {name: Role(self._recorded, role.is_trained, None) for name, role in job.roles.items()}
        for name, config in job.role_policies.items():
            own = RecordedPolicy(role_policies[name], config, usage.of_role(config.model_name), telemetry)
            self._roles[name] = Role(own, trained=False, model=config.model_name)
        if any(role.policy.guarded.episodic for role in self._roles.values()):
            raise ConfigError("roles: a policy that follows whole episodes cannot play a role")
        self._has_agent = job.environment.brings_its_agent or bool(job.roles)
        self._agent_turns = job.max_turns if "max_turns" in job.model_fields_set else AGENT_TURNS
        self._stage = telemetry.stage("environment", pool.name)
        self._stages = {"environment": self._stage, "policy": policy.stage}
        # Read for every rollout, and a section's attributes are slow to reach.
        self._max_turns, self._timeout_s = job.max_turns, job.rollout_timeout_s
        self._has_groups = job.rollouts_per_task > 1
        self._own_turn_limit = job.own_turn_limit
        self._instant = job.environment.never_waits
        self._new_episode: Callable[[Trajectory, Allowance], Episode] = Episode
        self.forwarder: RewardForwarder | None = None
        if job.learns_from_graders:
            self._new_episode = functools.partial(GradedEpisode, job.step_weight)
            self.forwarder = RewardForwarder(policy, job.concurrency)

    async def play(
        self, task: Task, spent: Spent | None = None, key: Key | None = None, *, own_turn_limit: bool = True
    ) -> tuple[Trajectory, Failure | None]:
        """The trajectory; with a failure, as far as it got. Raises `StopRun` if the task is not to blame."""
        if self.forwarder is not None:
            await self.forwarder.wait_for_capacity()
        failures = free_resets = 0
        notes = activity.own()
        notes.has_agent = self._has_agent
        while True:
            trajectory = Trajectory(task=task, messages=[dict(message) for message in task.messages])
            episode = self._new_episode(trajectory, Allowance(self._timeout_s, spent))
            episode.sample = key.sample if key else 0
            if key and (key.sample or self._has_groups):
                episode.group = key.task
            agent = self._agent_recorder(episode) if self._has_agent else None
            recorder = agent or Recorder(self._recorded, episode)
            session = await self.pool.acquire()
            notes.replies = agent.count_replies if agent else trajectory.turns.__len__
            try:
                if agent is None:
                    await self._episode(session, recorder, own_turn_limit and self._own_turn_limit)
                else:
                    await self._play_agent(cast(AgentSession, session), agent)
            except BaseException as error:
                self.pool.discard(session)
                trajectory.stop_reason = None
                if self.policy.episodic is not None:
                    self.policy.episodic.abandon(episode)
                if not isinstance(error, Fault) or (
                    isinstance(error, StopRun) and error is not recorder.fault
                ):
                    raise
                # An agent that fails after its model did has failed because of it.
                stage, fault = ("policy", recorder.fault) if recorder.fault else ("environment", error)
                if agent is not None and agent.failed_role:
                    fault = type(fault)(f"the role {agent.failed_role}: {fault}", kind=fault.kind)
                if isinstance(fault, StopRun):
                    raise fault from None
            else:
                self.pool.release(session)
                if self.forwarder is not None and key is not None:
                    self.forwarder.keep(key, episode.memory)
                return trajectory, None
            finally:
                notes.replies = None  # or the notes would keep the trajectory in memory
                for message in trajectory.messages:
                    message.pop("data", None)
            if stage == "policy" and not isinstance(fault, Replay):
                return trajectory, self._failure(stage, fault)
            has_begun = trajectory.turns or (agent is not None and agent.calls)
            unused = stage == "environment" and fault.kind in ("connection", "full") and not has_begun
            if unused and free_resets < FREE_RESETS:
                free_resets += 1
            elif fault.kind != SHARED_PROCESS_DIED:
                failures += 1
            if isinstance(fault, Refused) or failures >= self._job.rollout_attempts:
                return trajectory, self._failure(stage, fault)
            section = self._job.environment if stage == "environment" else self._job.policy
            await back_off(self._stages[stage], fault, failures, section.outage_s)

    def _agent_recorder(self, episode: Episode) -> AgentRecorder:
        if self._roles:
            return main_recorder(self._roles, episode, self._agent_turns)
        return AgentRecorder(self._recorded, episode, self._agent_turns)

    async def _episode(self, session: Session, recorder: Recorder, own_turn_limit: bool) -> None:
        trajectory, allowance = recorder.trajectory, recorder.episode.allowance
        messages, turns = trajectory.messages, trajectory.turns
        step = await self._call_session(session.reset(trajectory.task), allowance)
        trajectory.tools = step.tools
        _add_first_observation(messages, step)
        most_turns = self._max_turns
        while not (step.done or step.truncated):
            if len(turns) == self._max_turns and own_turn_limit:
                # Added to ours, which leaves room for invalid actions: the environment does not count them.
                most_turns += await self._call_session(session.turn_limit(), allowance)
            if len(turns) >= most_turns:
                if own_turn_limit:
                    self._check_default_cut(turns, self._job.max_turns)
                trajectory.stop_reason = StopReason.MAX_TURNS
                break
            if not messages:
                raise Refused("the task has no prompt and the reset gave no observation", kind="no_prompt")
            reply = await recorder.next_reply()
            if reply.stop is not None:
                trajectory.stop_reason = reply.stop
                break
            step = await self._call_session(session.step(reply), allowance)
            turns[-1].reward, turns[-1].info = step.reward, step.info
            _add_observation(messages, step)
        else:
            trajectory.stop_reason = StopReason.DONE if step.done else StopReason.TRUNCATED
        trajectory.state = await self._call_session(session.state(), allowance)
        if self.policy.episodic is not None:
            await recorder.end()

    async def _play_agent(self, session: AgentSession, recorder: AgentRecorder) -> None:
        try:
            if self._job.environment.applies_deadlines:
                await session.play(recorder)
            else:
                await self._call_session(session.play(recorder), recorder.episode.allowance)
        finally:
            recorder.finish()
        if recorder.fault is not None:  # although the agent has hidden it
            raise recorder.fault
        self._check_agents_cut(recorder)
        if recorder.calls and self.policy.episodic is not None:
            await recorder.end()

    def _check_agents_cut(self, recorder: AgentRecorder) -> None:
        """A limit that nobody chose must not decide a reward that the agent was to give."""
        for own in recorder.roles.values() or [recorder]:
            side = own.trajectory
            if own.stop_reason is not StopReason.MAX_TURNS:
                continue
            if not side.trained:
                problem = (
                    f"the role {side.role} had not ended after {own.calls} calls. Set a higher max_turns."
                )
                raise Refused(problem, kind="turn_limit")
            unrewarded = side.reward is None and all(turn.reward is None for turn in side.turns)
            if unrewarded and "max_turns" not in self._job.model_fields_set:
                self._check_default_cut(side.all_turns, self._agent_turns)

    def _check_default_cut(self, turns: list[Turn], limit: int) -> None:
        """Nobody chose this ending, unless the policy did, by spending most turns on invalid actions."""
        is_verdict = any(grader.is_environments_verdict and grader.weight for grader in self._job.all_graders)
        if is_verdict and 2 * sum("invalid_action" in turn.info for turn in turns) < len(turns):
            raise Refused(
                f"the environment had not ended the episode after {len(turns)} turns, so it has given no "
                f"verdict. Set max_turns: {limit} to score episodes as they stand then, "
                "or set a higher max_turns and choose another --out.",
                kind="turn_limit",
            )

    def _call_session(self, call: Awaitable[T], allowance: Allowance | None) -> Awaitable[T]:
        # A deadline costs a timer, which would be most of the work of an environment that cannot wait.
        return call if self._instant else timed(call, self._stage, self._job.environment.timeout_s, allowance)

    def count_withheld_tokens(self) -> None:
        self._telemetry.token_records["withheld"] += 1
        fault = Refused("the conversation holds a secret, so its token ids are not stored", kind="secret")
        self.policy.stage.note("token record: withheld", fault)

    def _failure(self, stage: str, fault: Fault) -> Failure:
        self._stages[stage].note("rollout failed", fault)
        return Failure(stage, fault.kind, self._telemetry.message(fault))


def _add_observation(messages: list[Message], step: Step) -> None:
    if isinstance(step.observation, str):
        messages.append({"role": "user", "content": step.observation})
    elif step.observation:
        messages.extend(step.observation)


def _add_first_observation(messages: list[Message], step: Step) -> None:
    if step.observation is None:
        return
    shown = len(messages)
    _add_observation(messages, step)
    # Many chat templates refuse two user messages in a row.
    pair = messages[shown - 1 : shown + 1] if shown else []
    if len(pair) == 2 and all(m.get("role") == "user" and isinstance(m.get("content"), str) for m in pair):
        text = "\n\n".join(filter(None, (message["content"] for message in pair)))
        messages[shown - 1 : shown + 1] = [{**pair[0], **pair[1], "content": text}]
