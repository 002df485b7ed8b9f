"""Tells a restarted trainer, which gets its stored batches again, from another one, which must not."""

from orchestrator.errors import ConfigError
from orchestrator.ledger import on_demand
from orchestrator.ledger.writer import Ledger


class TrainingEnd:
    """Once a training has run to its end, whoever asks for its first step has other weights.

    A new batch takes the end back, since the training has then gone on and may yet crash.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._stored: tuple[str | None, bool] | None = None
        """The first step's key, and whether the training has ended."""

    async def check(self, key: str) -> None:
        ledger = self._ledger
        self._stored = self._stored or await ledger.call(on_demand.training_end, ledger.db)
        if self._stored == (key, True):
            raise ConfigError(
                f"{ledger.folder} holds a training that ran to its end, and its first step, "
                f"{key.partition(':')[2]!r}, is asked for again. The stored batches came from that "
                "training's weights. To train afresh, choose another `out`."
            )

    async def goes_on(self) -> None:
        if self._stored is None or self._stored[0] is None or self._stored[1]:
            await self._set(ended=False)

    async def reached(self) -> None:
        await self._set(ended=True)

    def forget(self) -> None:
        """The ledger was changed by a rewind."""
        self._stored = None

    async def _set(self, *, ended: bool) -> None:
        self._stored = None  # read again, whether or not the write comes through
        await self._ledger.call(on_demand.set_training_end, self._ledger.db, ended)
