"""Two tools. The model sees each one's name, type hints and docstring."""

from typing import Literal

PRICES = {"kettle": 30, "teapot": 18, "mug": 7}
STOCK = {"north": {"kettle": 4, "mug": 25}, "south": {"kettle": 9, "teapot": 2}}


def price(item: str) -> int:
    """Look up what an item costs, in euros.

    Args:
        item: The item's name, in the singular.
    """
    if item not in PRICES:
        raise LookupError(f"we sell only {', '.join(PRICES)}")  # the model reads this, and can try again
    return PRICES[item]


async def stock(warehouse: Literal["north", "south"]) -> dict[str, int]:
    """Count the items in a warehouse."""
    return STOCK[warehouse]
