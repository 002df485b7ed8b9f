"""A remote grader in a few lines. Any language will do: it reads JSON and answers with JSON."""

import re

from aiohttp import web


async def grade(request: web.Request) -> web.Response:
    body = await request.json()
    numbers = re.findall(r"-?\d+", body["completion"])
    right = numbers[-1:] == [str(body["task"]["answer"])]
    return web.json_response({"value": float(right), "metrics": {"characters": len(body["completion"])}})


routes = [web.post("/grade", grade)]

if __name__ == "__main__":
    app = web.Application(client_max_size=64 * 2**20)
    app.add_routes(routes)
    web.run_app(app, host="127.0.0.1", port=8002)
