"""The environment variables that an agent starts with. It may run the model's commands, `env` among them."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from orchestrator.sandbox.environment import NAMED_LIKE_A_SECRET
from orchestrator.sections.base import bad_keys
from orchestrator.types import Model
from orchestrator.util.secrets import Secrets

_LOOPBACK = "127.0.0.1,localhost"


def pointing_at(model: Model) -> dict[str, str]:
    """Both spellings of each URL, since libraries differ in which one wins."""
    without_version = model.base_url.removesuffix("/v1")
    return {
        "OPENAI_BASE_URL": model.base_url,
        "OPENAI_API_BASE": model.base_url,
        "OPENAI_API_KEY": model.api_key,
        "ANTHROPIC_BASE_URL": without_version,
        "ANTHROPIC_API_BASE": without_version,
        "ANTHROPIC_API_KEY": model.api_key,
    }


GATEWAY_VARIABLES = frozenset(pointing_at(Model("", "", "")))


def given(env: Mapping[str, str | None], secrets: Secrets) -> dict[str, str]:
    """The job's `env`, with its secrets read."""
    return {
        name: secrets.read(name, needed_by="environment.env") or "" if value is None else value
        for name, value in env.items()
    }


def refuse_policy_keys(job: Any, passed_on: Collection[str]) -> None:
    if (key := getattr(job.policy, "api_key_env", None)) in passed_on:
        problem = f"env: {key} holds the policy's key, which an agent never gets. Leave it out."
        raise bad_keys({"environment": problem})
    for role, policy in job.role_policies.items():
        if (key := getattr(policy, "api_key_env", None)) in passed_on:
            problem = f"env: {key} holds the key of the role {role}, which an agent never gets."
            raise bad_keys({"environment": f"{problem} Leave it out."})


def inherited(secrets: Secrets) -> dict[str, str]:
    """Ours, without the job's secrets, whatever else is named like one, and the ways around the gateway."""
    withheld = GATEWAY_VARIABLES | secrets.variables.keys()
    kept = {
        name: value
        for name, value in os.environ.items()
        if not (name in withheld or NAMED_LIKE_A_SECRET.search(name)) and secrets.mask(value) == value
    }
    # The Agents SDK would upload every conversation to OpenAI, whatever its base URL is.
    return {"OPENAI_AGENTS_DISABLE_TRACING": "1", **kept, **no_proxy()}


def no_proxy() -> dict[str, str]:
    """Most clients would send even a call to the gateway through a proxy."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if hosts != "*":
        hosts = f"{hosts},{_LOOPBACK}" if hosts else _LOOPBACK
    return {"no_proxy": hosts, "NO_PROXY": hosts}
