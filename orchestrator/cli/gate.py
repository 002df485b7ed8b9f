"""`--fail-under`: a least mean reward, for CI."""

from orchestrator.analysis.summary import Summary
from orchestrator.cli import text, views

# A mean that is right on the line may fall short of it by a rounding error.
_ROUNDING = 1e-9


def passes_gate(summary: Summary, least: float | None) -> bool:
    """Names each variant that falls short. One with no scored rollout does."""
    rows = []
    for variant in summary.variants:
        mean = variant.mean_reward
        if (
            least is not None
            and variant.ended != "removed"
            and (mean is None or not mean >= least - _ROUNDING)
        ):
            has = "no scored rollout" if mean is None else f"mean {mean:g} over {variant.scored:,} scored"
            rows.append(("Failed", f"{variant.name} has {has}; --fail-under is {least:g}"))
    views.print_rows(text.console(stderr=True), rows)
    return not rows
