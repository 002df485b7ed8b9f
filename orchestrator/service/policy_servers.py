"""What a trainer's adapter must know of a job's model servers, also when it has only a `Client`."""

from collections.abc import Iterable

from orchestrator.config.load import Variant
from orchestrator.policies.config import HttpPolicyConfig
from orchestrator.service.wire import PolicyServers


def policy_servers(variants: Iterable[Variant]) -> dict[str, PolicyServers]:
    return {
        name: PolicyServers(len(policy.urls), (policy.sampling | policy.extra_body).get("temperature"))
        for name, _, job in variants
        if isinstance(policy := job.policy, HttpPolicyConfig)
    }
