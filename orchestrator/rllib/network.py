"""RLlib's default model in numpy: the MLP, whose shape is read from the names of its weights, and the
distributions that draw an action from its output.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.rllib.frames import Weights
from orchestrator.rllib.space_config import Box, Discrete, MultiDiscrete, Space
from orchestrator.rllib.spaces import bounds

Array = NDArray[Any]
Layer = Callable[[Array], Array]

_ENCODERS = ("encoder.actor_encoder.net.mlp", "encoder.encoder.net.mlp")  # the second if vf_share_layers
_HEAD = "pi.net.mlp"
_FREE_LOG_STD, _LOG_STD_LIMIT = "pi.log_std", "pi.log_std_clip_param_const"
_CRITIC = ("encoder.critic_encoder.", "vf.")
_NORM_EPSILON = 0.001


def _silu(x: Array) -> Array:
    sigmoid: Array = (1 + np.tanh(x / 2)) / 2  # in a form that cannot overflow
    return x * sigmoid


_ACTIVATIONS: dict[str, Layer] = {
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "silu": _silu,
    "swish": _silu,
    "linear": lambda x: x,
}


class Network:
    """From an observation to the inputs of the action distribution. Raises ValueError for other weights."""

    def __init__(self, weights: Weights, activation: str, head_activation: str, *, gaussian: bool) -> None:
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise ValueError("they are not all finite, so its training has diverged")
        unread = {name: array for name, array in weights.items() if not name.startswith(_CRITIC)}
        encoder = _blocks(unread, _ENCODERS[0]) or _blocks(unread, _ENCODERS[1])
        head = _blocks(unread, _HEAD)
        self._log_std = unread.pop(_FREE_LOG_STD, None)
        limit = unread.pop(_LOG_STD_LIMIT, None)
        self._limit = limit if gaussian else None
        if unread or not encoder or not head:
            example = f" (it has {min(unread)[:100]!r})" if unread else ""
            advice = "Give your own function as `target`"
            raise ValueError(f"they are not the default MLP of PPO{example}. {advice}")
        layers = [layer for block in encoder for layer in (*block, _ACTIVATIONS[activation])]
        layers += [layer for block in head for layer in (*block, _ACTIVATIONS[head_activation])]
        self._layers = layers[:-1]
        self.has_hidden_head = len(head) > 1

    def __call__(self, observation: Array) -> Array:
        x = observation.astype(np.float32)
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            for layer in self._layers:
                x = layer(x)
        if self._log_std is not None:
            x = np.concatenate([x, self._log_std])
        if self._limit is not None:
            half = len(x) // 2
            x[half:] = np.clip(x[half:], -self._limit, self._limit)
        return x


def _blocks(unread: dict[str, Array], prefix: str) -> list[list[Layer]]:
    """Takes the layers under `prefix` out of `unread`: each linear one, with the norm that follows it."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.weight")
    blocks: list[list[Layer]] = []
    for index in sorted(int(found[1]) for name in unread if (found := pattern.fullmatch(name))):
        weight, bias = unread.pop(f"{prefix}.{index}.weight"), unread.pop(f"{prefix}.{index}.bias", 0)
        if weight.ndim == 1 and blocks:
            blocks[-1].append(_norm(weight, bias))
        else:
            blocks.append([_linear(weight, bias)])
    return blocks


def _linear(weight: Array, bias: Array | int) -> Layer:
    return lambda x: weight @ x + bias


def _norm(weight: Array, bias: Array | int) -> Layer:
    return lambda x: (x - x.mean()) / np.sqrt(x.var() + _NORM_EPSILON) * weight + bias


def check_activation(key: str, own: str, trainers_key: str, trainers: str) -> None:
    if _ACTIVATIONS.get(trainers) is not _ACTIVATIONS[own]:
        advice = (
            f"Set {key} to {trainers}" if trainers in _ACTIVATIONS else "Give your own function as `target`"
        )
        raise ValueError(f"its {trainers_key} is {trainers}, but policy.{key} is {own}. {advice}")


class SampledAction(NamedTuple):
    action: Any
    """For the environment."""
    sample: Any
    """For the trainer: what `logp` is the log-probability of."""
    logp: float


class Categorical:
    def __init__(self, space: Discrete | MultiDiscrete) -> None:
        self._single = isinstance(space, Discrete)
        self._sizes = [space.n] if isinstance(space, Discrete) else space.nvec
        self.inputs = sum(self._sizes)

    def draw(self, inputs: Array, random: np.random.Generator) -> SampledAction:
        picks, logp, start = [], 0.0, 0
        for size in self._sizes:
            logits = inputs[start : start + size].astype(float)
            logits -= logits.max()
            picks.append(int((logits + random.gumbel(size=size)).argmax()))
            logp += float(logits[picks[-1]]) - math.log(np.exp(logits).sum())
            start += size
        sample = picks[0] if self._single else np.array(picks, np.int64)
        return SampledAction(sample, sample, logp)


class Gaussian:
    """The inputs are the means, then the logs of the deviations."""

    def __init__(self, space: Box) -> None:
        self._low, self._high = bounds(space)
        self._bounded = bool(np.isfinite(self._low).all() and np.isfinite(self._high).all())
        self.inputs = 2 * space.shape[0]

    def draw(self, inputs: Array, random: np.random.Generator) -> SampledAction:
        mean, log_std = np.split(inputs.astype(float), 2)
        low, high = self._low.astype(float), self._high.astype(float)
        with np.errstate(all="ignore"):  # the caller refuses what is not finite
            sample = (mean + np.exp(log_std) * random.standard_normal(len(mean))).astype(np.float32)
            # From the rounded sample, which is the one that the trainer will score.
            z = (sample - mean) / np.exp(log_std)
            logp = float((-z * z / 2 - log_std - math.log(2 * math.pi) / 2).sum())
            # RLlib's normalize_actions: the network works from -1 to 1, whatever the bounds.
            action = low + (sample + 1.0) * (high - low) / 2 if self._bounded else sample
            return SampledAction(np.clip(action, low, high).astype(self._low.dtype), sample, logp)


def distribution(space: Space) -> Categorical | Gaussian:
    if isinstance(space, Box):
        return Gaussian(space)
    assert isinstance(space, Discrete | MultiDiscrete)
    return Categorical(space)
