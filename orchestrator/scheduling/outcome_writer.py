"""Takes a played rollout to its one outcome: stores it, grades it, and waits for its group if it must.

A grader that can crash, hang or call out sees only what is committed. A group's rewards are committed
together, from members that were stored one by one, so a crash at any point repeats no inference.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from msgspec import structs

from orchestrator.calls.gates import Slots
from orchestrator.calls.usage import TokenCounts, Usage
from orchestrator.episodes import outcomes
from orchestrator.episodes.runtime import VariantRuntime
from orchestrator.errors import StopRun
from orchestrator.ledger import spending, store
from orchestrator.ledger.bodies import decode_trajectory
from orchestrator.ledger.records import GRADED, PLAYED, Assignment, Record, decode_scores, decode_task
from orchestrator.ledger.writer import Commit, Ledger, Writer
from orchestrator.policies.base import NO_ROOM
from orchestrator.scheduling.components import Components
from orchestrator.scheduling.fairness import Fairness, nothing_played
from orchestrator.scheduling.in_flight import InFlightTable
from orchestrator.telemetry import activity
from orchestrator.types import Outcome, Rollout, rollout_id

# Of this kind, so that --retry-failed plays it again and does not only grade it.
_LOST = outcomes.CANCELLED._replace(
    stage="policy",
    kind="episode_lost",
    message="the run stopped before this episode was graded, so it can no longer reach the trainer",
)

MOST_WITHOUT_ROOM = 1000
"""Enough for a task file that begins with its longest prompts."""
_MOST_UNPLAYED = 1000


class OutcomeWriter:
    """Gives each played rollout exactly one outcome. Callers wait while the graders' slots are full."""

    def __init__(
        self,
        components: Components,
        ledger: Ledger,
        writer: Writer,
        tasks: asyncio.TaskGroup,
        in_flight: InFlightTable,
        on_stop: Callable[[VariantRuntime, StopRun], None],
    ) -> None:
        self._ledger = ledger
        self._writer = writer
        self._ledger_stage = components.telemetry.stage("ledger")
        self._secrets = components.telemetry.secrets
        self._tasks = tasks
        self._in_flight, self._cancellations = in_flight, in_flight.cancellations
        self._on_stop = on_stop
        self._fairness = Fairness(components, ledger)
        # One for each set of graders, so that slow ones hold up only their own variants.
        self._grading_slots: defaultdict[object, Slots] = defaultdict(
            lambda: Slots(components.job.concurrency, components.telemetry.stage("grading"), "graders")
        )
        self._members_left: dict[tuple[int, int], int] = {}
        """For each open group, the members that are not stored as graded or failed yet."""
        self._without_room: dict[VariantRuntime, list[tuple[Assignment, Record]]] = {}
        """For each variant whose model has not replied yet, the rollouts that are held back."""
        self._unplayed: defaultdict[VariantRuntime, list[Assignment]] = defaultdict(list)
        """Stored rollouts whose score must wait, by `Fairness.must_wait`."""
        self._grading = 0
        self.idle = False
        """Set while nothing is being played, and nothing is left to play."""

    async def start(self) -> None:
        for runtime, reason in await self._fairness.start():
            self._on_stop(runtime, reason)

    def await_first_replies(self, runtimes: Iterable[VariantRuntime]) -> None:
        """Store no rollout that had no room until another has had some. Only that shows whether the task or
        the settings are at fault, and settings can be mended only while nothing is stored.
        """
        self._without_room = {runtime: [] for runtime in runtimes if not runtime.tally.outcomes["scored"]}

    def stop_those_without_room(self, at_least: int = 1) -> None:
        for runtime, held in self._without_room.items():
            if len(held) >= at_least:
                advice = "Lower the token limit in sampling, or give the model a longer context."
                said = f"{held[0][1].row.message}. No prompt has fitted in {len(held):,} rollouts. {advice}"
                self._on_stop(runtime, StopRun(said, kind=NO_ROOM))

    def review_unplayed(self) -> None:
        """Scores those that wait, once that is fair. Stops if nothing more can show whether it is."""
        for runtime, waiting in list(self._unplayed.items()):
            if self._fairness.knows(runtime):
                self._grading += 1
                self._tasks.create_task(self._resume_all(runtime, self._unplayed.pop(runtime)))
            elif len(waiting) >= _MOST_UNPLAYED or (self.idle and not self._grading):
                self._on_stop(runtime, nothing_played(len(waiting)))

    async def _resume_all(self, runtime: VariantRuntime, waiting: list[Assignment]) -> None:
        try:
            await self._writer.flushed()
            for assignment in waiting:
                await self.resume(runtime, structs.replace(assignment, status=PLAYED))
        except StopRun as reason:
            self._on_stop(runtime, reason)
        finally:
            self._grading -= 1

    async def finish(self, runtime: VariantRuntime, assignment: Assignment, record: Record) -> None:
        """Returns as soon as the ledger and the graders can take the rollout."""
        if runtime in self._without_room:
            if record.row.kind == NO_ROOM:
                self._without_room[runtime].append((assignment, record))
                self.stop_those_without_room(MOST_WITHOUT_ROOM)
                return
            if record.row.turns:
                for held in self._without_room.pop(runtime):
                    await self.finish(runtime, *held)
        # Keep the trajectory. Grading it will then wait, or stop the run.
        if self._fairness.must_wait(runtime, record.row) or self._fairness.admit(runtime, record.row):
            record = Record(outcomes.Result(PLAYED).onto(record.row), record.body)
        stored = await self._writer.put(record)
        if self._unplayed:
            self.review_unplayed()
        if record.row.status == PLAYED:
            await self._spawn(runtime, self._grade, assignment, record, stored)
        elif runtime.grouped and self._is_last_of_group(assignment):
            await self._spawn(runtime, self._grade_group, assignment)

    async def resume(self, runtime: VariantRuntime, assignment: Assignment) -> None:
        """For a rollout whose trajectory an earlier invocation stored."""
        if await self._is_lost_to_its_trainer(runtime, assignment):
            (record,) = await self._ledger.call(store.stored, self._ledger.db, *assignment.key)
            await self.finish(runtime, assignment, Record(_LOST.onto(record.row), None))
        elif assignment.status == PLAYED:
            (record,) = await self._ledger.call(store.stored, self._ledger.db, *assignment.key)
            await self._spawn(runtime, self._grade, assignment, record, None)
        elif self._is_last_of_group(assignment):
            await self._spawn(runtime, self._grade_group, assignment)

    async def _is_lost_to_its_trainer(self, runtime: VariantRuntime, assignment: Assignment) -> bool:
        """A policy that learns from graders holds each episode in memory until it has the reward."""
        forwarder = runtime.episode_runner.forwarder if runtime.episode_runner else None
        if forwarder is None or forwarder.holds(assignment.key):
            return False
        # What an interrupted regrade left has been to the trainer already.
        return not await self._ledger.call(store.was_scored, self._ledger.db, assignment.key)

    async def _spawn(
        self,
        runtime: VariantRuntime,
        work: Callable[..., Coroutine[Any, Any, None]],
        assignment: Assignment,
        *args: Any,
    ) -> None:
        async def grade_in_slot() -> None:
            activity.current.set(started)
            try:
                await work(runtime, assignment, *args)
            except StopRun as reason:
                self._on_stop(runtime, reason)
            finally:
                self._in_flight.leave(started)
                slots.release()
                self._grading -= 1
            if self._unplayed:
                self.review_unplayed()

        slots = self._grading_slots[runtime.grading]
        if work != self._grade:
            await slots.acquire()
        elif not await self._cancellations.acquire(
            slots, rollout_id(runtime.name, assignment.task_id, assignment.key.sample)
        ):
            await self._writer.put(Record(outcomes.CANCELLED.onto(args[0].row), None))
            if runtime.grouped and self._is_last_of_group(assignment):
                await self._spawn(runtime, self._grade_group, assignment)
            return
        started = self._in_flight.enter(runtime, assignment)
        self._grading += 1
        self._tasks.create_task(grade_in_slot())

    async def _grade(
        self, runtime: VariantRuntime, assignment: Assignment, record: Record, stored: Commit | None
    ) -> None:
        assert record.body is not None
        name = rollout_id(runtime.name, assignment.task_id, assignment.key.sample)
        used = Usage(TokenCounts())
        try:
            with self._cancellations.open(name):
                if stored is not None:
                    with activity.waiting(self._ledger_stage, "disk"):
                        await stored.committed.wait()
                trajectory = decode_trajectory(record.body, decode_task(assignment.task_json))
                result, seconds = await outcomes.graded(
                    runtime, trajectory, self._secrets, record.row.scores, used
                )
        finally:
            cancelled = self._cancellations.close(name)
            for model, counts in used.judges.items():
                runtime.usage.of_judge(model).add(counts)
        row = outcomes.CANCELLED.onto(record.row) if cancelled else result.onto(record.row, seconds)
        row = spending.with_judge_tokens(row, used)
        if self._fairness.must_wait(runtime, row):
            self._unplayed[runtime].append(assignment)
            return
        if unfair := self._fairness.admit(runtime, row):
            raise unfair
        await self._writer.put(Record(row, None))
        if runtime.grouped and self._is_last_of_group(assignment):
            await self._grade_group(runtime, assignment)

    def _is_last_of_group(self, assignment: Assignment) -> bool:
        group = assignment.key[:2]
        if left := self._members_left.pop(group, assignment.unfinished_in_group) - 1:
            self._members_left[group] = left
        return not left

    async def _grade_group(self, runtime: VariantRuntime, assignment: Assignment) -> None:
        await self._writer.flushed()
        members = await self._ledger.call(store.stored, self._ledger.db, *assignment.key[:2])
        # Members that were scored before the run was extended are shown to the grader, and keep their reward.
        alive = [member for member in members if member.row.status in (GRADED, Outcome.SCORED)]
        if not any(member.row.status == GRADED for member in alive):
            return
        began = time.monotonic()
        if len(alive) < len(members) and runtime.job.on_group_failure != "keep":
            lost = f"{len(members) - len(alive)} of the group's {len(members)} rollouts got no score"
            dropped = outcomes.CANCELLED._replace(stage="grading", kind="group_dropped", message=lost)
            results = [dropped._replace(scores=member.row.scores) for member in alive]
        else:
            verdicts = await runtime.grading.grade_group([_rebuild(runtime, assignment, m) for m in alive])
            results = [outcomes.of_verdict(verdict, self._secrets) for verdict in verdicts]
        share = (time.monotonic() - began) / len(alive)
        pairs = zip((member.row for member in alive), results, strict=True)
        waiting = [Record(result.onto(row, share), None) for row, result in pairs if row.status == GRADED]
        await self._writer.put(*waiting)


def _rebuild(runtime: VariantRuntime, assignment: Assignment, member: Record) -> Rollout:
    assert member.body is not None
    task, sample = decode_task(assignment.task_json), member.row.sample
    return Rollout(
        id=rollout_id(runtime.name, task.id, sample),
        task=task,
        sample=sample,
        variant=runtime.name,
        status=Outcome.CANCELLED,
        scores=decode_scores(member.row.scores or "{}"),
        trajectory=decode_trajectory(member.body, task),
    )
