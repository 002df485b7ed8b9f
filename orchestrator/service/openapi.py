"""The OpenAPI document, from the table and the types that the routes use."""

import importlib.metadata
from typing import Any

import msgspec

from orchestrator.service import wire

_JSON = "application/json"
_WAIT = {
    "name": "wait_s",
    "in": "query",
    "description": "Seconds until a 202, or between the blank lines that keep a stream open.",
    "schema": {"type": "number", "minimum": 0, "maximum": wire.MAX_WAIT_S, "default": wire.WAIT_S},
}


def document() -> dict[str, Any]:
    types = [wire.Pending, wire.Refusal, wire.Health]
    types += [kind for route in wire.ROUTES.values() for kind in (route.request, route.response)]
    found, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, found, strict=True))

    def body(description: str, kind: Any, media: str = _JSON) -> dict[str, Any]:
        return {"description": description, "content": {media: {"schema": schemas[kind]}}}

    def post(name: str, route: wire.Route) -> dict[str, Any]:
        streams = route.response is wire.Line
        responses: dict[str, Any] = {
            "200": body("One of these on each line.", route.response, "application/x-ndjson")
            if streams
            else body("Done.", route.response)
        }
        if route.waits:
            responses["202"] = body("The work goes on. Send the same request again.", wire.Pending)
        responses |= {str(status): {"$ref": f"#/components/responses/{status}"} for status in wire.REFUSALS}
        return {
            "operationId": name,
            "summary": route.summary,
            "parameters": [_WAIT] if route.waits or streams else [],
            "requestBody": {"required": True, "content": {_JSON: {"schema": schemas[route.request]}}},
            "responses": responses,
        }

    def get(name: str, summary: str, responses: dict[str, Any]) -> dict[str, Any]:
        return {"get": {"operationId": name, "summary": summary, "responses": responses}}

    def plain(media: str) -> dict[str, Any]:
        return {"200": {"description": "Done.", "content": {media: {}}}}

    refusals = {str(status): body(text, wire.Refusal) for status, text in wire.REFUSALS.items()}
    for status in ("429", "503"):
        refusals[status]["headers"] = {"Retry-After": {"schema": {"type": "integer"}}}
    health = {
        "200": body("Running or paused.", wire.Health),
        "503": body("Stopped or draining.", wire.Health),
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "rollout serve", "version": importlib.metadata.version("rollout-orchestrator")},
        "security": [{"token": []}, {}],
        "paths": {
            **{f"/v1/{name}": {"post": post(name, route)} for name, route in wire.ROUTES.items()},
            "/health": get("health", "Say whether work can go on", health),
            "/metrics": get("metrics", "Prometheus metrics", plain("text/plain")),
            "/openapi.json": get("openapi", "This document", plain(_JSON)),
        },
        "components": {
            "schemas": components,
            "responses": refusals,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
