"""Makes a task of a row. It is the same task whichever format the row came from."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import msgspec

from orchestrator.errors import ConfigError
from orchestrator.tasks import fields
from orchestrator.tasks.choices import Choices, Options
from orchestrator.tasks.columns import KEYS, Located, configured_columns, fold, locate, missing
from orchestrator.tasks.config import TasksConfig
from orchestrator.tasks.fields import is_blank
from orchestrator.tasks.images.columns import Downloads, ImageColumns
from orchestrator.tasks.images.placement import images_in, with_images
from orchestrator.tasks.sources import RowSource
from orchestrator.tasks.values import BadInput, BadSetting, Row, plain, shown
from orchestrator.types import Message, Task

_WHOLE_NUMBER = re.compile(r"\s*(0|-?[1-9]\d*)\.0\s*")

PickExamples = Callable[[Row, RowSource | None, Callable[[], str]], list[Message] | str]
"""From a row, its source and its seed to its few-shot examples, as turns or as text."""


class _Layout(msgspec.Struct, frozen=True):
    """Where rows with one set of columns keep each part of a task."""

    id: Located | None
    prompt: Located | None
    answer: Located | None
    messages: Located | None
    follow_ups: Located | None
    reset: Located | None
    choices: list[Located]
    variables: dict[str, str]
    system_variables: dict[str, str]
    folded: list[str] | None
    """The names to hash the row under, if they differ from its own."""
    whole_prompt: str | None
    """The column whose text is all that the row adds to the messages, if there is one."""

    def content_id(self, row: Row) -> str:
        return fields.content_id(dict(zip(self.folded, row.values(), strict=True)) if self.folded else row)

    def seed(self, row: Row) -> str:
        """What a task's random draws depend on. A corrected answer leaves it as it is."""
        for column in filter(None, (self.id, self.prompt)):
            if not is_blank(value := column.of(row)):
                return str(value).strip().removesuffix(".0")
        ignored = ("source", self.answer and self.answer.column)
        return fields.content_id({fold(name): row[name] for name in row if name not in ignored})


class Mapper:
    """Turns rows into tasks by the job's column names and template. A row that it cannot use is an error."""

    def __init__(
        self,
        config: TasksConfig,
        *,
        needs_prompt: bool,
        examples: PickExamples | None = None,
        downloads: Downloads | None = None,
        key: str = "tasks",
    ) -> None:
        """`key` is the section that errors say the template is in."""
        self._config, self._needs_prompt, self._examples = config, needs_prompt, examples
        self.choices = Choices(config) if config.choices else None
        self.images = ImageColumns(config, downloads) if config.images else None
        self._template = self._system = None
        self._system_text = config.system
        if config.template is not None or re.search(r"\{[{%]", config.system or ""):
            from orchestrator.tasks.template import Template, system_template

            self._system = system_template(config.system or "", config.answer)
            if config.template is not None:
                self._template = Template(config.template, f"{key}.template", config.answer)
        self._placed = self._template.variables if self._template else set()
        self._may_list_options = self._uses_option_columns()
        # Rows nearly always share their columns, so names are matched once rather than for each row.
        self._layout = lru_cache(maxsize=256)(self._find_layout)

    def from_row(self, row: Any, source: RowSource | None = None) -> tuple[Task, bool]:
        """The task, and whether its id was generated."""
        if type(row) is not dict:
            raise BadInput(f'a row needs named columns, like {{"prompt": "Hi"}}, but this is {shown(row)}.')
        layout = self._layout(tuple(row))
        task_id = None if layout.id is None else layout.id.of(row)
        answer = None if layout.answer is None else layout.answer.of(row)
        if source and source.text_cells:  # CSV has no numbers and no null
            answer = None if is_blank(answer) else answer
            if isinstance(task_id, str) and (whole := _WHOLE_NUMBER.fullmatch(task_id)):
                task_id = whole[1]
        generated = is_blank(task_id)
        given: dict[str, Any] = {}
        if self.choices:
            given["choices"], answer = self.choices.read(
                row, layout.choices, layout.answer, partial(layout.seed, row)
            )
        images, kept = self.images.read(row, source) if self.images else (None, row)
        task_id = layout.content_id(row) if generated else fields.as_id(task_id)
        if source and source.one_of_several:
            task_id = f"{source.name}/{task_id}"
        if layout.whole_prompt is not None and fields.is_plain_text(text := row[layout.whole_prompt]):
            messages = [{"role": "user", "content": text}]
        else:
            messages = self._messages(row, layout, source, given, images)
        task = Task(id=task_id, messages=messages, answer=answer, row=kept)
        if layout.follow_ups is not None:
            task.follow_ups = fields.as_follow_ups(layout.follow_ups.of(row), layout.follow_ups.name)
        if layout.reset is not None:
            task.reset = fields.as_reset(layout.reset.of(row), layout.reset.name)
        return task, generated

    def from_task(self, task: Task) -> tuple[Task, bool]:
        """A checked copy of a ready task, since nothing validates a `Task` when it is made."""
        parts = plain(msgspec.structs.asdict(task))
        row = parts["row"]
        for name in ("row", "context"):
            if not isinstance(parts[name], dict):
                raise BadInput(f"Task.{name} is {shown(parts[name])}. Give a dict.")
        if self.choices:
            raise BadSetting("tasks.choices is for rows. A ready Task has its options in its messages.")
        prompt = None if self._template else fields.as_messages(parts["messages"], "messages")
        if self._needs_prompt and prompt == []:
            raise BadInput('the task has no messages. Give it [{"role": "user", "content": ...}].')
        generated = is_blank(parts["id"])
        images = None
        if self.images and prompt is None:  # the template writes the prompt anew
            images = images_in(parts["messages"]) or self.images.read(row, None).urls
        return Task(
            id=fields.content_id(parts) if generated else fields.as_id(parts["id"]),
            messages=self._messages(row, self._layout(tuple(row)), None, {}, images, prompt),
            answer=parts["answer"],
            follow_ups=fields.as_follow_ups(parts["follow_ups"], "follow_ups"),
            reset=fields.as_reset(parts["reset"], "reset"),
            row=row,
            context=parts["context"],
        ), generated

    def _find_layout(self, columns: tuple[str, ...]) -> _Layout:
        config = self._config
        found = {key: locate(name, columns) for key, name in configured_columns(config).items()}
        # Data sets often have both. The one that the job names is the one that is meant.
        named = config.model_fields_set & {"prompt", "messages"} & found.keys()
        if len(named) == 1:
            found["messages" if "prompt" in named else "prompt"] = None
        folded = [fold(column) for column in columns]
        choices = [locate(name, columns) for name in config.choices]
        # A row with fewer options than the others may lack the last columns.
        while len(choices) > 2 and choices[-1] is None:
            choices.pop()
        if None in choices:
            raise BadInput(missing(config.choices[choices.index(None)], columns, "choices"))
        prompt, additions = found.get("prompt"), (self._template, config.system, self._examples)
        is_whole = not (any(additions) or self.choices or self.images or found.get("messages"))
        return _Layout(
            **{key: found.get(key) for key in KEYS},
            choices=list(filter(None, choices)),
            system_variables=self._system.bind(columns) if self._system else {},
            variables=self._template.bind(columns) if self._template else {},
            folded=folded if tuple(folded) != columns and len(set(folded)) == len(folded) else None,
            whole_prompt=prompt.column if is_whole and prompt and not prompt.inner else None,
        )

    def _has_options(self, prompt: list[Message], options: Options) -> bool:
        listed = (
            self._may_list_options and prompt and all(text in prompt[0]["content"] for _, text in options)
        )
        return "choices" in self._placed or bool(listed)

    def _uses_option_columns(self) -> bool:
        """Whether the template lays out the options itself, in the file's order."""
        used = {fold(name) for name in self._template.columns} if self._template else set()
        used.discard("choices" if "choices" in self._placed else "")  # ours, not the column
        # Options inside a column, as in `question.choices`, say nothing about the rest of that column.
        if not (columns := [name for name in self._config.choices if fold(name) in used]):
            return False
        if self._config.shuffle_choices is not None:
            raise ConfigError(
                f"tasks.template shows the column {columns[0]!r} in the file's order, but "
                "tasks.shuffle_choices changes the letters. Write {{ choices }} for the options."
            )
        return True

    def _prompt(self, row: Row, layout: _Layout, given: dict[str, Any], source: str) -> str | list[Message]:
        """Text, ready messages, or [] for a row that needs no prompt and has none."""
        if self._template:
            text = self._template.render(row, layout.variables, given, source)
            if self._needs_prompt and is_blank(text):
                raise BadInput("tasks.template gives an empty prompt. Fill in the row, or remove it.")
            return [] if is_blank(text) else text
        prompt: str | list[Message] = []
        if layout.messages is not None and not is_blank(value := layout.messages.of(row)):
            prompt = fields.as_messages(value, layout.messages.name)
        if not prompt and layout.prompt is not None and not is_blank(value := layout.prompt.of(row)):
            prompt = fields.as_prompt(value, layout.prompt.name)
        if prompt or not self._needs_prompt:
            return prompt
        if column := layout.prompt or layout.messages:
            raise BadInput(f"{column.name!r} is empty. Fill it in, or remove the row.")
        config = self._config
        if config.messages and (config.prompt is None or "messages" in config.model_fields_set):
            raise BadInput(missing(config.messages, row, "messages"))
        raise BadInput(missing(config.prompt or "prompt", row, "prompt"))

    def _messages(
        self,
        row: Row,
        layout: _Layout,
        source: RowSource | None,
        given: dict[str, Any],
        images: list[str] | None,
        ready: list[Message] | None = None,
    ) -> list[Message]:
        """The system prompt, the examples, and the row's own prompt with its options."""
        name = source.name if source else ""
        examples = self._examples(row, source, partial(layout.seed, row)) if self._examples else []
        if "examples" in self._placed and self._config.examples:
            if examples and not isinstance(examples, str):
                raise BadSetting(
                    "tasks.template has {{ examples }}, which needs `style: text` in tasks.examples."
                )
            given["examples"], examples = examples or "", []
        prompt = self._prompt(row, layout, given, name) if ready is None else ready
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        elif self._needs_prompt and prompt[-1]["role"] == "assistant":
            raise BadInput(
                "the messages end with the assistant's reply, so the policy would be shown an answer. "
                "Remove that message, or set tasks.prompt to a column that has the question alone."
            )
        if self.choices and not self._has_options(prompt, given["choices"]):
            prompt = _with_text(prompt, after=f"\n{given['choices']}")
        if isinstance(examples, str):
            prompt, examples = _with_text(prompt, before=f"{examples}\n\n"), []
        if images is not None:
            prompt = with_images(prompt, images)
        system = self._system_text
        if self._system:
            system = self._system.render(row, layout.system_variables, given, name)
        if not (system or examples):
            return prompt
        has_own = bool(prompt) and prompt[0]["role"] in ("system", "developer")
        first = [{"role": "system", "content": system}] if system else prompt[:has_own]
        return [*first, *examples, *prompt[has_own:]]


def _with_text(messages: list[Message], *, before: str = "", after: str = "") -> list[Message]:
    """Adds text before the first user message, or after the last."""
    users = [n for n, message in enumerate(messages) if message["role"] == "user"]
    if not users:
        raise BadInput("the row has no prompt for its options or examples to join. Fill it in.")
    place = users[0 if before else -1]
    content = messages[place]["content"]
    if isinstance(content, str):
        content = f"{before}{content.rstrip() if after else content}{after}"
    else:
        part = {"type": "text", "text": (before + after).strip()}
        content = [part, *content] if before else [*content, part]
    return [*messages[:place], messages[place] | {"content": content}, *messages[place + 1 :]]
