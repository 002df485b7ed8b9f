"""Multiple choice: finds a row's options, and turns its answer into the letter of the right one.

An answer that can be read in two ways is an error that names `tasks.answer_is`.
"""

import ast
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any, NamedTuple

from msgspec import structs

from orchestrator.errors import ConfigError
from orchestrator.tasks import fields
from orchestrator.tasks.columns import Located, find
from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.fields import is_blank
from orchestrator.tasks.values import BadInput, BadSetting, Row, plain, shown

MAX_OPTIONS = len(ascii_uppercase)
FIXED_PLACE_ROWS = 20
"""So many equal answers are no chance: the file keeps its right option in one place."""

_LABEL = re.compile(r"\(?(\w{1,2})\)?[.:]?")
_LABELLED = re.compile(r"\(?([A-Z])(?:\)|[.:]\s)\s*(\S.*)", re.DOTALL)
_INDEX = re.compile(r"([0-9]{1,2})(?:\.0)?")
_SAY_WHICH = "Set tasks.answer_is to letter, text, index_from_0 or index_from_1."


class Option(NamedTuple):
    letter: str
    text: str

    def __str__(self) -> str:
        return f"{self.letter}. {self.text}"


class Options(tuple[Option, ...]):
    """What a template gets as `choices`."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))


class Choices:
    """Reads the rows of one job, and remembers how their numbers were meant."""

    def __init__(self, config: TasksConfig) -> None:
        self._config = config
        self._numbers_are: str | None = None
        self._indexes: Counter[int] = Counter()

    @property
    def waits_for_a_zero(self) -> bool:
        """Whether answers were taken as indexes from 0, with no row yet to show that they are."""
        return bool(self._indexes) and 0 not in self._indexes

    def check_indexes(self, place: str) -> None:
        """An index counts from 0, and a 0 among the answers shows that the file agrees.

        A file that keeps its right option in one place can never show that, so it is taken at its word. But
        if that place is 1, it most likely means the first option.
        """
        is_fixed = len(self._indexes) == 1 and self._indexes.total() >= FIXED_PLACE_ROWS
        if self.waits_for_a_zero and (not is_fixed or 1 in self._indexes):
            raise ConfigError(
                f"{place}: the answers are indexes ({', '.join(map(str, sorted(self._indexes)))}) that could "
                "count from 0 or from 1. Set tasks.answer_is to index_from_0 or index_from_1."
            )

    def read(
        self, row: Row, columns: Sequence[Located], answer: Located | None, seed: Callable[[], str]
    ) -> tuple[Options, str | None]:
        """The options in the order that the model sees, and the right letter if the row has an answer."""
        texts, labels = _options(row, columns)
        right = None
        if answer in columns and len(columns) > 1:
            if "shuffle_choices" not in self._config.model_fields_set:
                raise BadSetting("the right option always comes in one place. Set tasks.shuffle_choices.")
            if (right := columns.index(answer)) >= len(texts):
                raise BadInput(f"{columns[right].name!r} is empty. Fill it in, or remove the row.")
        elif answer is not None and not is_blank(value := answer.of(row)):
            right = self._position(value, texts, labels)
        order, texts = list(range(len(texts))), _unlabelled(texts)
        if self._config.shuffle_choices is not None:
            salt = f"choices:{self._config.shuffle_choices}:{seed()}"
            order.sort(key=lambda position: fields.draw(salt, position))
        options = Options(Option(ascii_uppercase[n], texts[position]) for n, position in enumerate(order))
        return options, None if right is None else ascii_uppercase[order.index(right)]

    def _position(self, value: Any, texts: list[str], labels: list[str]) -> int:
        text = (_as_text(value) or "").strip()
        readings = _readings(text, texts, labels)
        if kind := self._config.answer_is:
            readings = {kind: readings.get(kind, [])}
        else:
            from_1 = readings.pop("index_from_1", None)
            if "letter" in readings:  # a label such as "1" is no index
                readings.pop("index_from_0", None)
            if from_1 and not readings:
                raise BadSetting(
                    f"the answer {shown(value)} is past the last of {len(texts)} options, counting from 0. "
                    "Set tasks.answer_is to index_from_1 if the file counts from 1."
                )
        positions = sorted({position for found in readings.values() for position in found})
        if not positions:
            how = f"read as {kind} (tasks.answer_is), " if kind else ""
            raise BadInput(
                f"{how}the answer {shown(value)} is none of the options {shown(texts)}. "
                "Correct the row, or check tasks.answer and tasks.choices."
            )
        if len(positions) > 1 and len(readings) == 1:
            raise BadInput(f"the answer {shown(value)} fits {len(positions)} options. Make them differ.")
        if len(positions) > 1:
            raise BadSetting(f"the answer {shown(value)} could be {' or '.join(readings)}. {_SAY_WHICH}")
        if not kind and "letter" not in readings and _INDEX.fullmatch(text):
            self._note_number(value, readings)
        return positions[0]

    def _note_number(self, value: Any, readings: dict[str, list[int]]) -> None:
        """One file means its numbers in one way, so a row that fits only the other way shows a mistake."""
        if len(readings) == 1:
            (kind,) = readings
            if (self._numbers_are or kind) != kind:
                raise BadSetting(
                    f"the answer {shown(value)} can only be {kind}, but earlier ones were read as "
                    f"{self._numbers_are}. {_SAY_WHICH}"
                )
            self._numbers_are = kind
        if self._numbers_are != "text":
            self._indexes.update(readings.get("index_from_0", ()))
        else:
            self._indexes.clear()


def _readings(answer: str, texts: list[str], labels: list[str]) -> dict[str, list[int]]:
    """The options that the answer would mean, for each way of reading it that fits."""
    label, index = _LABEL.fullmatch(answer), _INDEX.fullmatch(answer)
    places, bare = range(len(texts)), _unlabelled(texts)
    readings = {
        "letter": [n for n in places if label and labels[n].upper() == label[1].upper()],
        "index_from_0": [n for n in places if index and n == int(index[1])],
        "index_from_1": [n for n in places if index and n + 1 == int(index[1])],
        "text": [n for n in places if texts[n] == answer]
        or [n for n in places if _loose(answer) in (_loose(texts[n]), _loose(bare[n]))],
    }
    return {kind: found for kind, found in readings.items() if found}


def _loose(text: str) -> str:
    """Data frames write 4 as 4.0, and spreadsheets write true as TRUE."""
    return " ".join(text.casefold().split()).removesuffix(".0")


def _options(row: Row, columns: Sequence[Located]) -> tuple[list[str], list[str]]:
    """The options' texts, and the labels that the file gives them."""
    labels = None
    if len(columns) > 1:
        values = [column.of(row) for column in columns]
    else:
        (column,) = columns
        values, labels = _listed(_from_cell(column.of(row), column.name), column.name)
        if column.inner[-1:] == ("text",):
            labels = structs.replace(column, inner=(*column.inner[:-1], "label")).of(row)
    while values and is_blank(values[-1]):  # a question with fewer options than the others
        values = values[:-1]
    fewest = min(2, len(columns))  # MMLU-Pro was published with lists of one
    if not fewest <= len(values) <= MAX_OPTIONS:
        raise BadInput(f"tasks.choices finds {len(values)} option(s), but needs {fewest} to {MAX_OPTIONS}.")
    texts = []
    for letter, value in zip(ascii_uppercase, values, strict=False):
        if not (text := (_as_text(value) or "").strip()):
            raise BadInput(f"option {letter} of tasks.choices is {shown(value)}. Give it a text or a number.")
        texts.append(text)
    if not isinstance(labels, list) or len(labels) < len(texts):
        labels = list(ascii_uppercase)
    return texts, [str(label).strip(" ().") for label in labels]


def _from_cell(value: Any, name: str) -> Any:
    """pandas writes a list into CSV as Python prints it."""
    if isinstance(value, str) and value.startswith(("['", '["', "{'")):
        with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            # numpy's ['a' 'b'] would be read as one text, and then prints differently.
            if repr(found := ast.literal_eval(value)) == value:
                return plain(found)
    return fields.from_cell(value, name)


def _unlabelled(texts: list[str]) -> list[str]:
    """Some files write each option as "(A) text"."""
    found = [_LABELLED.fullmatch(text) for text in texts]
    bare = [own[2] for own, letter in zip(found, ascii_uppercase, strict=False) if own and own[1] == letter]
    return bare if 1 < len(bare) == len(texts) else texts


def _listed(value: Any, name: str) -> tuple[list[Any], Any]:
    if isinstance(value, list):
        if value and all(isinstance(item, dict) and "text" in item for item in value):
            labels = [item.get("label") for item in value]
            return [item["text"] for item in value], None if None in labels else labels
        return value, None
    if isinstance(value, dict):
        if (key := find("text", value)) and isinstance(value[key], list):
            return value[key], value.get("label")
        if all(len(key) == 1 for key in value):
            labels = sorted(value)
            return [value[label] for label in labels], labels
    raise BadInput(
        f'{name!r} is {shown(value)}. For tasks.choices, write a list such as ["Mars", "Venus"], or an '
        'object such as {"A": "Mars", "B": "Venus"}.'
    )


def _as_text(value: Any) -> str | None:
    return str(value) if isinstance(value, str | int | float) else None
