"""One variant as the scheduler sees it, and the source that the scheduler takes its work from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from orchestrator.config.load import Variant
from orchestrator.errors import StopRun
from orchestrator.grading.stage import Grading
from orchestrator.ledger.records import Assignment, Row
from orchestrator.scheduling.episode import Player
from orchestrator.telemetry.stats import Stage, Tally


@dataclass(eq=False)
class Lane:
    variant: Variant
    """With the environment's tasks as its rows, if it takes them from there."""
    grading: Grading
    player: Player | None
    tally: Tally
    endpoint: int
    """Equal for lanes that call one server."""
    gates: Sequence[Stage] = ()
    """Where its rollouts wait for the model and for sessions."""
    no: int = -1
    """In the ledger, once it is planned."""
    queued: int = 0
    stopped: StopRun | None = None

    def __post_init__(self) -> None:
        self.job = self.variant.job
        self.grouped = self.grading.has_group_graders or self.job.on_group_failure != "keep"
        """Whether a rollout's outcome waits for the rest of its group."""

    @property
    def name(self) -> str:
        return self.tally.name

    @property
    def held_up(self) -> bool:
        """Whether one more rollout would only wait."""
        return any(gate.queued or gate.down for gate in self.gates)


class Source(Protocol):
    endless: bool
    """Whether work may come at any time. Such a run has no plan to measure failures against."""

    @property
    def exhausted(self) -> bool: ...

    async def run(self, changed: Callable[[], None]) -> None:
        """Until cancelled. Calls `changed` when `take` or `exhausted` may answer otherwise."""

    def take(self) -> tuple[Lane, Assignment] | None:
        """The rollout to start next, or None if there is none right now."""

    def wanted(self, assignment: Assignment) -> bool:
        """False if it was withdrawn before it began."""

    def left(self, lane: Lane) -> None:
        """A rollout that was taken has left its slot."""

    def committed(self, rows: Sequence[Row]) -> None:
        """These outcomes are in the ledger."""
