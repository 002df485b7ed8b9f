"""Reads the activations from an RLlink trainer's pickled config, since its weights do not give them."""

from typing import Any

from orchestrator.rllib import pickles

_DEFAULTS = {"fcnet_activation": "tanh", "head_fcnet_activation": "relu"}


def activations_in(body: Any) -> list[tuple[str, str]]:
    """RLlib's key and its value, for the encoder and the head. Raises ValueError for any other pickle."""
    config = _fields(pickles.without_classes(body))
    if "_model_config" not in config:
        raise ValueError("it is not an AlgorithmConfig")
    spec = _fields(config.get("_rl_module_spec"))
    model = _DEFAULTS | _fields(config["_model_config"]) | _fields(spec.get("model_config"))
    return [(key, _name(model[key])) for key in _DEFAULTS]


def _fields(value: Any) -> dict[str, Any]:
    fields = value.state if isinstance(value, pickles.Placeholder) else value
    return fields if isinstance(fields, dict) else {}


def _name(activation: Any) -> str:
    """RLlib also takes None, and a class of torch.nn or its name."""
    name = activation.__name__ if isinstance(activation, type) else activation or "linear"
    return name.lower()[:100] if isinstance(name, str) else "a function of its own"
