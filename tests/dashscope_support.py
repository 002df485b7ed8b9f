"""A deployed function instance, as far as the wire shows it."""

import inspect

from aiohttp import web

from support import Scripted


class Function(Scripted):
    """`answer(body)` gives a reply's JSON, or a whole response."""

    def __init__(self, kind, answer, token=None):
        super().__init__(self._reply)
        self.health = {"status": "healthy", "func_type": kind}
        self.reply, self.token = answer, token

    def _routes(self):
        return [web.get("/health", self._health), web.post("/api/v1", self._handle)]

    async def _health(self, request):
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return web.json_response({"Code": "AccessDenied", "Message": "bad token"}, status=403)
        return web.json_response(self.health)

    async def _reply(self, body):
        reply = self.reply(body)
        reply = await reply if inspect.isawaitable(reply) else reply
        return reply if isinstance(reply, web.Response) else web.json_response(reply)


def played(body, text="4", **output):
    messages = [*body["messages"], {"role": "assistant", "content": text}]
    return {"status": "success", "agent_output": {"messages": messages, **output}}


def scored(value, **metrics):
    return {"status": "success", "reward": {"reward_score": value, "reward_metrics": metrics or None}}


def group_scored(*values):
    return {"status": "success", "reward": {"rewards": [{"reward_score": value} for value in values]}}
