"""Stand-ins for RLlib's two servers, and a scripted environment. tests/peers has the real ones."""

import asyncio
import inspect
import io
import pickle
from types import SimpleNamespace

import msgspec
import numpy as np

from orchestrator import Orchestrator, Step, read_rollouts

TWO = {"type": "discrete", "n": 2}
LINE = {"type": "box", "shape": [1], "low": 0, "high": 100}


class TcpServer:
    def __init__(self):
        self.port, self._server, self._handlers = 0, None, set()

    async def start(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", self.port)
        self.port = self._server.sockets[0].getsockname()[1]

    def stop_listening(self):
        self._server.close()

    async def stop(self):
        self.stop_listening()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def _accept(self, reader, writer):
        self._handlers.add(asyncio.current_task())
        try:
            await self._serve(reader, writer)
        except (EOFError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            self._handlers.discard(asyncio.current_task())
            writer.close()

    async def _overridden(self, call):
        """`meddle(call)` may give bytes to answer with, or b"" to hang up."""
        answer = self.meddle(call)
        return await answer if inspect.isawaitable(answer) else answer

    def meddle(self, call):
        return None


class Command(str):
    pass


class RayStandIn(pickle.Unpickler):
    def find_class(self, module, name):
        if (module, name) == ("ray.rllib.env.policy_client", "Commands"):
            return Command
        assert (module, name) in {("numpy", "ndarray"), ("builtins", "bytearray")}
        return super().find_class(module, name)


def ok(answer):
    return b"HTTP/1.0 200 OK\r\nServer: SimpleHTTP\r\n\r\n" + pickle.dumps(answer)


def traceback(line, error):
    frames = f'Traceback (most recent call last):\n  File "server.py", line 1, in run\n    {line}\n    ^^^\n'
    return f"HTTP/1.0 500 {frames}{error}\n\r\nConnection: close\r\n\r\n<html>".encode()


class PolicyServer(TcpServer):
    """`episodes` has, by id, each call as (command, its other fields as plain lists)."""

    def __init__(self):
        super().__init__()
        self.episodes = {}

    def policy(self, **settings):
        spaces = {"observation_space": LINE, "action_space": TWO}
        return {"type": "rllib", "url": f"http://127.0.0.1:{self.port}", **spaces, **settings}

    def played(self):
        return [calls for calls in self.episodes.values() if len(calls) > 1]

    async def _serve(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        call = RayStandIn(io.BytesIO(await reader.readexactly(int(head.split()[-1])))).load()
        assert isinstance(call["command"], Command)
        answer = self._execute(call)
        overridden = await self._overridden(call)
        writer.write(answer if overridden is None else overridden)

    def _execute(self, call):
        command, name = call["command"], call["episode_id"]
        if command == "START_EPISODE" and name in self.episodes:
            return traceback("raise", f"ValueError: Episode {name} is already started")
        if command != "START_EPISODE" and name not in self.episodes:
            return traceback("raise", f"ValueError: Episode {name} not found.")
        fields = [plain(value) for key, value in call.items() if key not in ("command", "episode_id")]
        self.episodes.setdefault(name, []).append((command, *(f for f in fields if f is not None)))
        if command != "GET_ACTION":
            return ok({})
        seen = call["observation"]
        return ok({"action": dict.fromkeys(seen, np.int32(1)) if isinstance(seen, dict) else np.int32(1)})


def plain(value):
    if isinstance(value, dict) and b"nd" in value:
        return np.frombuffer(value[b"data"], value[b"type"]).reshape(value[b"shape"]).tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def packed(array):
    array = np.asarray(array, "<f4")
    return {b"nd": True, b"type": "<f4", b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}


def framed(message):
    body = msgspec.msgpack.encode(message)
    return b"%08d%b" % (len(body), body)


def always(action, inputs=1):
    """The weights of a default MLP that picks `action` out of two."""
    return {
        "encoder.actor_encoder.net.mlp.0.weight": np.zeros((3, inputs)),
        "encoder.actor_encoder.net.mlp.0.bias": np.zeros(3),
        "pi.net.mlp.0.weight": np.zeros((2, 3)),
        "pi.net.mlp.0.bias": 100 * np.eye(2)[action],
    }


class LinkServer(TcpServer):
    """Trains, by changing its mind about the best action, whenever it has `batch_steps` new steps."""

    def __init__(self, batch_steps=None):
        super().__init__()
        self.batch_steps, self.steps = batch_steps, 0
        self.weights, self.version = always(0), 0
        self.messages, self.batches = [], []
        self.config = SimpleNamespace(_model_config={}, _rl_module_spec=None)

    def policy(self, **settings):
        spaces = {"observation_space": LINE, "action_space": TWO}
        return {"type": "rllink", "port": self.port, **spaces, "refresh_s": None, **settings}

    @property
    def episodes(self):
        return [episode for batch in self.batches for episode in batch]

    def train(self):
        self.steps, self.version = 0, self.version + 1
        self.weights = always(self.version % 2)

    async def _serve(self, reader, writer):
        while True:
            message = msgspec.msgpack.decode(await reader.readexactly(int(await reader.readexactly(8))))
            self.messages.append(message["type"])
            answer = self._execute(message)
            if (overridden := await self._overridden(message)) == b"":
                return
            writer.write(overridden or answer)

    def _execute(self, message):
        if message["type"] == "PING":
            return framed({"type": "PONG"})
        if message["type"] == "GET_CONFIG":
            return framed({"type": "SET_CONFIG", "config": pickle.dumps(self.config)})
        if message["type"] == "GET_STATE":
            weights = {name: packed(array) for name, array in self.weights.items()}
            state = framed(
                {"type": "SET_STATE", "state": {"rl_module": weights, "weights_seq_no": self.version}}
            )
            if self.batch_steps and self.steps >= self.batch_steps:
                self.train()  # after answering, as training takes time
            return state
        self.batches.append(plain(message["episodes"]))
        self.steps += sum(episode["t"] for episode in message["episodes"])
        return b""


def show(observation):
    return [{"role": "user", "content": "", "data": observation}]


class Script:
    """Plays `steps` whatever the actions are. An exception among them is raised, a function awaited."""

    def __init__(self, steps):
        self.steps = steps

    async def reset(self, task):
        self.remaining = iter(self.steps)
        return await self.step(None)

    async def step(self, reply):
        step = next(self.remaining)
        if isinstance(step, Exception):
            raise step
        return await step() if callable(step) else step


WALK = [Step(show([0])), Step(show([1]), 0.5), Step(show([2])), Step(show([3]), 2, done=True)]


def engine(out, policy, steps=WALK, rollouts=1, **job):
    job = {"environment": {"type": "python", "target": lambda: Script(steps)}, "max_failure_rate": 1, **job}
    return Orchestrator(out=out, tasks=[{"id": "t"}], policy=policy, rollouts_per_task=rollouts, **job)


async def play(out, *args, **job):
    await engine(out, *args, **job).run()
    return sorted(read_rollouts(out), key=lambda rollout: rollout.sample)


def actions(rollout):
    return [rollout.trajectory.messages[turn.message]["content"] for turn in rollout.trajectory.turns]
