"""The gateway's HTTP server. It serves every attempt of one process, each under a path of its own.

A reply is sent only once it is whole, also as a stream: some agents carry on from half a reply.
"""

import asyncio
import contextlib
import functools
import hmac
import secrets
import time
from collections.abc import AsyncIterator

from aiohttp import web

from orchestrator.errors import Fault, Refused
from orchestrator.gateway.endpoint import Call, Endpoint
from orchestrator.policies.apis.base import BadRequest, ClientRequest, Json
from orchestrator.policies.apis.served import SERVED
from orchestrator.recording.agent_recorder import AgentRecorder, EpisodeOver
from orchestrator.telemetry.stats import Telemetry
from orchestrator.types import Reply, StopReason, text_of
from orchestrator.util import codec
from orchestrator.util.serving import listening

MAX_BODY_BYTES = 64 * 2**20
KEEP_ALIVE_S = 3.0  # httpx gives up after 5 s of silence, unless it is told otherwise

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1000
# An agent needs the answer of these. Other unknown routes are mostly probes, which it can do without.
_MODEL_ROUTES = (
    *(api.path for api in SERVED),
    "/completions",
    "/embeddings",
    "/responses/compact",
    ":generateContent",
    ":streamGenerateContent",
)
_JSON = {"Content-Type": "application/json"}
_EVENTS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_FINAL = _JSON | {"x-should-retry": "false"}


class _Refusal(Exception):
    """An error in the client's own API. `kind` is for the metrics."""

    def __init__(self, status: int, body: Json, kind: str) -> None:
        self.status, self.body, self.kind = status, body, kind


class Gateway:
    """Checks each request's key, holds the request until its call has ended, and answers in its API.

    Retries and pauses are waited out here, so every error that a client gets is final.
    """

    def __init__(self, telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._stage = telemetry.stage("gateway")
        self._endpoints: dict[str, Endpoint] = {}
        self._origin = ""
        self._starting = asyncio.Lock()
        self._stack = contextlib.AsyncExitStack()

    def app(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        for api in SERVED:
            app.router.add_post(f"/r/{{id}}/v1{api.path}", functools.partial(self._serve, api))
        app.router.add_route("*", "/{path:.*}", self._serve_other)
        return app

    async def start(self) -> None:
        """Begin to listen, unless it already does."""
        async with self._starting:
            if not self._origin:
                server = listening(self.app(), "127.0.0.1", 0, token=None)
                self._origin = await self._stack.enter_async_context(server)

    async def aclose(self) -> None:
        await self._stack.aclose()

    @contextlib.asynccontextmanager
    async def endpoint(self, recorder: AgentRecorder) -> AsyncIterator[Endpoint]:
        """A URL and a key that reach `recorder` until the block ends."""
        endpoint = Endpoint(recorder, self._origin)
        self._endpoints[endpoint.id] = endpoint
        try:
            yield endpoint
        finally:
            del self._endpoints[endpoint.id]
            await endpoint.aclose()

    async def _serve(self, api: type[ClientRequest], http: web.Request) -> web.StreamResponse:
        began, stage = time.monotonic(), self._stage
        stage.in_flight += 1
        try:
            if (endpoint := self._endpoints.get(http.match_info["id"])) is None:
                raise _expired(api)
            if not _has_key(http, endpoint):
                with contextlib.suppress(web.HTTPRequestEntityTooLarge, web.RequestPayloadError):
                    endpoint.wrongly_keyed.add(hash(await http.read()))
                raise _expired(api)
            body, request = await self._read(api, http, endpoint)
            is_retry = http.headers.get("x-stainless-retry-count", "0") != "0"
            if call := endpoint.earlier_call(body, is_retry=is_retry):
                stage.retries["joined"] += 1
            return await self._answer(http, request, endpoint, call or endpoint.begin(request, body), began)
        except _Refusal as refusal:
            return self._refuse(refusal)
        finally:
            stage.in_flight -= 1

    async def _serve_other(self, http: web.Request) -> web.Response:
        """The routes that make no model call. Clients ask them for a name, or when to compact."""
        name, _, route = http.path.removeprefix("/r/").partition("/v1")
        api = next((api for api in SERVED if route.startswith(api.path)), SERVED[0])
        served = ", ".join(f"/v1{api.path}" for api in SERVED)
        said = f"the gateway does not serve {http.method} {http.path:.200}. It serves POST {served}"
        endpoint = self._endpoints.get(name.partition("/")[0])
        if endpoint and http.method == "POST" and http.path.endswith(_MODEL_ROUTES):
            endpoint.unanswered = _refused(said, "not_found")
        try:
            if endpoint is None or not _has_key(http, endpoint):
                raise _expired(api)
            if (http.method, route) == ("GET", "/models"):
                model = {"id": model_name(endpoint.recorder), "object": "model", "created": 0, "owned_by": ""}
                return web.json_response({"object": "list", "data": [model]})
            if http.method == "POST" and route in ("/messages/count_tokens", "/responses/input_tokens"):
                _, request = await self._read(api, http, None)
                return web.json_response({"input_tokens": _estimated_tokens(request)})
            raise _Refusal(404, api.error(404, said), "not_found")
        except _Refusal as refusal:
            return self._refuse(refusal)

    async def _read(
        self, api: type[ClientRequest], http: web.Request, endpoint: Endpoint | None
    ) -> tuple[bytes, ClientRequest]:
        try:
            body, call_id = await http.read(), secrets.token_hex(12)
            request = endpoint.reader.read(api, body, call_id) if endpoint else api(body, call_id)
        except web.HTTPRequestEntityTooLarge:
            status, kind, problem = 413, "too_large", f"the request is over {MAX_BODY_BYTES // 2**20} MiB"
        except (BadRequest, web.RequestPayloadError) as error:
            status, kind, problem = 400, "bad_request", str(error)
        else:
            if endpoint and endpoint.closed:
                raise _expired(api)
            return body, request
        if endpoint:
            endpoint.unanswered = _refused(problem, kind)
        raise _Refusal(status, api.error(status, problem), kind)

    async def _answer(
        self, http: web.Request, request: ClientRequest, endpoint: Endpoint, call: Call, began: float
    ) -> web.StreamResponse:
        try:
            held = await _hold(http, request, call)
        except asyncio.CancelledError:
            endpoint.hung_up(call)
            raise
        if call.result.cancelled():
            result: Reply | _Refusal = _expired(type(request))
        else:
            endpoint.delivered(call)
            given = call.result.result()
            result = given if isinstance(given, Reply) else self._refusal_for(request, given)
        if isinstance(result, Reply):
            self._stage.done(time.monotonic() - began)
            data = request.events(result) if request.stream else codec.dumps(request.body(result))
            if held is None:
                return web.Response(body=data, headers=_EVENTS if request.stream else _JSON)
        elif held is None:
            raise result
        else:
            self._stage.errors[result.kind] += 1
            if not request.stream:
                # Status 200 has been sent, and a client would read an error's body as a reply.
                if http.transport:
                    http.transport.abort()
                return held
            data = request.error_event(result.body)
        with contextlib.suppress(ConnectionError):
            await held.write_eof(data)
        return held

    def _refusal_for(self, request: ClientRequest, reason: EpisodeOver | Fault) -> _Refusal:
        if isinstance(reason, Fault):  # its words are the model server's, which are not for the agent
            said = f"the model call failed ({reason.kind}), and so has this attempt"
            return _Refusal(502, request.error(502, said), "policy")
        said = self._telemetry.message(reason)
        is_full = reason.stop_reason is StopReason.CONTEXT_OVERFLOW
        return _Refusal(400, request.overflow(said) if is_full else request.error(400, said), "episode_over")

    def _refuse(self, refusal: _Refusal) -> web.Response:
        self._stage.errors[refusal.kind] += 1
        return web.Response(status=refusal.status, body=codec.dumps(refusal.body), headers=_FINAL)


def model_name(recorder: AgentRecorder) -> str:
    return str(getattr(recorder.policy.config, "model", "policy"))


def _has_key(http: web.Request, endpoint: Endpoint) -> bool:
    offered = (http.headers.get("Authorization", "").rpartition(" ")[2], http.headers.get("x-api-key", ""))
    return any(hmac.compare_digest(key.encode(errors="replace"), endpoint.key.encode()) for key in offered)


def _estimated_tokens(request: ClientRequest) -> int:
    """By bytes, since a character of Chinese is about a token. An image's base64 says nothing of its cost."""
    size, images = len(codec.dumps(request.tools)), 0
    for message in request.messages:
        size += len(codec.dumps([message["role"], text_of(message), message.get("tool_calls")]))
        if not isinstance(message["content"], str):
            images += sum(part.get("type") == "image_url" for part in message["content"])
    return size // _BYTES_PER_TOKEN + images * _TOKENS_PER_IMAGE


def _refused(problem: str, kind: str) -> Refused:
    return Refused(f"the agent's last request was refused: {problem}", kind=kind)


def _expired(api: type[ClientRequest]) -> _Refusal:
    return _Refusal(401, api.error(401, "the key is wrong, or the attempt that it was for has ended"), "auth")


async def _hold(http: web.Request, request: ClientRequest, call: Call) -> web.StreamResponse | None:
    """Waits for the call. If that took long, returns the response that was begun to keep the client."""
    held = None
    call.clients += 1
    try:
        while not (await asyncio.wait([call.result], timeout=KEEP_ALIVE_S))[0]:
            if held is None:
                held = web.StreamResponse(headers=_EVENTS if request.stream else _JSON)
                await held.prepare(http)
            await held.write(request.keep_alive() if request.stream else b" ")  # JSON may begin with spaces
    except ConnectionError:
        raise asyncio.CancelledError from None  # as aiohttp does when it is the first to see the client go
    finally:
        call.clients -= 1
    return held
