"""Takes a played rollout to its one outcome: stores it, grades it, and waits for its group if it must.

A grader that can crash, hang or call out sees only what is committed. A group's rewards are committed
together, from members that were stored one by one, so a crash at any point repeats no inference.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from orchestrator.config.job import JobConfig
from orchestrator.errors import StopRun
from orchestrator.grading.stage import Grading, Verdict
from orchestrator.ledger import bodies, records, store
from orchestrator.ledger.records import GRADED, PLAYED, Assignment, Record
from orchestrator.ledger.writer import Commit, Ledger, Writer
from orchestrator.scheduling.cancellation import Cancellations
from orchestrator.scheduling.gates import Slots
from orchestrator.telemetry.stats import Telemetry
from orchestrator.types import Failure, Outcome, Rollout, rollout_id


class Finisher:
    def __init__(
        self,
        job: JobConfig,
        grading: Grading,
        ledger: Ledger,
        writer: Writer,
        telemetry: Telemetry,
        tasks: asyncio.TaskGroup,
        cancellations: Cancellations,
        on_stop: Callable[[StopRun], None],
    ) -> None:
        self._job = job
        self._grading = grading
        self._ledger = ledger
        self._writer = writer
        self._secrets = telemetry.secrets
        self._tasks = tasks
        self._cancellations = cancellations
        self._on_stop = on_stop
        self._room = Slots(job.concurrency, telemetry.stage("grading"), "graders")
        self._grouped = grading.has_group_graders or job.on_group_failure != "keep"
        self._awaited: dict[tuple[int, int], int] = {}
        """For each open group, the members that are not stored as graded or failed yet."""

    async def finish(self, assignment: Assignment, rollout: Rollout, body: bytes | None) -> None:
        """Returns as soon as there is room for the rollout further on."""
        whole = rollout.trajectory is not None and rollout.error is None
        if whole and self._grading.staged:
            stored = await self._writer.put(self._record(assignment, rollout, body, PLAYED))
            await self._room.acquire()
            self._spawn(self._grade(assignment, rollout, stored))
            return
        status = await self._score(rollout) if whole else None
        await self._writer.put(self._record(assignment, rollout, body, status))
        await self._join_group(assignment, rollout)

    async def resume(self, assignment: Assignment, rollout: Rollout) -> None:
        """For a rollout whose trajectory an earlier invocation stored."""
        if assignment.status == GRADED:
            await self._join_group(assignment, rollout)
            return
        body, rollout.seconds = await self._ledger.call(store.played, self._ledger.db, assignment.key)
        rollout.trajectory = bodies.decode_trajectory(body, rollout.task)
        await self._room.acquire()
        self._spawn(self._grade(assignment, rollout, None))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def holding_room() -> None:
            try:
                await work
            except StopRun as reason:
                self._on_stop(reason)
            finally:
                self._room.release()

        # Closed here in case the task is cancelled before it starts.
        self._tasks.create_task(holding_room()).add_done_callback(lambda _: work.close())

    async def _grade(self, assignment: Assignment, rollout: Rollout, stored: Commit | None) -> None:
        status = None
        async with self._cancellations.scope(rollout.id) as scope:
            if stored is not None:
                await stored.committed.wait()
            status = await self._score(rollout)
        if scope.cancelled:
            Verdict(None, {}).apply_to(rollout)
            rollout.status, status = Outcome.CANCELLED, None
        await self._writer.put(self._record(assignment, rollout, None, status))
        if self._is_last_of_group(assignment):
            await self._grade_group(assignment, rollout)

    async def _score(self, rollout: Rollout) -> str | None:
        """Returns GRADED if the rollout must now wait for its group, and None if it has its outcome."""
        assert rollout.trajectory is not None
        for _ in range(self._job.member_tries):
            verdict = await self._grading.grade(rollout.trajectory)
            if verdict.error is None:
                break
        if self._grouped and verdict.error is None:
            rollout.scores = verdict.scores
            return GRADED
        verdict.apply_to(rollout)
        return None

    async def _join_group(self, assignment: Assignment, rollout: Rollout) -> None:
        if self._is_last_of_group(assignment):
            await self._room.acquire()
            self._spawn(self._grade_group(assignment, rollout))

    def _is_last_of_group(self, assignment: Assignment) -> bool:
        if not self._grouped:
            return False
        group = assignment.key[:2]
        if left := self._awaited.pop(group, assignment.unfinished_in_group) - 1:
            self._awaited[group] = left
        return not left

    async def _grade_group(self, assignment: Assignment, last: Rollout) -> None:
        await self._writer.flushed()
        members = await self._ledger.call(store.group, self._ledger.db, assignment.key)
        # Members that were scored before the run was extended are shown to the grader, and keep their reward.
        alive = [member for member in members if member.assignment.status in (GRADED, Outcome.SCORED)]
        rollouts = [self._rebuild(member, last) for member in alive]
        waiting = [
            (m.assignment, r) for m, r in zip(alive, rollouts, strict=True) if m.assignment.status == GRADED
        ]
        if not waiting:
            return
        if len(alive) < len(members) and self._job.on_group_failure != "keep":
            lost = f"{len(members) - len(alive)} of the group's {len(members)} rollouts got no score"
            for _, rollout in waiting:
                rollout.error = Failure("grading", "group_dropped", lost)
        else:
            for rollout, verdict in zip(rollouts, await self._grading.grade_group(rollouts), strict=True):
                verdict.apply_to(rollout)
        await self._writer.put(*(self._record(member, rollout, None, None) for member, rollout in waiting))

    def _rebuild(self, member: store.Member, sibling: Rollout) -> Rollout:
        sample = member.assignment.key.sample
        return Rollout(
            id=rollout_id(sibling.variant, sibling.task.id, sample),
            task=sibling.task,
            sample=sample,
            variant=sibling.variant,
            status=Outcome.CANCELLED,
            scores=records.decode_scores(member.scores or "{}"),
            trajectory=bodies.decode_trajectory(member.body, sibling.task),
            seconds=member.seconds,
        )

    def _record(
        self, assignment: Assignment, rollout: Rollout, body: bytes | None, status: str | None
    ) -> Record:
        row = records.row_for(assignment, rollout, self._secrets, status)
        return Record(row, body, None if status else rollout)
