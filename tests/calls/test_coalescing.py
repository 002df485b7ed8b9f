import asyncio

from orchestrator.calls import coalescing
from orchestrator.calls.coalescing import Coalescer


async def arrivals(count, gone):
    """Two new callers in each iteration of the loop. `gone` gets each one, with how many had come by then."""
    coalescer, tasks = Coalescer(), []

    async def call(number):
        await coalescer.wait()
        gone.append((number, len(tasks)))

    for number in range(0, count, 2):
        tasks += [asyncio.create_task(call(number)), asyncio.create_task(call(number + 1))]
        await asyncio.sleep(0)
    await asyncio.gather(*tasks)


async def test_a_lone_caller_goes_on_in_the_next_iteration():
    waiter = Coalescer().wait()
    await asyncio.sleep(0)
    assert waiter.done()


async def test_callers_that_keep_coming_leave_together_and_in_order(monkeypatch):
    monkeypatch.setattr(coalescing, "LONGEST_S", 600)
    await arrivals(40, gone := [])
    assert gone == [(number, 40) for number in range(40)]


async def test_an_endless_stream_holds_nobody_past_the_most_calls(monkeypatch):
    monkeypatch.setattr(coalescing, "LONGEST_S", 600)
    await arrivals(1000, gone := [])
    assert [number for number, _ in gone] == list(range(1000))
    assert max(come - number for number, come in gone) <= coalescing.MOST_CALLS + 8


async def test_nor_past_the_longest_wait(monkeypatch):
    monkeypatch.setattr(coalescing, "LONGEST_S", 0)
    await arrivals(100, gone := [])
    assert max(come - number for number, come in gone) <= 8


async def test_a_cancelled_caller_takes_nobody_with_it():
    coalescer = Coalescer()
    first, second = coalescer.wait(), coalescer.wait()
    first.cancel()
    await second
    assert first.cancelled() and not second.cancelled()
