"""The `rllink` policy: acts here with the trainer's weights, and reports each finished episode to it."""

import copy
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from orchestrator.calls.resources import Resources
from orchestrator.errors import Refused, StopRun
from orchestrator.ledger.records import Key
from orchestrator.policies.base import Episode, GradedEpisode, Tools
from orchestrator.rllib import frames, steps
from orchestrator.rllib.config import RLlinkConfig
from orchestrator.rllib.link import Link, PackedEpisode
from orchestrator.rllib.network import Gaussian, Network, check_activation, distribution
from orchestrator.rllib.space_config import Box
from orchestrator.rllib.spaces import checker, numbers
from orchestrator.rllib.spool import Spool
from orchestrator.types import Message, Reply, StopReason
from orchestrator.util import plugins


class _Decision(NamedTuple):
    observation: Any
    action: Any
    outputs: dict[str, Any]


@dataclass
class _UngradedEpisode:
    packed: bytes
    steps: int
    file: Path | None = None


class LocalInference:
    """Nothing of an episode is sent before `end`, or with graders before `reward`, so the trainer never
    hears of one that failed or was cancelled.
    """

    def __init__(self, config: RLlinkConfig, resources: Resources) -> None:
        self._config = config
        self._link = Link(config, resources)
        self._spool: Spool | None = None
        self._observations = checker(config.observation_space, "observation")
        self._actions = checker(config.action_space, "action")
        self._distribution = distribution(config.action_space) if config.has_distribution else None
        self._random = np.random.default_rng()
        self._stated_version: int | None = None
        self._built: tuple[frames.Weights, Network] | None = None
        self._output_shapes: dict[str, list[int]] | None = None
        self._threads = plugins.Threads()
        self._function: plugins.AsyncCall | None = None
        self._actor = "the network"
        if config.target is not None:
            function = plugins.load_callable(config.target, config.args)
            self._actor = plugins.name_of(config.target)
            plugins.check_signature(function, self._actor, "weights", "observation")
            self._function = self._threads.wrap(function)

    async def generate(self, messages: list[Message], tools: Tools, episode: Episode) -> Reply:
        trajectory, link = episode.trajectory, self._link
        if trajectory.turns:
            steps.check_taken(trajectory.turns[-1])
        observation = steps.observed(self._observations, steps.observation_in(steps.shown(trajectory)))
        if episode.policy_version != self._stated_version:
            self._stated_version = episode.policy_version
            link.request_weights()
        await link.ready()
        if episode.policy_version is None:
            episode.policy_version = link.version
        if self._function is None:
            result = self._network()(observation)
        else:
            result = await self._function(dict(link.weights), copy.deepcopy(observation))
        try:
            action, sample, outputs = self._decide(result)
        except ValueError as error:
            raise Refused(f"{self._actor} cannot be acted on: {error}", kind="bad_action") from None
        action = steps.chosen(self._actions, action, self._actor)
        if self._config.training:
            episode.memory = episode.memory or []
            episode.memory.append(_Decision(observation, sample, outputs))
        return steps.reply_with(action)

    async def end(self, episode: Episode) -> None:
        trajectory, moves = episode.trajectory, episode.memory
        if not moves:
            return
        steps.check_taken(trajectory.turns[-1])
        if not (graded := isinstance(episode, GradedEpisode)):
            steps.check_rewarded(trajectory)
        terminated, message = trajectory.stop_reason is StopReason.DONE, steps.shown(trajectory)
        observations, actions, outputs = map(list, zip(*moves, strict=True))
        if message is None and terminated:
            observations.append(observations[-1])  # nothing is learnt from what follows the end
        else:
            observations.append(steps.observed(self._observations, steps.observation_in(message)))
        rewards = [steps.earned(turn.reward or 0.0) for turn in trajectory.turns]
        try:  # with graders too: an episode that cannot be sent must fail while its rollout still can
            packed = frames.episode(observations, actions, rewards, outputs, terminated=terminated)
        except ValueError as error:
            raise Refused(f"the episode cannot be sent: {error}", kind="bad_episode") from None
        if graded:
            episode.memory = _UngradedEpisode(packed, len(moves))
        else:
            self._report(packed, len(moves))

    async def reward(self, memory: _UngradedEpisode, reward: float, turn_rewards: list[float] | None) -> None:
        rewards = [steps.earned(one) for one in turn_rewards or [*[0.0] * (memory.steps - 1), reward]]
        self._report(frames.with_rewards(memory.packed, rewards), memory.steps, memory.file)

    def _report(self, packed: bytes, count: int, replacing: Path | None = None) -> None:
        self._link.report(packed, count, self._spool.add_unsent(packed, replacing) if self._spool else None)

    def recover(self, folder: Path) -> dict[Key, _UngradedEpisode]:
        if self._spool is not None or not self._config.training:
            return {}
        self._spool = Spool(folder)
        for file in self._spool.unsent():
            self._link.report(packed := file.read_bytes(), frames.steps_in(packed), file)
        sent = [(file.read_bytes(), file) for file in self._spool.unacknowledged()]
        self._link.unacknowledged(
            [PackedEpisode(packed, frames.steps_in(packed), file) for packed, file in sent]
        )
        return {
            key: _UngradedEpisode(packed := file.read_bytes(), frames.steps_in(packed), file)
            for key, file in self._spool.ungraded()
        }

    def save(self, key: Key, memory: _UngradedEpisode) -> None:
        memory.file = self._spool.add_ungraded(memory.packed, key) if self._spool else None

    def discard(self, memory: _UngradedEpisode) -> None:
        if memory.file:
            memory.file.unlink(missing_ok=True)

    def abandon(self, episode: Episode) -> None:
        episode.memory = None

    async def probe(self, *, brief: bool = True) -> Reply:
        self._link.request_weights()
        await self._link.ready()
        if self._function is None:
            self._network()
        return Reply()

    async def aclose(self) -> None:
        self._threads.close()
        await self._link.aclose()

    def _network(self) -> Network:
        weights = self._link.weights
        if self._built is None or self._built[0] is not weights:
            try:
                self._built = weights, self._build(weights)
            except ValueError as error:
                problem = f"cannot use the weights of {self._link.name}: {error}"
                raise StopRun(problem, kind="bad_weights") from None
        return self._built[1]

    def _build(self, weights: frames.Weights) -> Network:
        config, drawn = self._config, self._distribution
        assert drawn is not None and isinstance(config.observation_space, Box)
        gaussian = isinstance(drawn, Gaussian)
        network = Network(weights, config.activation, config.head_activation, gaussian=gaussian)
        if trainers := self._link.activations:
            check_activation("activation", config.activation, *trainers[0])
            if network.has_hidden_head:
                check_activation("head_activation", config.head_activation, *trainers[1])
        shape = config.observation_space.shape
        try:
            given = network(np.zeros(shape))
        except ValueError:
            raise ValueError(f"they take no observation of shape {shape}. Check observation_space") from None
        if given.shape != (drawn.inputs,):
            raise ValueError(f"they give {given.size} outputs, and action_space needs {drawn.inputs}")
        return network

    def _decide(self, result: Any) -> tuple[Any, Any, dict[str, Any]]:
        """The action for the environment, the same for the trainer, and the outputs that go with it."""
        if isinstance(result, Mapping) and "action" in result:
            action = sample = self._actions(result["action"])
            given = {str(key): value for key, value in result.items() if key != "action"}
        elif isinstance(result, Mapping) or self._distribution is None:
            raise ValueError(f'it gave {reprlib.repr(result)}, not a dict with an "action"')
        else:
            inputs, size = _floats(result, "its output"), self._distribution.inputs
            if inputs.shape != (size,):
                raise ValueError(f"its output has the shape {list(inputs.shape)}, not [{size}]")
            action, sample, logp = self._distribution.draw(inputs, self._random)
            given = {"action_dist_inputs": inputs, "action_logp": logp}
        outputs = {key: _floats(value, key) for key, value in given.items()}
        # The trainer stacks these over every episode of a batch.
        shapes = {key: list(value.shape) for key, value in outputs.items()}
        if self._output_shapes is None:
            self._output_shapes = shapes
        elif shapes != self._output_shapes:
            raise ValueError(f"it gave outputs of the shapes {shapes}, and earlier {self._output_shapes}")
        return action, sample, {key: value if value.ndim else float(value) for key, value in outputs.items()}


def _floats(value: Any, name: str) -> Any:
    with np.errstate(over="ignore"):
        return numbers(numbers(value, name).astype(np.float32), name)
