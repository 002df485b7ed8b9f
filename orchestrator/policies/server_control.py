"""The routes with which vLLM and SGLang pause generation, and label their weights."""

import functools
from typing import Any, NamedTuple

from yarl import URL

from orchestrator.calls.deadlines import timed
from orchestrator.calls.replica_table import Server
from orchestrator.calls.retrying import retry
from orchestrator.errors import Fault, StopRun
from orchestrator.policies.config import HttpPolicyConfig
from orchestrator.policies.request_values import read_values
from orchestrator.telemetry.stats import Stage
from orchestrator.util import codec, net
from orchestrator.util.secrets import Secrets

_NO_ROUTE = (404, 405)


class Patience(NamedTuple):
    attempts: int
    timeout_s: float


class _Route(NamedTuple):
    path: str
    body: dict[str, Any] | None = None
    """None for a GET."""
    query: dict[str, str] | None = None


class _Routes(NamedTuple):
    pause: _Route
    resume: _Route
    read_label: _Route
    set_label: _Route
    needs: str


# Both pauses keep the calls and let their cached keys and values go, which the old weights computed.
_ROUTES = {
    "vllm": _Routes(
        _Route("pause", {}, {"mode": "keep", "clear_cache": "true"}),
        _Route("resume", {}),
        _Route("weight_info"),
        _Route("update_weight_version", {}),
        "that this is vLLM itself and not a router, started with VLLM_SERVER_DEV_MODE=1",
    ),
    "sglang": _Routes(
        _Route("pause_generation", {"mode": "retract"}),
        _Route("continue_generation", {}),
        _Route("model_info"),
        _Route("update_weight_version", {"abort_all_requests": False}),  # by default it aborts them
        "that this is SGLang itself and not a router",
    ),
}


class ServerAddress:
    """Where a model server's other routes are, and the headers that the policy sends to it."""

    def __init__(self, url: str, config: HttpPolicyConfig, secrets: Secrets) -> None:
        self.url = URL(url).update_query(read_values(config.query, "query", secrets))
        key, _ = config.api_key(url, secrets)
        usual = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        own = read_values(config.headers, "headers", secrets)
        self.headers = usual | {name.lower(): value for name, value in own.items()}

    def route(self, path: str) -> URL:
        root = self.url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        return self.url.with_path(f"{root}/{path}").with_query(self.url.query)


class ServerControl:
    """One server. Each method raises a `Fault` unless the server confirms, and is safe to repeat."""

    def __init__(
        self, server: Server, url: str, config: HttpPolicyConfig, secrets: Secrets, stage: Stage
    ) -> None:
        self._routes, self._stage = _ROUTES[server], stage
        self._address = ServerAddress(url, config, secrets)
        self._http = net.client(url, self._address.headers)

    async def pause(self, patience: Patience) -> None:
        await self._send(self._routes.pause, patience)

    async def resume(self, patience: Patience) -> None:
        await self._send(self._routes.resume, patience)

    async def label(self, patience: Patience) -> str:
        """What it calls its weights, or "" if it does not say."""
        answer = await self._send(self._routes.read_label, patience, optional=True)
        try:
            label = codec.loads(answer)["weight_version"]
        except (ValueError, LookupError, TypeError):
            return ""
        return "" if label is None else str(label)[:100]

    async def set_label(self, label: object, patience: Patience) -> None:
        route = self._routes.set_label
        body = {**(route.body or {}), "new_version": str(label)}
        await self._send(route._replace(body=body), patience, optional=True)

    async def check_routes(self) -> None:
        """Pauses nothing, as a training may be using the server. A route for POST answers a GET with 405."""
        for route in (self._routes.pause, self._routes.resume):
            response = await net.fetch(self._http, url := self._url_of(route), None)
            if response.status != 405:
                said = net.status_line(response.status, url, net.error_body(response.body))
                raise StopRun(f"/{route.path}: {said}. Check {self._routes.needs}", kind="not_found")

    async def aclose(self) -> None:
        await self._http.close()

    async def _send(self, route: _Route, patience: Patience, *, optional: bool = False) -> bytes:
        """Older releases can pause but have no labels, so those routes are `optional`."""
        data = None if route.body is None else codec.dumps(route.body)
        send = functools.partial(self._try_once, self._url_of(route), data, optional)
        try:
            return await retry(
                lambda _: timed(send(), self._stage, patience.timeout_s), self._stage, patience.attempts
            )
        except Fault as fault:
            raise Fault(f"/{route.path}: {fault}", kind=fault.kind) from None

    def _url_of(self, route: _Route) -> URL:
        return self._address.route(route.path).update_query(route.query or {})

    async def _try_once(self, url: URL, data: bytes | None, optional: bool) -> bytes:
        response = await net.fetch(self._http, url, data)
        if response.ok or (optional and response.status in _NO_ROUTE):
            return response.body
        said = net.status_line(response.status, url, net.error_body(response.body))
        if response.status in _NO_ROUTE:
            raise StopRun(f"{said}. Check {self._routes.needs}", kind="not_found")
        raise net.status_fault(response, said, token="api_key_env", url="base_url")
