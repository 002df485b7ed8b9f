"""The `policy` section."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from orchestrator.config.base import Target, Url, Variable, bad_keys
from orchestrator.config.choice import by_type
from orchestrator.policies.base import Policy, PolicySection
from orchestrator.rllib.config import RLlibConfig, RLlinkConfig
from orchestrator.secrets import Secrets

_OURS = {
    "model": "set `model` one level up",
    "messages": "the messages come from the tasks",
    "stream": "set `stream` one level up",
    "n": "set rollouts_per_task instead",
}
_SAMPLING = """
    temperature top_p top_k top_a min_p typical_p max_tokens max_completion_tokens min_tokens stop
    stop_token_ids seed frequency_penalty presence_penalty repetition_penalty repeat_penalty length_penalty
    logit_bias logprobs top_logprobs prompt_logprobs response_format reasoning reasoning_effort
    chat_template chat_template_kwargs ignore_eos
""".split()  # noqa: SIM905
DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"
TOKEN_LIMIT_KEYS = ("max_completion_tokens", "max_tokens")


class OpenAIConfig(PolicySection):
    type: Literal["openai"]
    base_url: Url
    model: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
    api_key_env: Variable | None = DEFAULT_KEY_VARIABLE
    sampling: dict[str, Any] = Field(default_factory=dict)
    extra_body: dict[str, Any] = Field(default_factory=dict)
    stream: bool = False

    operational = PolicySection.operational | {"base_url", "api_key_env", "stream"}

    @field_validator("sampling", "extra_body")
    @classmethod
    def _not_ours(cls, body: dict[str, Any]) -> dict[str, Any]:
        if problems := {key: _OURS[key] for key in body if key in _OURS}:
            raise bad_keys(problems)
        return body

    @field_validator("sampling")
    @classmethod
    def _no_near_miss(cls, sampling: dict[str, Any]) -> dict[str, Any]:
        # Most servers ignore a key they do not know, so a typo would silently change the experiment.
        problems = {
            key: f"unknown key. Did you mean {close[0]!r}? If the server does take it, put it in extra_body."
            for key in sampling
            if key not in _SAMPLING and (close := difflib.get_close_matches(key.lower(), _SAMPLING, 1, 0.8))
        }
        if problems:
            raise bad_keys(problems)
        return sampling

    @property
    def simulated(self) -> bool:
        return self.model == "simulated"

    @property
    def endpoint(self) -> object:
        return self.base_url.rstrip("/")

    @property
    def max_tokens(self) -> int | None:
        limits = (self.sampling.get(key) for key in TOKEN_LIMIT_KEYS)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    def build(self, secrets: Secrets) -> Policy:
        from orchestrator.policies.openai import OpenAIPolicy

        return OpenAIPolicy(self, secrets)


class PythonPolicyConfig(PolicySection):
    type: Literal["python"]
    target: Target
    args: dict[str, Any] = Field(default_factory=dict)

    @property
    def endpoint(self) -> object:
        return self.target

    def build(self, secrets: Secrets) -> Policy:
        from orchestrator.policies.python import PythonPolicy

        return PythonPolicy(self.target, self.args)


class SimulatedPolicyConfig(PolicySection):
    type: Literal["simulated"]

    @property
    def simulated(self) -> bool:
        return True

    def build(self, secrets: Secrets) -> Policy:
        from orchestrator.policies.python import PythonPolicy

        return PythonPolicy("orchestrator.testing.model:simulated_policy", {})


_Choices = OpenAIConfig | PythonPolicyConfig | SimulatedPolicyConfig | RLlibConfig | RLlinkConfig
PolicyConfig = Annotated[
    _Choices, Field(discriminator="type"), by_type("policies", _Choices, default="openai")
]
