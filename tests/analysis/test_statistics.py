import itertools
import math
import random
import statistics

import numpy
import pytest
from scipy import stats

from orchestrator.analysis.statistics import (
    averaged,
    mean_interval,
    paired,
    pass_all_k,
    pass_at_k,
    percentile,
    scale_of,
    sequential_interval,
    t_critical,
)
from orchestrator.util.running_mean import RunningMean

UNIT = scale_of(0, 1)


def interval_of(groups):
    scale = scale_of(min(map(min, groups)), max(map(max, groups)))
    return mean_interval([sum(group) for group in groups], [len(group) for group in groups], scale)


@pytest.mark.parametrize(("samples", "passed", "k"), [(5, 2, 1), (5, 2, 3), (6, 0, 2), (6, 5, 2), (7, 7, 7)])
def test_pass_rates_are_shares_of_subsets(samples, passed, k):
    subsets = list(itertools.combinations(range(samples), k))
    assert pass_at_k(samples, passed, k) == pytest.approx(statistics.mean(min(s) < passed for s in subsets))
    assert pass_all_k(samples, passed, k) == pytest.approx(statistics.mean(max(s) < passed for s in subsets))


def test_t_and_percentiles_agree_with_scipy_and_numpy():
    for degrees, alpha in itertools.product([1, 2, 3, 4, 9, 30, 300, 301, 10**6], [0.05, 1e-4, 1e-7]):
        assert t_critical(degrees, alpha) == pytest.approx(stats.t.isf(alpha / 2, degrees), rel=2e-6)
    for size, share in itertools.product([1, 2, 37], [0.5, 0.9, 0.99, 1]):
        values = [n * n for n in range(size)]
        assert percentile(values, share) == pytest.approx(numpy.quantile(values, share))


@pytest.mark.parametrize("tasks", [3, 2000])
def test_smooth_rewards_get_scipys_t_interval(tasks):
    rng = random.Random(0)
    before = [rng.uniform(10, 20) for _ in range(tasks)]
    expected = stats.ttest_1samp(before, 0).confidence_interval()
    assert interval_of([[value] for value in before]) == pytest.approx(expected, abs=0.003)
    after = [value + rng.gauss(1, 8) for value in before]
    found = paired(
        [b - a for a, b in zip(before, after, strict=True)], scale_of(10, 20), 0.05, sequential=False
    )
    assert found.interval == pytest.approx(stats.ttest_rel(after, before).confidence_interval(), abs=0.003)


@pytest.mark.parametrize("passed", [0, 3, 150, 300])
def test_single_passes_and_fails_get_an_interval_close_to_wilsons(passed):
    found = interval_of([[n < passed] for n in range(300)])
    assert found == pytest.approx(stats.binomtest(passed, 300).proportion_ci(method="wilson"), abs=0.005)


@pytest.mark.parametrize("reward", [0, 1, 0.5, -3, 500])
def test_equal_rewards_do_not_make_the_interval_a_point(reward):
    low, high = interval_of([[reward] * 8] * 20)
    assert low <= reward <= high and high - low > 0.07
    low, high = paired([0.0] * 20, scale_of(reward, reward), 0.05, sequential=False).interval
    assert low < -0.1 and high > 0.1


def test_one_task_and_absurd_rewards_get_no_interval():
    assert interval_of([[0, 1]]) is None
    assert interval_of([[1e300], [-1e300]]) is None


@pytest.mark.parametrize("tasks", [2, 5, 10, 30, 100])
def test_exact_coverage_of_passes_and_fails(tasks):
    """Also the worst case of clustering, in which each task always passes or always fails."""
    intervals = [mean_interval([4] * n + [0] * (tasks - n), [4] * tasks, UNIT) for n in range(tasks + 1)]
    for truth in (0.001, 0.01, 0.03, 0.1, 0.25, 0.5, 0.8, 0.95, 0.99):
        chances = stats.binom.pmf(range(tasks + 1), tasks, truth)
        assert (
            sum(p for p, (low, high) in zip(chances, intervals, strict=True) if low <= truth <= high) > 0.935
        )


@pytest.mark.parametrize(
    ("tasks", "truth", "offset", "most"),
    [(60, 0.5, 0, 0.975), (40, 0.5, 1e9, 0.975), (8, 0.5, 0, 1), (10, 0.03, 0, 1), (40, 0.97, 0, 1)],
)
def test_coverage_when_rollouts_of_a_task_are_alike_and_some_are_lost(tasks, truth, offset, most):
    rng, covered = numpy.random.default_rng(0), 0
    for _ in range(1000):
        counts = rng.integers(3, 9, tasks)
        totals = rng.binomial(counts, rng.beta(truth, 1 - truth, tasks)) + offset * counts
        low, high = mean_interval(totals.tolist(), counts.tolist(), scale_of(offset, offset + 1))
        covered += low <= offset + truth <= high
    assert 0.935 <= covered / 1000 <= most


@pytest.mark.parametrize(
    ("tasks", "up", "down"), [(10, 0.1, 0), (30, 0.05, 0), (20, 0.2, 0.2), (100, 0.2, 0.1)]
)
def test_coverage_of_paired_differences_and_of_their_mean(tasks, up, down):
    rng = random.Random(0)
    draws = (rng.choices([1, -1, 0], [up, down, 1 - up - down], k=tasks) for _ in range(1500))
    singles = [paired(changes, UNIT, 0.05, sequential=False) for changes in draws]
    for found in (singles, [averaged(singles[n : n + 3]) for n in range(0, 1500, 3)]):
        assert statistics.mean(d.interval[0] <= up - down <= d.interval[1] for d in found) >= 0.93


@pytest.mark.parametrize("truth", [0.02, 0.5])
def test_the_confidence_sequence_survives_a_look_after_every_task(truth):
    rng, missed, fixed_missed = random.Random(0), 0, 0
    for _ in range(200):
        running, ever, fixed_ever = RunningMean(), False, False
        for count in range(1, 801):
            running.add(rng.random() < truth)
            error = abs(running.mean - truth)
            ever |= error > running.half_width
            fixed_ever |= count >= 30 and error > 1.96 * math.sqrt(truth * (1 - truth) / count)
        missed, fixed_missed = missed + ever, fixed_missed + fixed_ever
    assert missed <= 10 and fixed_missed > 40


def test_a_sequential_interval_needs_enough_tasks_and_widens_for_many_comparisons():
    assert sequential_interval([0, 1] * 14, UNIT) is None
    means = [0, 1] * 200
    lows = [
        mean_interval(means, [1] * 400, UNIT),
        *(sequential_interval(means, UNIT, a) for a in (0.05, 0.001)),
    ]
    assert lows[0][0] > lows[1][0] > lows[2][0] > 0


@pytest.mark.parametrize("size", [1, 2, 7, 999, 45_000])
@pytest.mark.parametrize("kind", ["smooth", "tied", "sampled ones differ"])
def test_a_percentile_is_exact(size, kind):
    rng = random.Random(size)
    values = [rng.randrange(3) if kind == "tied" else rng.random() for _ in range(size)]
    if kind == "sampled ones differ":
        values[::5] = [value + 10 for value in values[::5]]
    for share in (0, 0.5, 0.9, 0.99, 1):
        assert percentile(values, share) == pytest.approx(numpy.quantile(values, share), 1e-12)
