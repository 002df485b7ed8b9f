"""The ways in which a healthy HTTP service still fails now and then."""

import random

from aiohttp import web


def transient_fault(request: web.Request, rng: random.Random) -> web.Response:
    status = rng.choice([429, 500, 503, None])
    if status is None and request.transport is not None:
        request.transport.abort()
    headers = {"Retry-After": "0.2"} if status == 429 else {}
    return web.json_response({"error": {"message": "simulated fault"}}, status=status or 500, headers=headers)
