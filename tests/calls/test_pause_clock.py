import asyncio
import random

import pytest

from orchestrator.calls.pause_clock import PauseClock
from support import until

LENGTHS = (0, 0.002, 0.005, 0.02)


@pytest.mark.parametrize("seed", range(10))
async def test_a_timer_fires_once_unless_cancelled_and_never_early_or_in_a_pause(seed):
    rng, clock = random.Random(seed), PauseClock()
    timers, fired, cancelled, paused = [], [], set(), False

    def set_timer(seconds):
        number, due = len(timers), clock.now() + seconds
        timers.append(clock.call_later(seconds, lambda: fired.append((number, clock.now() >= due, paused))))

    for _ in range(150):
        action = rng.random()
        if action < 0.45 or not timers:
            set_timer(rng.choice(LENGTHS))
        elif action < 0.7:
            number = rng.randrange(max(0, len(timers) - 5), len(timers))
            timers[number].cancel()  # perhaps a second time, or after it has fired
            cancelled |= {number} - {own for own, _, _ in fired}
        elif action < 0.8:
            paused = not paused
            (clock.stop if paused else clock.start)()
        else:
            await asyncio.sleep(rng.choice(LENGTHS[:3]))
    paused = False
    clock.start()
    await until(lambda: not clock._queues)
    assert sorted(fired) == [
        (number, True, False) for number in range(len(timers)) if number not in cancelled
    ]
    assert not clock._overdue


async def test_a_short_timer_does_not_wait_behind_a_long_one():
    clock, fired = PauseClock(), []
    long = clock.call_later(3600, lambda: fired.append("long"))
    clock.call_later(0.001, lambda: fired.append("short"))
    await until(lambda: fired)
    long.cancel()
    assert (fired, clock._queues) == (["short"], {})
