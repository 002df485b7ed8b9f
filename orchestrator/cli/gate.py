"""`--fail-under`: a least mean reward, or a least difference, for CI."""

from typing import TYPE_CHECKING

from orchestrator.analysis.summary import Summary
from orchestrator.cli import views
from orchestrator.util import text

if TYPE_CHECKING:
    from orchestrator.analysis.compare import Comparison
    from orchestrator.analysis.figures import Report

# A mean that is right on the line may fall short of it by a rounding error.
_ROUNDING = 1e-9


def passes_gate(summary: Summary, least: float | None) -> bool:
    """Names each variant that falls short. One with no scored rollout does."""
    if least is None:
        return True
    problems = []
    for variant in summary.variants:
        mean = variant.mean_reward
        if variant.ended != "removed" and _falls_short(mean, least):
            has = "no scored rollout" if mean is None else f"mean {mean:g} over {variant.scored:,} scored"
            problems.append(f"{variant.name} has {has}; --fail-under is {least:g}")
    return _none_of(problems)


def report_passes(report: "Report", least: float | None) -> bool:
    """A mean over part of a run must not pass for the whole run's."""
    if least is None:
        return True
    problems = []
    if not report.complete:
        problems.append("--fail-under needs the whole run, but rollouts are pending or a shard is missing")
    if report.summary.too_many_failed:
        problems.append(
            f"more rollouts failed than max_failure_rate ({report.summary.max_failure_rate:g}) allows"
        )
    return passes_gate(report.summary, least) & _none_of(problems)


def comparison_passes(comparison: "Comparison", least: float | None) -> bool:
    if least is None:
        return True
    problems = [] if comparison.complete else [f"--fail-under needs whole runs. {comparison.warnings[0]}"]
    for pair in comparison.pairs:
        if _falls_short(pair.difference, least):
            has = "no task in common" if pair.difference is None else f"a difference of {pair.difference:+g}"
            subject = f"{pair.candidate.name} against {pair.baseline.name}"
            problems.append(f"{subject} has {has}; --fail-under is {least:g}")
    return _none_of(problems)


def _falls_short(value: float | None, least: float) -> bool:
    return value is None or not value >= least - _ROUNDING  # NaN falls short too


def _none_of(problems: list[str]) -> bool:
    views.print_rows(text.console(stderr=True), [("Failed", problem) for problem in problems])
    return not problems
