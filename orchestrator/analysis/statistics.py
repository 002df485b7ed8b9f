"""Estimators. Tasks are the independent units: rollouts of one task are alike, and count as one cluster."""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

from msgspec import Struct

from orchestrator.util.running_mean import RunningMean

ALPHA = 0.05
_EXACT_DEGREES = 300  # past this, the expansion of t is right to six digits
_SAMPLE_SIZE = 10_000
_SAMPLE_MARGIN = 200  # four standard errors of the median's place in the sample
Interval = tuple[float, float]


class Scale(NamedTuple):
    """How low and how high a task that was not drawn might score."""

    low: float
    high: float
    bounded: bool


class Stratum(NamedTuple):
    """Tasks that are averaged apart from others: each one's total reward, and its number of rollouts."""

    totals: Sequence[float]
    counts: Sequence[int]


class Difference(Struct):
    mean: float
    interval: Interval | None
    tasks: int


def scale_of(least: float, greatest: float) -> Scale:
    if 0 <= least <= greatest <= 1 and (least in (0, greatest) or greatest == 1):
        return Scale(0.0, 1.0, bounded=True)
    reach = max(1.0, abs(least)) if least == greatest else 0.0
    return Scale(least - reach, greatest + reach, bounded=False)


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a pass."""
    return 1 - pass_all_k(samples, samples - passed, k)


def pass_all_k(samples: int, passed: int, k: int) -> float:
    """pass^k: the chance that all k pass."""
    return math.comb(passed, k) / math.comb(samples, k)


def percentile(values: Sequence[float], share: float) -> float:
    """Exact. A sample shows roughly where it lies, so that only the values near it need sorting."""
    below, part = divmod(share * (len(values) - 1), 1)
    first, last = int(below), int(below) + (part > 0)
    sample = [-math.inf, *sorted(values[:: len(values) // _SAMPLE_SIZE + 1]), math.inf]
    at = round(share * (len(sample) - 1))
    low, high = sample[max(0, at - _SAMPLE_MARGIN)], sample[min(at + _SAMPLE_MARGIN, len(sample) - 1)]
    upper = [value for value in values if value >= low]
    near, lower = sorted([value for value in upper if value <= high]), len(values) - len(upper)
    if not lower <= first <= last < lower + len(near):  # the sample was misleading
        near, lower = sorted(values), 0
    return near[first - lower] * (1 - part) + near[last - lower] * part


@functools.lru_cache(maxsize=1024)
def t_critical(degrees: int, alpha: float = ALPHA) -> float:
    """Student's t leaves `alpha` outside plus or minus this."""
    if degrees > _EXACT_DEGREES:
        z = -NormalDist().inv_cdf(alpha / 2)
        terms = (
            z,
            (z**3 + z) / 4,
            (5 * z**5 + 16 * z**3 + 3 * z) / 96,
            (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        )
        return sum(term / degrees**power for power, term in enumerate(terms))
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_within(angle, degrees) < 1 - alpha else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _t_within(angle: float, degrees: int) -> float:
    """P(|t| < sqrt(degrees) tan(angle)), which for whole degrees is a finite series in cos(angle)."""
    odd, cosine = degrees % 2, math.cos(angle)
    term, series = cosine**odd, 0.0
    for power in range(odd, degrees - 1, 2):
        series += term
        term *= cosine * cosine * (power + 1) / (power + 2)
    series *= math.sin(angle)
    return (angle + series) * 2 / math.pi if odd else series


def mean_interval(
    totals: Sequence[float], counts: Sequence[int], scale: Scale, alpha: float = ALPHA, imagined: float = 0.5
) -> Interval | None:
    """For the mean over rollouts, from each task's total and count. None with fewer than two tasks.

    It spans two intervals. The cluster-robust t interval is right for smooth rewards, but too short near the
    ends of the scale, and a point when all rewards are equal. The other adds `imagined` times z squared tasks
    at each end of the scale, which for one 0/1 reward a task is the Agresti-Coull interval.
    """
    if (tasks := len(totals)) < 2:
        return None
    mean, squares = sum(totals) / sum(counts), functools.partial(_squares, totals, counts)
    half = t_critical(tasks - 1, alpha) * math.sqrt(squares(mean) / (tasks * (tasks - 1)))
    z = -NormalDist().inv_cdf(alpha / 2)
    added = imagined * z * z
    centre = mean + added * (scale.low + scale.high - 2 * mean) / (tasks + 2 * added)
    ends = math.hypot(scale.low - centre, scale.high - centre)
    padded = z * math.sqrt(squares(centre) + added * ends * ends) / (tasks + 2 * added)
    return _clipped(min(mean - half, centre - padded), max(mean + half, centre + padded), scale)


def macro_mean(
    means: Sequence[Difference], strata: Sequence[Stratum], scale: Scale, sequential: bool
) -> tuple[float, Interval | None]:
    """The plain mean of the strata's `means`. If the data decided where to stop, their margins are added."""
    found = averaged(means)
    if not sequential:
        return found.mean, macro_interval(strata, scale)
    return found.mean, found.interval


def macro_interval(strata: Sequence[Stratum], scale: Scale, alpha: float = ALPHA) -> Interval | None:
    """For the plain mean of the strata's means. None unless some stratum has two tasks.

    It spans the same two intervals as `mean_interval`. The t interval has Satterthwaite's degrees of freedom,
    and the imagined tasks are shared among the strata, as in Price and Bonett's interval for proportions.
    """
    if all(len(totals) < 2 for totals, _ in strata):
        return None
    z = -NormalDist().inv_cdf(alpha / 2)
    added = z * z / 2 / len(strata)
    mean = centre = variance = padded = uncertainty = 0.0
    for totals, counts in strata:
        tasks, own = len(totals), sum(totals) / sum(counts)
        moved = own + added * (scale.low + scale.high - 2 * own) / (tasks + 2 * added)
        ends = math.hypot(scale.low - moved, scale.high - moved)
        padded += (_squares(totals, counts, moved) + added * ends * ends) / (tasks + 2 * added) ** 2
        if tasks > 1:
            part = _squares(totals, counts, own) / (tasks * (tasks - 1))
            uncertainty += part * part / (tasks - 1)
        else:  # one task shows no spread, so it gets the most that the scale allows
            part = (scale.high - scale.low) * (scale.high - scale.low) / 4
        mean, centre, variance = mean + own, centre + moved, variance + part
    degrees = variance * variance / uncertainty if uncertainty else math.inf
    critical = t_critical(max(1, int(degrees + 1e-9)), alpha) if math.isfinite(degrees) else z
    half, padded = critical * math.sqrt(variance), z * math.sqrt(padded)
    low, high = min(mean - half, centre - padded), max(mean + half, centre + padded)
    return _clipped(low / len(strata), high / len(strata), scale)


def _squares(totals: Sequence[float], counts: Sequence[int], around: float) -> float:
    """The tasks' squared distances from `around`, each weighted by its share of the rollouts."""
    size = sum(counts) / len(counts)
    return sum((off := (total - around * n) / size) * off for total, n in zip(totals, counts, strict=True))


def sequential_interval(means: Sequence[float], scale: Scale, alpha: float = ALPHA) -> Interval | None:
    """Stays valid when the data decided where to stop. None with too few tasks."""
    running = RunningMean()
    for value in means:
        running.add(value)
    half = running.half_width_at(alpha)
    return _clipped(running.mean - half, running.mean + half, scale)


def paired(changes: Sequence[float], scale: Scale, alpha: float, *, sequential: bool) -> Difference | None:
    """From each task's change in mean reward. `scale` is that of the rewards."""
    if not changes:
        return None
    either_way = Scale(scale.low - scale.high, scale.high - scale.low, scale.bounded)
    if sequential:
        interval = sequential_interval(changes, either_way, alpha)
    else:  # about one imagined task each way, as in Bonett and Price's interval for paired proportions
        interval = mean_interval(changes, b"\1" * len(changes), either_way, alpha, imagined=0.25)
    return Difference(sum(changes) / len(changes), interval, len(changes))


def averaged(parts: Sequence[Difference]) -> Difference:
    """The plain mean of independent differences. Their margins add in squares, each side by itself."""
    mean, interval = sum(part.mean for part in parts) / len(parts), None
    margins = [(p.mean - p.interval[0], p.interval[1] - p.mean) for p in parts if p.interval]
    if len(margins) == len(parts):
        below, above = (math.hypot(*side) / len(parts) for side in zip(*margins, strict=True))
        interval = mean - below, mean + above
    return Difference(mean, interval, sum(part.tasks for part in parts))


def _clipped(low: float, high: float, scale: Scale) -> Interval | None:
    if not math.isfinite(high - low):
        return None
    return (max(low, scale.low), min(high, scale.high)) if scale.bounded else (low, high)
