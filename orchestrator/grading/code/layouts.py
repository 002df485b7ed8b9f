"""Reads a task's tests and reference solutions from its row. The shape of a column tells its layout."""

import base64
import contextlib
import json
import pickletools
import zlib
from typing import Any

from orchestrator.grading.code import scripts
from orchestrator.grading.code.config import CodeConfig
from orchestrator.grading.code.harness.values import shown
from orchestrator.grading.code.problems import Case, Problem, bad_tests
from orchestrator.tasks.columns import locate
from orchestrator.tasks.values import BadInput, Row

MOST_UNPACKED_BYTES = 2**30
_ZLIB_HEADERS = ("eA", "eF", "eJ", "eN")  # in base64, for each level of compression
_TEST_COLUMNS = (
    ["public_test_cases", "private_test_cases"],
    ["input_output"],
    ["test_list"],
    ["test"],
    ["tests"],
    ["test_cases"],
)
_SOLUTION_COLUMNS = ("canonical_solution", "code", "solutions", "solution")
_FUNCTION_COLUMNS = ("entry_point", "metadata.func_name", "fn_name")


def read_problem(row: Row, config: CodeConfig) -> Problem:
    """Raises `Refused` if the row has no tests that can be used."""
    columns = config.tests or next(
        (own for own in _TEST_COLUMNS if any(_cell(row, name) for name in own)), []
    )
    try:
        problem = _problem([_unpacked(cell) for name in columns if (cell := _cell(row, name))], row, config)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise bad_tests(f"the tests in {' and '.join(columns)} cannot be read: {error!r:.200}") from None
    if not problem.cases:
        names = ", ".join(config.tests or [name for own in _TEST_COLUMNS for name in own])
        raise bad_tests(f"it has no test cases. They were looked for in: {names}. `tests` names the column")
    if config.run and any(case.stdin is None for case in problem.cases):
        raise bad_tests("its tests call a Python function, but with `run` they must use standard input")
    return problem


def reference_solutions(row: Row, config: CodeConfig) -> list[str]:
    found = _first(row, [config.solution] if config.solution else _SOLUTION_COLUMNS)
    if isinstance(found, str) and found.startswith("["):
        with contextlib.suppress(ValueError):
            found = json.loads(found)
    return [
        text for text in (found if isinstance(found, list) else [found]) if isinstance(text, str) and text
    ]


def hidden_columns(config: CodeConfig) -> list[str]:
    """Those that may hold the tests or a solution, except for tests that are meant to be seen."""
    tests = config.tests or [name for own in _TEST_COLUMNS for name in own]
    solutions = [config.solution] if config.solution else _SOLUTION_COLUMNS
    return [name for name in (*tests, *solutions) if name != "public_test_cases"]


def _problem(parts: list[Any], row: Row, config: CodeConfig) -> Problem:
    function = _first(row, [config.entry_point] if config.entry_point else _FUNCTION_COLUMNS)
    tests = [test for part in parts for test in (part if isinstance(part, list) else [part]) if test]
    if tests and all(isinstance(test, str) for test in tests):
        reference = "\n".join(reference_solutions(row, config))
        if not scripts.has_check(tests[0]):
            setup = [*_unpacked(_cell(row, "test_imports") or []), _cell(row, "test_setup_code") or ""]
            return scripts.assertion_problem(tests, "\n".join(setup), reference)
        if not isinstance(function, str):
            raise bad_tests(
                "its test defines `check`, but no column `entry_point` names the function to check"
            )
        prompt = _cell(row, "prompt")
        stub = prompt if isinstance(prompt, str) else ""
        return scripts.check_problem(
            "\n".join(tests), function.strip(), stub, reference, split=config.reward == "share"
        )
    cases = []
    for test in tests:
        cases += _apps_cases(test, function) if "inputs" in test else [_listed_case(test, function)]
    return Problem(cases, sorted({c.hidden["function"] for c in cases if c.stdin is None}), contest=True)


def _apps_cases(tests: dict[str, Any], function: str | None) -> list[Case]:
    inputs, outputs, function = tests["inputs"], tests["outputs"], tests.get("fn_name") or function
    if len(inputs) != len(outputs):
        raise bad_tests(f"its tests have {len(inputs)} inputs, but {len(outputs)} outputs")
    pairs = zip(inputs, outputs, strict=True)
    if not function or all(isinstance(given, str) for given in inputs):
        return [_listed_case({"input": given, "output": expected}, function) for given, expected in pairs]
    # Many tasks wrap every result in a list, and nothing says which do.
    wrapped = all(isinstance(expected, list) and len(expected) == 1 for expected in outputs)
    return [
        _call(function, [*map(_with_number_keys, given)], [expected[0], expected] if wrapped else [expected])
        for given, expected in pairs
    ]


def _listed_case(test: dict[str, Any], function: str | None) -> Case:
    given, expected = test["input"], test["output"]
    kind = test.get("testtype") or ("functional" if function else "stdin")
    if kind == "stdin":
        stdin = _text(given)
        return Case({"stdout": _text(expected)}, stdin.encode(errors="replace"), f"input {shown(stdin, 60)}")
    if not function:
        raise bad_tests("its tests call a function, but no column such as `entry_point` names it")
    if isinstance(given, str):
        return _call(
            function, [json.loads(line) for line in given.split("\n") if line.strip()], [json.loads(expected)]
        )
    return _call(function, list(given), [expected])


def _call(function: str, arguments: list[Any], accepted: list[Any]) -> Case:
    label = f"{function}({', '.join(shown(argument, 60) for argument in arguments[:6])})"
    return Case({"function": function, "arguments": arguments, "accepted": accepted}, label=label)


def _with_number_keys(value: Any) -> Any:
    """JSON made text of them."""
    if isinstance(value, dict) and all(key.removeprefix("-").isdecimal() for key in value):
        return {int(key): item for key, item in value.items()}
    return value


def _text(value: Any) -> str:
    if value is None or isinstance(value, dict):
        raise TypeError(f"a case has {shown(value)} in place of text")
    return "\n".join(map(_text, value)) if isinstance(value, list) else str(value).replace("\r\n", "\n")


def _unpacked(cell: Any) -> Any:
    """Data sets keep their cases as JSON text. LiveCodeBench also pickles, compresses and encodes that."""
    if isinstance(cell, str) and cell.startswith(_ZLIB_HEADERS) and " " not in cell:
        unpacker = zlib.decompressobj()
        try:
            data = unpacker.decompress(base64.b64decode(cell), MOST_UNPACKED_BYTES)
        except zlib.error as error:
            raise ValueError(str(error)) from None
        if not unpacker.eof:
            raise bad_tests(f"its packed tests are cut short, or above {MOST_UNPACKED_BYTES >> 20} MB")
        if not data.startswith(b"\x80"):
            return json.loads(data)
        # The pickle is only listed. Loading it could run any code.
        (cell,) = [text for _, text, _ in pickletools.genops(data) if isinstance(text, str)]
    return json.loads(cell) if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")) else cell


def _cell(row: Row, name: str) -> Any:
    try:
        return column.of(row) if (column := locate(name, row)) else None
    except BadInput as error:
        raise bad_tests(str(error)) from None


def _first(row: Row, names: Any) -> Any:
    return next(filter(None, (_cell(row, name) for name in names)), None)
