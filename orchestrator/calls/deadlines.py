"""Deadlines that start at dispatch: time spent waiting for a limit or a session is not counted."""

import asyncio
import math
import time
from collections.abc import Awaitable
from typing import TypeVar

from orchestrator.calls.interrupt import Interrupt
from orchestrator.calls.pause_clock import PauseClock
from orchestrator.errors import Refused, RetryLater, as_fault
from orchestrator.telemetry import activity
from orchestrator.telemetry.stats import Stage

T = TypeVar("T")

Spent = dict[str, float]
"""Seconds of calls, by stage."""


class Allowance:
    """The working time that one episode has left."""

    __slots__ = ("left", "spent", "total")

    def __init__(self, seconds: float = math.inf, spent: Spent | None = None) -> None:
        self.spent = {} if spent is None else spent
        self.left = self.total = seconds

    def used_up(self) -> Refused:
        problem = f"the rollout used up its {self.total:g} s"
        return Refused(f"{problem}. Raise rollout_timeout_s if it needs more.", kind="rollout_timeout")


async def timed(
    call: Awaitable[T],
    stage: Stage,
    timeout_s: float,
    allowance: Allowance | None = None,
    clock: PauseClock | None = None,
) -> T:
    """Await one call under its own deadline and the episode's, count it, and raise only `Fault`."""
    seconds = timeout_s if allowance is None else min(timeout_s, allowance.left)
    now = time.monotonic if clock is None else clock.now
    began = now()
    stage.in_flight += 1
    deadline = Interrupt(loop := asyncio.get_running_loop())
    timer = (clock or loop).call_later(seconds, deadline.fire)
    waits = activity.own().waits
    waits[deadline] = (stage, time.monotonic(), None, clock.explain) if clock else (stage, began, None, None)
    try:
        with deadline:
            result = await call
            stage.done(now() - began)
            return result
        raise TimeoutError
    except BaseException as error:
        fault = as_fault(error)
        if deadline.fired and allowance is not None and seconds < timeout_s:
            fault = allowance.used_up()
        elif deadline.fired:
            fault = RetryLater(f"no answer within timeout_s ({timeout_s:g} s)", kind="timeout")
        stage.error(fault)
        raise fault from fault.__cause__
    finally:
        timer.cancel()
        stage.in_flight -= 1
        del waits[deadline]
        if allowance is not None:
            elapsed = now() - began
            allowance.left -= elapsed
            allowance.spent[stage.stage] = allowance.spent.get(stage.stage, 0.0) + elapsed


async def within(
    seconds: float, call: Awaitable[T], message: str, kind: str = "timeout", clock: PauseClock | None = None
) -> T:
    """A deadline for one part of a `timed` call. When it passes, raises `RetryLater` with `message`."""
    deadline = Interrupt(loop := asyncio.get_running_loop())
    timer = (clock or loop).call_later(seconds, deadline.fire)
    try:
        with deadline:
            return await call
    except TimeoutError:
        pass
    finally:
        timer.cancel()
    raise RetryLater(message, kind=kind)
