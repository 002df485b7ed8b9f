"""A model behind HTTP, whichever API it speaks. A reply that is broken or cut off in transit is no reply."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import msgspec
from yarl import URL

from orchestrator.calls.coalescing import Coalescer
from orchestrator.errors import Fault, Refused, RetryLater, StopRun
from orchestrator.policies.apis.base import Api, Json
from orchestrator.policies.base import NO_ROOM, Episode, Options, ReplyWithOpaque, Tools
from orchestrator.policies.config import HttpPolicyConfig
from orchestrator.policies.refusals import Server, classify
from orchestrator.policies.request_values import read_values
from orchestrator.types import Message, Reply, StopReason
from orchestrator.util import codec, net
from orchestrator.util.secrets import Secrets

T = TypeVar("T")

_PROBE_TOKENS = 16
_NEED_TOOLS = ("tool_choice", "parallel_tool_calls")  # servers refuse these without tools


class _Overflow(Exception):
    """The prompt and its token limit do not fit the context. It holds the server's words."""


class HttpPolicy:
    """Talks to one server. The key, the probe and the reading of errors are the same for every `Api`."""

    def __init__(self, config: HttpPolicyConfig, secrets: Secrets, api: Api) -> None:
        self._api = api
        self._returns_reasoning = config.return_reasoning
        (url,) = config.urls
        key, advice = config.api_key(url, secrets)
        if config.headers or config.query:
            advice += " If the key belongs in `headers` or `query`, check it there."
        self._server = Server(url, config.model, advice)
        base, query = URL(url), read_values(config.query, "query", secrets)
        self._url = base.with_path(api.route(base.path)).with_query(base.query).update_query(query)
        self._decode: Callable[[bytes], Any] = codec.loads
        self._body: Json = {"model": config.model, **api.defaults(stream=config.stream)}
        self._body |= api.combine(api.translate(config.sampling), config.extra_body)
        self._seed = None if "seed" in config.extra_body else config.sampling.get("seed")
        own = read_values(config.headers, "headers", secrets)
        usual, replaced = {"Content-Type": "application/json"} | api.headers(key), set(map(str.lower, own))
        headers = {name: value for name, value in usual.items() if name.lower() not in replaced} | own
        self._http = net.client(url, headers)
        self._coalescer = Coalescer()

    async def generate(self, messages: list[Message], tools: Tools, episode: Episode) -> Reply:
        opaque = episode.opaque if self._returns_reasoning else None
        settings = self._body if episode.options is None else self._settings_with(episode.options, tools)
        body = self._api.write_request(settings, messages, tools, opaque)
        seed = episode.options.sampling.get("seed", self._seed) if episode.options else self._seed
        if type(seed) is int and seed != -1:  # -1 asks for a random one
            body["seed"] = episode.seed(seed)
        try:
            reply = await self._complete(body, episode)
        except _Overflow as refusal:
            return Reply(str(refusal), stop=StopReason.CONTEXT_OVERFLOW)
        if stop := settings.get("stop"):
            self._api.apply_stop(reply, [stop] if isinstance(stop, str) else stop)
        if opaque is not None and isinstance(reply, ReplyWithOpaque):
            opaque[len(messages)] = reply.opaque
        return reply

    async def probe(self, *, brief: bool = False) -> Reply:
        """What this prompt is refused for, every prompt would be. So that stops the run."""
        # OpenAI refuses to write JSON for a prompt that does not mention it.
        prompt = "Say OK in JSON." if self._body.keys() & {"response_format", "text"} else "Say OK."
        body = self._api.write_request(self._body, [{"role": "user", "content": prompt}], (), None)
        for key in _NEED_TOOLS:
            if "tools" not in body:
                body.pop(key, None)
        lowered = {key: _PROBE_TOKENS for key in self._api.limit_keys if brief and key in body}
        try:
            return await self._complete(body | lowered, None)
        except _Overflow as refusal:
            advice = "Even the shortest prompt leaves no room to answer: lower the token limit in sampling."
            raise StopRun(f"{refusal}. {advice}", kind=NO_ROOM) from None
        except Refused as fault:
            if fault.kind == "auth":
                raise StopRun(f"{fault}. {self._server.key_advice}", kind=fault.kind) from None
            if not lowered:
                raise
        return await self.probe()  # the low limit may be what was refused

    def use_model(self, name: str) -> None:
        """For the calls that begin from now on."""
        self._body = self._body | {"model": name}

    def report_versions(self, server: str) -> None:
        """Give replies their `version_spans` from now on, if this API has them."""

    async def aclose(self) -> None:
        await self._http.close()

    def _settings_with(self, options: Options, tools: Tools) -> Json:
        api, settings = self._api, dict(self._body)
        asked = {key: value for key, value in msgspec.structs.asdict(options).items() if value is not None}
        if sampling := api.translate(asked.pop("sampling")):
            if sampling.keys() & api.limit_keys:
                settings = {key: value for key, value in settings.items() if key not in api.limit_keys}
            settings = api.combine(settings, sampling)
        if limit := asked.pop("max_tokens", None):
            for key in [key for key in api.limit_keys if key in settings] or api.limit_keys[:1]:
                own = settings.get(key)
                settings[key] = min(own, limit) if isinstance(own, int) and own > 0 else limit
        if stop := asked.pop("stop"):
            own = settings.get(api.stop_key) or []
            settings[api.stop_key] = list(dict.fromkeys([*([own] if isinstance(own, str) else own), *stop]))
        if not tools:
            asked = {key: value for key, value in asked.items() if key not in _NEED_TOOLS}
        return api.combine(settings, api.translate(asked))

    def _complete(self, body: Json, episode: Episode | None) -> Awaitable[Reply]:
        return self._post(self._url, body, lambda answer: self._api.read_reply(answer, body))

    def _classify(self, status: int, headers: Mapping[str, str], body: bytes) -> Fault | None:
        return classify(status, headers, body, self._server)

    async def _post(
        self,
        url: URL,
        body: dict[str, Any],
        read: Callable[[dict[str, Any]], T],
        own_headers: Mapping[str, str] | None = None,
        decode: Callable[[bytes], Any] | None = None,
    ) -> T:
        try:
            data = codec.dumps(body)
            await self._coalescer.wait()
            response = await self._http.post(url, data=data, headers=own_headers, allow_redirects=False)
            try:  # `async with` would do the same in four more coroutines
                status, headers = response.status, response.headers
                if status != 200:
                    error = await net.read_body(response)
                else:
                    if headers.get("Content-Type", "").startswith("text/event-stream"):
                        answer = await self._api.read_stream(response.content.iter_any())
                    else:
                        answer = (decode or self._decode)(await net.read_body(response))
                    if (inside := self._api.error_in(answer)) is None:
                        return read(answer)
                    error = codec.dumps(inside)
            finally:
                response.release()
        except net.TRANSPORT_ERRORS as broken:
            raise net.transport_fault(broken, self._url) from None
        except (ValueError, LookupError, TypeError, AttributeError) as odd:
            problem = f"did not answer with {self._api.answer_name} ({type(odd).__name__}: {odd})"
            raise RetryLater(f"{net.origin(self._url)} {problem}", kind="bad_reply") from None
        fault = self._classify(status, headers, error)
        raise fault or _Overflow(net.status_line(status, self._url, net.error_body(error)))
