"""Everything that is needed to play and grade one variant."""

from dataclasses import dataclass

from orchestrator.calls.usage import Usage
from orchestrator.config.load import Variant
from orchestrator.episodes.runner import EpisodeRunner
from orchestrator.errors import StopRun
from orchestrator.grading.stage import Grading
from orchestrator.ledger.writer import Ledger
from orchestrator.telemetry.stats import Tally


@dataclass(eq=False)
class VariantRuntime:
    """One variant while the engine is open: its parts, and how far its plan has got."""

    variant: Variant
    """With the environment's tasks as its rows, if it takes them from there."""
    grading: Grading
    episode_runner: EpisodeRunner | None
    usage: Usage
    """Since the engine was opened. Budgets go by it."""
    tally: Tally
    endpoint: int
    """Equal for variants that call one server."""
    no: int = -1
    """In the ledger, once it is planned."""
    ledger: Ledger | None = None
    planned: int = 0
    queued: int = 0
    """Planned rollouts that this invocation has yet to start."""
    stopped: StopRun | None = None

    def __post_init__(self) -> None:
        self.job = self.variant.job
        self.prices = self.job.variant_prices
        self.trained_roles = self.job.trained_roles
        self.member_tries = self.job.member_tries
        self.plays_once = self.job.policy.plays_once
        self.own_turn_limit = self.job.own_turn_limit
        """Unlike the job's, False in a run that already has episodes cut at `max_turns`."""
        self.name = self.variant.name
        """In the ledger, which keeps it when the config renames the variant."""
        self.grouped = self.grading.has_group_graders or self.job.on_group_failure != "keep"
        """Whether a rollout's outcome waits for the rest of its group."""

    @property
    def cost(self) -> float | None:
        """Of what has a price in `usage`. None if the job has no prices."""
        return self.usage.known_cost(self.prices) if self.job.prices else None

    def change_plan(self, rollouts: int) -> None:
        """Add rollouts that have not started, or with a negative number take them away."""
        self.planned = self.tally.planned = self.planned + rollouts
        self.queued += rollouts
