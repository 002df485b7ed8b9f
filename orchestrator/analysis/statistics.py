"""Estimators that take one task at a time, so that a report's memory does not grow with the run."""

import math


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a pass."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def t_975(degrees: int) -> float:
    """The 97.5% point of Student's t, within 0.0001."""
    exact = {1: 12.706205, 2: 4.302653, 3: 3.182446, 4: 2.776445, 5: 2.570582, 6: 2.446912}
    if degrees in exact:
        return exact[degrees]
    # The expansion of t in powers of 1/degrees, evaluated at the normal's 97.5% point.
    terms = (1.959964, 2.372271, 2.822499, 2.555850, 1.589534)
    return sum(term / degrees**power for power, term in enumerate(terms))


class ClusteredMean:
    """The mean over rollouts. Its interval treats tasks as the independent units, which rollouts are not."""

    def __init__(self) -> None:
        self.tasks = 0
        self.count = 0
        self._total = 0.0
        # Sums are kept around the first task's mean, or large rewards would cancel away the variance.
        self._centre = 0.0
        self._squares = self._products = self._count_squares = 0.0

    def add(self, total: float, count: int) -> None:
        if not self.tasks:
            self._centre = total / count
        self.tasks += 1
        self.count += count
        self._total += total
        offset = total - self._centre * count
        self._squares += offset * offset
        self._products += offset * count
        self._count_squares += count * count

    @property
    def mean(self) -> float | None:
        return self._total / self.count if self.count else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """95%. None with fewer than two tasks."""
        if self.tasks < 2 or (mean := self.mean) is None:
            return None
        shift = mean - self._centre
        residuals = max(0.0, self._squares - 2 * shift * self._products + shift * shift * self._count_squares)
        half = t_975(self.tasks - 1) * math.sqrt(residuals * self.tasks / (self.tasks - 1)) / self.count
        return mean - half, mean + half
