"""Which task comes next: variants by weight, and each one's tasks in seeded epochs. No I/O."""

import random
from collections.abc import Mapping, Sequence

import msgspec


class _Place(msgspec.Struct):
    epoch: int = -1
    size: int = 0
    """Of this epoch. Tasks that are added join the next."""
    position: int = 0
    credit: float = 0.0


class Cursor:
    def __init__(
        self, tasks: Mapping[str, Sequence[int]], weights: Mapping[str, float], seed: int, state: bytes | None
    ) -> None:
        self._tasks = tasks
        self._shares = {name: weight / sum(weights.values()) for name, weight in weights.items()}
        self._seed = seed
        self._places = {name: _Place() for name in weights}
        self._places |= msgspec.json.decode(state or b"{}", type=dict[str, _Place])
        self._orders: dict[str, list[int]] = {}

    @property
    def state(self) -> bytes:
        return msgspec.json.encode(self._places)

    def next(self) -> tuple[str, int]:
        # By credit and not by chance, so that every batch has the mix and not only the run.
        for name, share in self._shares.items():
            self._places[name].credit += share
        name = max(self._shares, key=lambda name: self._places[name].credit)
        place = self._places[name]
        place.credit -= 1
        if place.position == place.size:
            place.epoch, place.size, place.position = place.epoch + 1, len(self._tasks[name]), 0
            self._orders.pop(name, None)
        if name not in self._orders:
            self._orders[name] = list(self._tasks[name][: place.size])
            random.Random(f"{self._seed}:{name}:{place.epoch}").shuffle(self._orders[name])
        place.position += 1
        return name, self._orders[name][place.position - 1]
