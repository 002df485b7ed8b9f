import asyncio

import pytest
import structlog

from orchestrator import Orchestrator, StopRun, read_rollouts
from support import sums, until


def sample():
    return int(structlog.contextvars.get_contextvars()["rollout_id"].rpartition("/")[2])


class Job:
    """Each rollout replies with its sample number, and scores how far that is above its group's least."""

    def __init__(self, out):
        self.out, self.groups, self.events, self.plays, self.faults = out, [], [], [], 0

    async def policy(self, messages):
        self.plays.append(sample())
        if sample() == 0 and self.faults:
            self.faults -= 1
            raise RuntimeError("fault")
        return str(sample())

    async def relative(self, trajectories):
        assert len({trajectory.task.id for trajectory in trajectories}) == 1
        self.groups.append(numbers := [int(trajectory.completion) for trajectory in trajectories])
        return [number - min(numbers) for number in numbers]

    async def send(self, event):
        self.events.append(event)

    async def run(self, tasks=1, grader=None, others=(), retry_failed=False, **job):
        graders = [
            *others,
            {"target": grader or self.relative, "group": True, "weight": 10, "name": "relative"},
        ]
        job = {"rollouts_per_task": 3, "policy": self.policy, "feedback": self.send, **job}
        await Orchestrator(out=self.out, tasks=sums(tasks), graders=graders, **job).run(
            retry_failed=retry_failed
        )
        return [(rollout.status, rollout.reward) for rollout in read_rollouts(self.out)]


@pytest.fixture
def job(out):
    return Job(out)


@pytest.mark.parametrize("concurrency", [1, 2, 50])
async def test_a_group_grader_sees_each_whole_group_once(job, concurrency):
    results = await job.run(20, others=[lambda _: 1], concurrency=concurrency)
    assert results == [("scored", 1), ("scored", 11), ("scored", 21)] * 20
    assert job.groups == [[0, 1, 2]] * 20


@pytest.mark.parametrize(
    ("policy", "faults", "expected"),
    [
        ("keep", 1, [("failed", None), ("scored", 0), ("scored", 10)]),
        ("drop", 1, [("failed", None), ("cancelled", None), ("cancelled", None)]),
        ("retry", 2, [("scored", 0), ("scored", 10), ("scored", 20)]),
        ("retry", 3, [("failed", None), ("cancelled", None), ("cancelled", None)]),
    ],
)
async def test_a_group_with_a_failed_member(job, policy, faults, expected):
    job.faults = faults
    assert await job.run(on_group_failure=policy) == expected
    assert sum(event.event == "reward" for event in job.events) == sum(s == "scored" for s, _ in expected)


async def test_a_dropped_group_is_made_whole_by_playing_only_its_failed_member(job):
    job.faults = 1
    await job.run(on_group_failure="drop")
    assert list(read_rollouts(job.out))[1].error.kind == "group_dropped"
    assert await job.run(on_group_failure="drop", retry_failed=True) == [("scored", n) for n in (0, 10, 20)]
    assert sorted(job.plays) == [0, 0, 1, 2]


async def test_too_few_scores_fail_the_whole_group(job):
    assert await job.run(grader=lambda trajectories: [1, 1]) == [("failed", None)] * 3
    assert "2 scores for 3 rollouts" in next(read_rollouts(job.out)).error.message


async def test_feedback_waits_for_the_group_and_a_stop_repeats_neither_play_nor_grade(job):
    graded, release = [], asyncio.Event()

    async def own(trajectory):
        graded.append(trajectory)
        return 1

    async def relative(trajectories):
        if not release.is_set():
            job.groups.append("waiting")
            await release.wait()
            raise StopRun("judge is down")
        return [1] * len(trajectories)

    run = asyncio.create_task(job.run(grader=relative, others=[own]))
    await until(lambda: job.groups)
    assert (job.events, list(read_rollouts(job.out))) == ([], [])
    release.set()
    with pytest.raises(StopRun):
        await run
    assert await job.run(grader=relative, others=[own]) == [("scored", 11)] * 3
    assert (len(job.plays), len(graded), len(job.events)) == (3, 3, 6)


async def test_added_rollouts_are_graded_beside_the_earlier_ones_which_keep_their_rewards(job):
    await job.run()
    assert await job.run(rollouts_per_task=4) == [("scored", n) for n in (0, 10, 20, 30)]
    assert (job.groups, len(job.events)) == ([[0, 1, 2], [0, 1, 2, 3]], 8)
