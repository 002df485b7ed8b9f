"""RLlib's default MLP in numpy, with its shape read from the names of its weights."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.rllib.frames import Weights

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
            raise ValueError(
                f"they are not the default MLP of PPO{example}. Give your own function as `target`"
            )
        layers = [layer for block in encoder for layer in (*block, _ACTIVATIONS[activation])]
        layers += [layer for block in head for layer in (*block, _ACTIVATIONS[head_activation])]
        self._layers = layers[:-1]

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
