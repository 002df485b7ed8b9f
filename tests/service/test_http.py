"""The service as a caller without the client sees it: limits, the token, and the OpenAPI document."""

import gzip
import io
import json

import jsonschema
import msgspec
import openapi_spec_validator
import pytest

from orchestrator import Batch, ConfigError, Group
from orchestrator.service import openapi, server, shared_calls, wire
from orchestrator.testing import SimulatedModel
from support import sums

TOKEN = "a-token-of-some-length"
SUBMIT = b'{"key": "k", "tasks": [{"prompt": %s, "answer": 1}]}'


async def test_bad_requests_are_refused_with_the_reason(service):
    client = await service.start(training={"max_backlog": 100})
    step = {"step": 1, "policy_version": 0}
    for path, body, status, words in [
        ("collect", b"{", 400, "must be JSON"),
        ("collect", b"[]", 400, "Expected `object`"),
        ("collect", {"groups": 1, "policy_version": 0}, 400, "required field `step`"),
        ("collect", {**step, "group": 1}, 400, "Did you mean 'groups'?"),
        ("collect", {**step, "groups": 0}, 400, "$.groups"),
        ("collect", {**step, "groups": True}, 400, "$.groups"),
        ("collect", {**step, "groups": 51}, 400, "102 rollouts are more than training.max_backlog"),
        ("collect", {**step, "tasks": sums(2), "rollouts_per_task": 51}, 400, "max_backlog"),
        ("collect", step, 400, "give `groups`"),
        ("collect", {**step, "groups": 1, "step": ""}, 400, "key or step"),
        ("collect?wait_s=nan", {**step, "groups": 1}, 400, "wait_s must be"),
        ("evaluate", {"policy_version": 0, "variant": "defualt"}, 400, "Did you mean 'default'?"),
        ("set_version", {"policy_version": 10**30}, 400, "policy_version"),
        ("submit", {"key": "k", "tasks": []}, 400, "no tasks"),
        ("submit", {"key": "k", "tasks": [*sums(1), {"answer": 1}]}, 400, "tasks.rows[1]"),
        ("submit", {"key": "k", "tasks": [{"$task": 1}]}, 400, "tasks[0] is not a Task"),
        ("submit", {"key": "k" * 2000, "tasks": sums(1)}, 400, "1,024 characters"),
        ("submit", SUBMIT % b'"\xff"', 400, "UTF-8"),
        ("submit", SUBMIT % (b"[" * 150 + b"]" * 150), 400, "nested more than 100"),
        ("submit", SUBMIT % (b"[" * 10**6 + b"]" * 10**6), 400, "nested more than 100"),
        ("submit", SUBMIT % (b" " * wire.MAX_BODY_BYTES), 413, "32 MiB"),
        ("result", {"key": "k"}, 404, "nothing is known"),
        ("nothing", {}, 404, "/openapi.json"),
    ]:
        data = io.BytesIO(body if isinstance(body, bytes) else json.dumps(body).encode())
        response = await service.send(f"/v1/{path}", data=data)
        message = (await response.json())["error"]["message"]
        assert (response.status, words in message) == (status, True), (path, message)
    assert (await service.send("/v1/collect", "GET")).headers["Allow"] == "POST"
    assert not service.model.asked
    assert (await client.collect(1, policy_version=0, step=1)).stats.scored == 2


async def test_the_size_limit_counts_what_a_body_unpacks_to(service, monkeypatch):
    monkeypatch.setattr(wire, "MAX_BODY_BYTES", 2**20)
    client = await service.start()
    packed = gzip.compress(SUBMIT % (b" " * 2**21))
    assert (await service.send("/v1/submit", data=packed, headers={"Content-Encoding": "gzip"})).status == 413
    with pytest.raises(ConfigError, match="Send fewer tasks"):
        await client.submit([{"prompt": "x" * 2**20}], key="k")
    with pytest.raises(ConfigError, match=r"tasks.rows\[1\]"):
        await client.submit([{"prompt": "x"}, {"prompt": object()}], key="k")


async def test_phases_that_nobody_waits_for_are_bounded(service, monkeypatch):
    monkeypatch.setattr(shared_calls, "MAX_PHASES", 2)
    await service.start()
    service.model.held = set(range(8))
    bodies = [{"groups": 1, "policy_version": 0, "step": step} for step in (1, 2, 3, 1)]
    statuses = [(await service.send("/v1/collect?wait_s=0", json=body)).status for body in bodies]
    assert statuses == [202, 202, 429, 202]


async def test_only_the_status_is_told_without_the_token(service, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    stranger = await service.start(token=TOKEN)
    wrong = {"Authorization": "Bearer another"}
    for method, path in [*(("POST", f"/v1/{n}") for n in wire.ROUTES), ("GET", "/metrics")]:
        assert (await service.send(path, method, headers=wrong)).status == 401
    assert await (await service.send("/health", "GET", headers=wrong)).json() == {"status": "ok"}
    with pytest.raises(ConfigError, match="token_env"):
        await stranger.pause()
    client = await service.client(token_env="TOKEN")
    await client.collect(1, policy_version=3)
    assert (await client.health()).policy_version == 3
    metrics = await service.send("/metrics", "GET", headers={"Authorization": f"Bearer {TOKEN}"})
    assert 'status="scored"' in await metrics.text()


async def test_a_web_page_cannot_call_a_server_without_a_token(service):
    await service.start()
    assert (await service.send("/v1/pause", headers={"Origin": "https://page.example"})).status == 403


async def test_the_document_is_valid_and_describes_every_real_exchange(service):
    model, spare = [await service.stack.enter_async_context(SimulatedModel()) for _ in range(2)]
    service.model = {"base_url": model.base_url, "model": "m"}
    await service.start()
    document = await (await service.send("/openapi.json", "GET")).json()
    openapi_spec_validator.validate(document)
    assert document == json.loads(json.dumps(openapi.document()))

    def check(value, described, media="application/json"):
        schema = {**described["content"][media]["schema"], "components": document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    requests = {
        "collect": {"groups": 1, "policy_version": 0, "step": 0},
        "evaluate": {"policy_version": 0, "tasks": sums(1)},
        "submit": {"key": "k", "tasks": sums(2)},
        "result": {"key": "k"},
        "stream": {"key": "k"},
        "withdraw": {"key": "k"},
        "in_flight": {},
        "cancel": {"rollout_id": "x"},
        "set_version": {"policy_version": 1},
        "pause": {},
        "resume": {},
        "rewind": {"policy_version": 1},
        "replicas": {},
        "add_replica": {"url": spare.base_url, "policy_version": 1},
        "drain_replica": {"url": spare.base_url},
        "remove_replica": {"url": spare.base_url},
        "finish": {},
        "heartbeat": {"counted_by": "a"},
    }
    assert {f"/v1/{name}" for name in requests} == {path for path in document["paths"] if "/v1/" in path}
    for name, body in requests.items():
        operation = document["paths"][f"/v1/{name}"]["post"]
        check(body, operation["requestBody"])
        response = await service.send(f"/v1/{name}?wait_s=100", json=body)
        assert response.status == 200
        for line in (await response.text()).splitlines():
            check(json.loads(line), operation["responses"]["200"], response.content_type)
    refused = await service.send("/v1/submit", json={"key": "k", "tasks": sums(1)})
    check(await refused.json(), document["components"]["responses"]["409"])


async def test_a_batch_is_encoded_one_rollout_at_a_time(service):
    client = await service.start()
    batch = await client.collect(4, policy_version=0)
    largest = max(len(msgspec.json.encode(rollout)) for rollout in batch.rollouts)
    empty = msgspec.structs.replace(batch, groups=[])
    hollow = msgspec.structs.replace(batch, groups=[Group(batch.groups[0].task, [])])
    for value in (batch, empty, hollow):
        pieces = list(server._pieces(value))
        assert msgspec.json.decode(b"".join(pieces), type=Batch) == value
        assert max(map(len, pieces)) <= largest


async def test_a_result_larger_than_any_buffer_arrives_whole(service):
    client = await service.start()
    rows = [{"prompt": f"{n} " + "é\n" * 100_000, "answer": n + 1} for n in range(2)]
    await client.submit(rows, key="k")
    streamed = dict([pair async for pair in client.stream_result("k")])
    assert (await client.result("k")).groups == [streamed[0], streamed[1]]
    assert streamed[1].rollouts[1].trajectory.messages[0]["content"] == rows[1]["prompt"]
