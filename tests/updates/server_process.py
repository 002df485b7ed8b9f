"""A simulated model as a process: python server_process.py PORT [vllm]. With `vllm` it has those metrics."""

import asyncio
import sys
import time

from aiohttp import web

from orchestrator.testing import SimulatedModel

STARTED = time.time()


class Model(SimulatedModel):
    def _routes(self):
        return super()._routes() + [web.get("/metrics", self._metrics)] * ("vllm" in sys.argv)

    async def _metrics(self, _):
        lines = ["# metrics", f"process_start_time_seconds {STARTED:.12e}", "vllm:num_requests_running 0.0\n"]
        return web.Response(text="\n".join(lines))


async def main():
    async with Model(port=int(sys.argv[1])):
        print("ready", flush=True)
        await asyncio.Event().wait()


asyncio.run(main())
