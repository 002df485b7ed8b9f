"""Runs our event loops, in the main thread or beside blocking callers. No plug-in can end one or hold it."""

import asyncio
import concurrent.futures
import contextlib
import functools
import gc
import importlib.util
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from orchestrator.errors import StopRun, describe
from orchestrator.util.concurrency import cancel_all

T = TypeVar("T")
P = ParamSpec("P")

LEFTOVERS_TIMEOUT_S = 3.0
"""At the end, the time that plug-ins' own tasks get to finish."""

_LOOP_MODULE = "uvloop" if importlib.util.find_spec("uvloop") else "asyncio"
_new_loop = importlib.import_module(_LOOP_MODULE).new_event_loop


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but it outlasts a `sys.exit` in another task, and gives up on leftover tasks."""
    runner = asyncio.Runner(loop_factory=_new_loop)  # never closed: that would wait for every task and thread
    with contextlib.closing(runner.get_loop()) as loop:
        try:
            return _run_task(runner, loop.create_task(main))
        finally:
            _run_task(runner, loop.create_task(_cancel_leftovers(asyncio.all_tasks(loop))))
            if asyncio.all_tasks(loop):
                gc.freeze()  # collecting a task resumes it, and it could then spin for ever


def _run_task(runner: asyncio.Runner, task: asyncio.Task[T]) -> T:
    async def wait() -> Exception | None:
        try:
            with contextlib.suppress(SystemExit):
                await task
        except Exception as error:
            return error  # a task gives out its traceback only once
        return None

    while not task.done():
        try:
            if (failure := runner.run(wait())) is not None:
                raise failure
        except SystemExit as error:
            # asyncio lets it out of the loop, but also hands it to whoever awaits the task that raised it.
            runner.get_loop().call_exception_handler({"message": f"a plug-in raised {describe(error)}"})
    return task.result()


async def _cancel_leftovers(tasks: set[asyncio.Task[Any]]) -> None:
    await cancel_all(*tasks, timeout_s=LEFTOVERS_TIMEOUT_S)
    generators = asyncio.create_task(asyncio.get_running_loop().shutdown_asyncgens())
    await asyncio.wait([generators], timeout=LEFTOVERS_TIMEOUT_S)


def tune_gc() -> None:
    """Call it after start-up. What was built by then stays, and need not be searched for cycles again."""
    gc.freeze()
    gc.set_threshold(100_000, 10, 10)  # well above the objects of the requests that leave together


class LoopThread:
    """An event loop with a thread of its own. Any other thread may wait for work on it."""

    def __init__(self) -> None:
        started: concurrent.futures.Future[asyncio.AbstractEventLoop] = concurrent.futures.Future()
        self._closed = asyncio.Event()

        async def serve() -> None:
            started.set_result(asyncio.get_running_loop())
            await self._closed.wait()

        def run() -> None:
            try:
                run_loop(serve())
            except OSError as error:  # such as too many open files
                started.set_exception(error)

        self._thread = threading.Thread(target=run, name="rollout-loop", daemon=True)
        self._thread.start()
        self._loop = started.result()

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for `work`. Ctrl-C cancels it, and waits for its clean-up."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("a blocking call cannot be made from the event loop that it waits for")
        finished = threading.Event()
        tasks: list[asyncio.Task[T]] = []

        def start() -> None:
            tasks.append(asyncio.create_task(work))
            tasks[0].add_done_callback(lambda _: finished.set())

        self._loop.call_soon_threadsafe(start)
        try:
            finished.wait()
        except BaseException:
            self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            finished.wait()
            raise
        try:
            return tasks[0].result()
        except SystemExit as error:  # it would end the caller's program as if all had gone well
            raise StopRun(f"a plug-in raised {describe(error)}") from error

    def submit(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """For a caller on another event loop. Cancelling the future cancels `work`."""
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        async def following() -> list[T]:
            try:
                return [await anext(items)]
            except StopAsyncIteration:
                return []

        try:
            while found := self.call(following()):
                yield found[0]
        finally:
            if not self._closed.is_set():
                self.call(items.aclose())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()


class Blocking:
    """Gives an async context manager a blocking `with`, by holding it open on a `LoopThread`."""

    def __init__(self, target: contextlib.AbstractAsyncContextManager[Any, Any], if_closed: str) -> None:
        self._target = target
        self._if_closed = if_closed
        self.thread: LoopThread | None = None

    def open(self) -> None:
        with contextlib.ExitStack() as stack:
            thread = stack.enter_context(contextlib.closing(LoopThread()))
            thread.call(self._target.__aenter__())
            stack.pop_all()
        self.thread = thread

    def close(self, error: BaseException | None = None) -> None:
        thread, self.thread = self.thread, None
        if thread is not None:
            with contextlib.closing(thread):
                thread.call(self._target.__aexit__(None if error is None else type(error), error, None))

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        if self.thread is None:
            work.close()
        return self._open_thread().call(work)

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        return self._open_thread().iterate(items)

    def _open_thread(self) -> LoopThread:
        if self.thread is None:
            raise RuntimeError(self._if_closed)
        return self.thread


class HasBlockingForms:
    """For an async context manager that also offers `with`, and methods made by `blocking_form`."""

    _blocking: Blocking

    def __enter__(self) -> Self:
        self._blocking.open()
        return self

    def __exit__(self, kind: object = None, error: BaseException | None = None, *_: object) -> None:
        self._blocking.close(error)


def ran_to_its_end(error: BaseException | None) -> bool:
    """Whether a `with` block that was left with `error` did all that it meant to."""
    return error is None or (isinstance(error, SystemExit) and not error.code)


def call_on(owner: HasBlockingForms, work: Coroutine[Any, Any, T]) -> T:
    """Waits for `work` on the event loop that holds `owner` open."""
    return owner._blocking.call(work)


def blocking_form(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], doc: str | None = None
) -> Callable[Concatenate[Any, P], T]:
    """The `_sync` twin of a method, with the same parameters."""

    @functools.wraps(method)
    def blocking(self: HasBlockingForms, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = call_on(self, getattr(self, method.__name__)(*args, **kwargs))
        return result

    blocking.__name__, blocking.__doc__ = f"{method.__name__}_sync", doc or method.__doc__
    return blocking
