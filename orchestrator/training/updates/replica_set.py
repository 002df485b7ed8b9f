"""The coordinator's table of replicas: how it is filled, shared with workers, and kept over a restart."""

import msgspec
from pydantic import TypeAdapter, ValidationError

from orchestrator.calls.replica_table import ReplicaState, ReplicaTable
from orchestrator.errors import ConfigError
from orchestrator.ledger import files
from orchestrator.ledger.writer import Ledger
from orchestrator.policies.config import MAX_REPLICAS, HttpPolicyConfig
from orchestrator.policies.server_control import ServerAddress, ServerControl
from orchestrator.scheduling.components import Components
from orchestrator.sections.base import Url, suggest
from orchestrator.training_types import Replica
from orchestrator.util import codec


class _Stored(msgspec.Struct):
    own_names: list[list[str]]
    """The job's own URLs for each endpoint."""
    replicas: list[ReplicaState]
    """With the indexes of their endpoints."""
    applied: int | None
    seen_at: dict[str, float]


class ReplicaSet:
    """The servers of the variants that are trained. Call `publish` after any change to their states."""

    def __init__(self, components: Components, ledger: Ledger) -> None:
        self._gate, self._ledger, self._telemetry = components.version_gate, ledger, components.telemetry
        self._secrets = components.telemetry.secrets
        config = components.job.training
        self._by_variant = {r.variant.name: r.job.policy for r in components.runtimes if components.executor}
        trained = [own for name, own in self._by_variant.items() if not config.mix or name in config.mix]
        served = [policy for policy in trained if isinstance(policy, HttpPolicyConfig)]
        self.table = table = ReplicaTable(server=None if config.pause == "drain" else config.pause)
        if (table.server or config.versioned_model) and len(served) < len(trained):
            key = "pause" if table.server else "versioned_model"
            raise ConfigError(f"training.{key} needs a policy with a `base_url`")
        if config.versioned_model:
            table.model_names = {policy.model: config.versioned_model for policy in served}
        self.policies = {policy.endpoint: policy for policy in served}
        for endpoint, policy in self.policies.items():
            for url in policy.urls:
                self.insert(url.rstrip("/"), endpoint)
        self._own_names = [sorted(state.name for state in table.of(e)) for e in self.policies]
        self._controls: dict[str, ServerControl] = {}
        self._saved = b""
        self.published = False
        self.applied: int | None = None
        """The latest of the trainer's versions that was passed on to the replicas."""
        self.seen_at: dict[str, float] = {}
        """By name: a time at which the replica had its version, by the server's own clock."""
        if table.server or table.model_names or any(len(policy.urls) > 1 for policy in served):
            self.publish()

    @property
    def states(self) -> list[ReplicaState]:
        return [state for state in self.table.replicas.values() if state.status != "removed"]

    def listed(self) -> list[Replica]:
        if not self.published:
            return [Replica(state.name, "serving", self._gate.version) for state in self.states]
        return [Replica(s.name, s.status, s.version, s.reason) for s in self.states]

    def publish(self) -> None:
        self.published = True
        self._telemetry.training.replicas = self.listed()
        self._gate.set_table(self.table)

    def start_routing(self) -> None:
        """Until now, calls went straight to the job's one server."""
        if not self.published:
            self.applied = self._gate.version
            for state in self.states:
                state.version = self._gate.version
            self.publish()

    def insert(self, url: str, endpoint: object) -> ReplicaState:
        state = self.table.replicas.setdefault(url, ReplicaState(url, self._secrets.mask(url)))
        if endpoint not in state.endpoints:
            state.endpoints.append(endpoint)
        return state

    def known(self, url: str) -> ReplicaState | None:
        url = str(url).rstrip("/")
        return next((state for state in self.table.replicas.values() if url in (state.url, state.name)), None)

    def find(self, url: str) -> ReplicaState:
        if (state := self.known(url)) is None:
            self._secrets.hide_in_urls(url)
            shown, names = self._secrets.mask(str(url))[:200], [state.name for state in self.states]
            raise ConfigError(f"there is no replica {shown!r}. {suggest(shown, names)}")
        return state

    def new(self, url: str, variant: str | None) -> ReplicaState:
        """One that is not in use yet."""
        try:
            url = TypeAdapter[str](Url).validate_python(url).rstrip("/")
        except ValidationError:
            raise ConfigError("give the replica's full URL, as in http://127.0.0.1:8001/v1") from None
        self._secrets.hide_in_urls(url)
        if self._secrets.mask(url) != url:
            raise ConfigError("an added URL is stored, so it must hold no secret. Use api_key_env for that.")
        if len(self.states) >= MAX_REPLICAS:
            raise ConfigError(f"there are {MAX_REPLICAS:,} replicas already. Remove one first.")
        if not self.policies:
            raise ConfigError("only a policy with a `base_url` has replicas")
        named = [
            name
            for name, policy in self._by_variant.items()
            if isinstance(policy, HttpPolicyConfig) and policy.endpoint in self.policies
        ]
        if variant not in named and (variant is not None or len(self.policies) > 1):
            raise ConfigError(f"say which `variant` the replica serves. {suggest(variant or '', named)}")
        state = self.insert(url, self._by_variant[variant or named[0]].endpoint)
        state.status = "removed"
        return state

    def address(self, state: ReplicaState) -> ServerAddress:
        return ServerAddress(state.url, self.policies[state.endpoints[0]], self._secrets)

    def control(self, state: ReplicaState) -> ServerControl:
        if state.url not in self._controls:
            assert self.table.server is not None
            policy, stage = self.policies[state.endpoints[0]], self._telemetry.stage("updates")
            self._controls[state.url] = ServerControl(
                self.table.server, state.url, policy, self._secrets, stage
            )
        return self._controls[state.url]

    async def close_control(self, url: str) -> None:
        if control := self._controls.pop(url, None):
            await control.aclose()

    async def aclose(self) -> None:
        for url in [*self._controls]:
            await self.close_control(url)

    async def save(self) -> None:
        places: dict[object, object] = {endpoint: place for place, endpoint in enumerate(self.policies)}
        stored = [
            msgspec.structs.replace(state, url=state.name, endpoints=[places[e] for e in state.endpoints])
            for state in self.table.replicas.values()
        ]
        data = codec.dumps(_Stored(self._own_names, stored, self.applied, self.seen_at))
        if data != self._saved:
            await self._ledger.call(self._write, data)
            self._saved = data

    async def load(self, *, whole: bool) -> None:
        """Take over the stored table, or unless `whole` only which added replicas may still be paused.

        If the job's own URLs have changed, the stored ones may be other people's servers by now.
        """
        if not (data := await self._ledger.call(files.get_meta, self._ledger.db, "replicas")):
            return
        stored = msgspec.json.decode(data, type=_Stored)
        if stored.own_names != self._own_names:
            return
        if whole:
            self.applied, self.seen_at = stored.applied, stored.seen_at
        endpoints: dict[object, object] = dict(enumerate(self.policies))
        for old in stored.replicas:
            state = self.known(old.name)
            if whole or (state is None and old.frozen):
                old.url = state.url if state else old.name
                old.endpoints = [endpoints[place] for place in old.endpoints]
                old.status = old.status if whole else "removed"
                self.table.replicas[old.url] = old
                self.publish()

    def _write(self, data: bytes) -> None:
        with files.transaction(self._ledger.db):
            files.set_meta(self._ledger.db, replicas=data)
