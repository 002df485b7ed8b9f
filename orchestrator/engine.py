"""The Python API: one job, one run directory, async or blocking."""

import asyncio
import contextlib
import datetime
import uuid
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from orchestrator.analysis.summary import Summary, summarise
from orchestrator.blocking import LoopThread
from orchestrator.config.job import JobConfig
from orchestrator.config.load import load_job
from orchestrator.ledger import reader, store
from orchestrator.ledger.writer import Ledger
from orchestrator.scheduling.components import Components, open_components
from orchestrator.scheduling.gates import cancel_all
from orchestrator.scheduling.run import Run
from orchestrator.secrets import Secrets
from orchestrator.telemetry.stats import Telemetry
from orchestrator.types import Rollout


class Orchestrator:
    """Runs a job. The keywords are the keys of a job file; plug-ins and tasks may be the objects themselves.

    Each run resumes whatever `out` already holds. Without `out`, a new folder is made under `runs/`.
    Enter it with `async with` or `with` to keep sessions and connections warm between calls; otherwise
    each call opens and closes it.
    """

    _plays = True

    def __init__(self, *, out: str | Path | None = None, **job: Any) -> None:
        self._set_up(load_job(job), out, None)

    @classmethod
    def from_config(
        cls,
        config: str | Path | Mapping[str, Any],
        *,
        out: str | Path | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> Self:
        """`config` is a job file or a dict; `overrides` are like `--set`. `out` defaults to runs/NAME."""
        job, path = load_job(config, overrides), None
        if not isinstance(config, Mapping):
            out = out or Path("runs", Path(config).stem)
            # Recorded so that dead letters can be sent again, which needs the file to name the true sinks.
            path = None if any(key.startswith("feedback") for key in overrides or ()) else Path(config)
        engine = cls.__new__(cls)
        engine._set_up(job, out, path)
        return engine

    def _set_up(self, job: JobConfig, out: str | Path | None, config_path: Path | None) -> None:
        self.out = Path(out or f"runs/{datetime.datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}")
        self._job = job
        self._config_path = config_path
        self._telemetry = Telemetry(Secrets())
        self._opened: tuple[contextlib.AsyncExitStack, Components, Ledger] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread: LoopThread | None = None
        self._running: tuple[Run, asyncio.Task[None]] | None = None
        self._state: Literal["idle", "running", "ending"] = "idle"
        self._stop_asked = False

    async def run(self, *, retry_failed: bool = False) -> Summary:
        """Finish the run and deliver its feedback. Raises `StopRun` if a fault stops it early."""
        async with self._invocation(retry_failed) as (run, ledger):
            await self._start(run)
            return await ledger.call(summarise, ledger.db)

    async def stream(self, *, retry_failed: bool = False) -> AsyncGenerator[Rollout, None]:
        """Like `run`, but yields every rollout once: those stored earlier, then each as it is committed.

        A slow consumer slows the run down.
        """
        async with self._invocation(retry_failed) as (run, ledger):
            after = reader.START
            while rows := await ledger.call(reader.page, ledger.db, after):
                after = rows[-1][0]
                for _, rollout in rows:
                    yield rollout
            ready: deque[Rollout] = deque()
            news = asyncio.Event()

            def on_result(rollout: Rollout) -> None:
                ready.append(rollout)
                news.set()
                if len(ready) > self._job.concurrency:
                    run.scheduler.admission.clear()

            run.on_result = on_result
            task = self._start(run)
            task.add_done_callback(lambda _: news.set())
            while ready or not task.done():
                if ready:
                    yield ready.popleft()
                else:
                    run.scheduler.admission.set()
                    news.clear()
                    await news.wait()
            task.result()

    def run_sync(self, *, retry_failed: bool = False) -> Summary:
        """`run` for blocking code. It works where an event loop is already running, as in a notebook."""
        with self._blocking() as thread:
            return thread.call(self.run(retry_failed=retry_failed))

    def stream_sync(self, *, retry_failed: bool = False) -> Iterator[Rollout]:
        """`stream` for blocking code."""
        with self._blocking() as thread:
            yield from thread.iterate(self.stream(retry_failed=retry_failed))

    def stop(self) -> None:
        """End the current `run` or `stream` after `grace_s`, resumably. Safe from any thread."""
        self._stop_asked = True
        if self._loop is not None and self._running is not None:
            self._loop.call_soon_threadsafe(self._running[0].stop)

    async def cancel(self, rollout_id: str) -> bool:
        """Cancel a rollout that is being played or graded, and record that. False if it is not under way."""
        return self._running is not None and self._running[0].scheduler.cancellations.cancel(rollout_id)

    async def __aenter__(self) -> Self:
        if self._opened is not None:
            raise RuntimeError("this Orchestrator is already open")
        self._loop = asyncio.get_running_loop()
        async with contextlib.AsyncExitStack() as stack:
            ledger = Ledger(self.out)
            stack.push_async_callback(ledger.aclose)
            components = await stack.enter_async_context(
                open_components(self._job, self._telemetry, plays=self._plays)
            )
            await ledger.open()
            await self._plan(ledger, components)
            if self._job.metrics is not None:
                from orchestrator.telemetry.metrics import serve

                await stack.enter_async_context(serve(self._job.metrics, self._telemetry))
            self._opened = (stack.pop_all(), components, ledger)
        return self

    async def _plan(self, ledger: Ledger, components: Components) -> None:
        await ledger.plan(components.job, self._telemetry.secrets, self._config_path)

    async def __aexit__(self, *_: object) -> None:
        opened, self._opened = self._opened, None
        if opened is not None:
            async with opened[0]:
                await self._halt()  # a stream that was left halfway is still running

    def __enter__(self) -> Self:
        thread = LoopThread()
        try:
            thread.call(self.__aenter__())
        except BaseException:
            thread.close()
            raise
        self._thread = thread
        return self

    def __exit__(self, *_: object) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            with contextlib.closing(thread):
                thread.call(self.__aexit__())

    @contextlib.contextmanager
    def _blocking(self) -> Iterator[LoopThread]:
        with contextlib.nullcontext() if self._thread else self:
            assert self._thread is not None
            yield self._thread

    @contextlib.asynccontextmanager
    async def _invocation(self, retry_failed: bool) -> AsyncIterator[tuple[Run, Ledger]]:
        while self._state != "idle":
            await asyncio.sleep(
                0.01
            )  # the event loop closes a stream that was left by `break` a moment later
            if self._state == "running":
                raise RuntimeError("this Orchestrator is already running; finish or close its stream first")
        self._state = "running"
        try:
            async with self._open() as (components, ledger):
                try:
                    if retry_failed:
                        await ledger.call(store.retry_failed, ledger.db)
                    so_far = await ledger.call(summarise, ledger.db)
                    components.forget_faults()
                    yield Run(self._job, components, ledger, self._telemetry, so_far), ledger
                finally:
                    self._state = "ending"
                    await self._halt()
        finally:
            self._state, self._stop_asked = "idle", False

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[Components, Ledger]]:
        async with contextlib.nullcontext() if self._opened else self:
            assert self._opened is not None
            yield self._opened[1:]

    def _start(self, run: Run) -> asyncio.Task[None]:
        self._running = (run, asyncio.create_task(run.execute()))
        if self._stop_asked:
            run.stop()
        return self._running[1]

    async def _halt(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            await cancel_all(running[1])
