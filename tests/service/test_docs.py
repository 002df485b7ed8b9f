"""Runs the examples in docs/serve.md, and checks its tables."""

import ast
import asyncio
import json
import re
import shlex

from orchestrator.client import Client
from orchestrator.service import wire
from support import ROOT

PAGE = (ROOT / "docs/serve.md").read_text()


def examples(language, url):
    found = re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)
    return [text.replace("http://127.0.0.1:8700", url) for text in found]


async def test_the_examples(service, capsys):
    await service.start()
    blocking, streaming = examples("python", service.url)
    await asyncio.to_thread(exec, blocking, {})
    await eval(compile(streaming, "serve.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {"Client": Client})
    assert capsys.readouterr().out == "0 1.0\n1 1.0\n2 1.0\n0 [0.0, 0.0]\n"
    *_, url, _, body = shlex.split(examples("sh", "")[1])
    assert len(json.loads(await (await service.send(url, data=body)).text())["groups"]) == 2


def test_every_route_and_status_is_listed():
    assert re.findall(r"\| `POST /v1/(\w+)`", PAGE) == list(wire.ROUTES)
    assert list(map(int, re.findall(r"^\| (\d+) \|", PAGE, re.MULTILINE))) == list(wire.REFUSALS)
