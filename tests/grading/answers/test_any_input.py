"""What the inline graders share: reasoning is ignored, bad answers are refused, and no reply breaks them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import Refused
from orchestrator.types import Task

ANSWERS = {"exact": "Paris", "contains": "Paris", "numeric": "18", "choice": "B"}
PIECES = [
    *"0123456789{}()[]$%^*_-+/=.,:\n #eAbI½²−≈ſİ\ud800\u0301",
    *(r"\boxed{", r"\frac", r"\text{", "####", "The answer is ", "Answer:", "<answer>", "</answer>"),
    *("<think>", "</think>", "**", " or ", "10^", " million", "ſix", "Sorry, it's "),
]


@pytest.mark.parametrize(
    ("reply", "value"),
    [
        ("<think>The answer is 7 (C)</think>@", 1),
        ("<THINKING>7</THINKING>\n@", 1),
        ("[THINK]7[/THINK]@", 1),
        ("◁think▷7◁/think▷@", 1),
        ("<|channel|>analysis<|message|>7<|end|><|channel|>final<|message|>@", 1),
        ("The answer is 7 (C)</think>@", 1),
        ("<think>I use <reasoning> and <think> tags</think>@", 1),
        ("@<think>The answer is 7 (C)</think>", 1),
        ("<think>@</think>", 0),
        ("<reasoning>@</reasoning>No idea", 0),
        ("@</think>No idea", 0),
        ("<think>@", 0),
        ("@<think>or perhaps", 0),
        ("<think>a</think><think>@", 0),
    ],
)
def test_reasoning_is_never_the_answer(graders, reply, value):
    for type, answer in ANSWERS.items():
        assert graders.score(type, reply.replace("@", answer), answer).value == value, type


@pytest.mark.parametrize(
    ("type", "answer", "sentence"),
    [
        *(
            (type, answer, "it has no answer; set tasks.answer to the column that holds it")
            for type in ANSWERS
            for answer in (None, "", " \n", [], [""], float("nan"))
        ),
        ("exact", {"text": "Paris"}, "its answer holds a dict"),
        ("numeric", "abc", "its answer 'abc' is not a number"),
        *(
            ("numeric", answer, "is not a number")
            for answer in (
                True,
                [1, "abc"],
                "1/0",
                "x+1",
                "10-15",
                "3:30",
                "2 hours 30 minutes",
                r"2\sqrt{3}",
            )
        ),
        pytest.param("numeric", 10**5000, "is not a number", id="huge"),
        *(("choice", answer, "is not one letter") for answer in (1, "Paris", "A or B", "AB", "A cat")),
    ],
)
def test_an_unusable_answer_is_found_at_start_up_and_never_scored(graders, type, answer, sentence):
    assert sentence in graders.config(type).check_task(Task(id="t", answer=answer))
    with pytest.raises(Refused, match=sentence):
        graders.score(type, "<think>", answer)


@pytest.mark.parametrize(("type", "answer"), ANSWERS.items())
def test_a_usable_answer_passes_the_check(graders, type, answer):
    assert graders.config(type).check_task(Task(id="t", answer=answer)) is None


@pytest.mark.parametrize(
    "piece",
    [
        "9",
        "1,",
        "1 ",
        r"\boxed{",
        "{",
        "*",
        " ",
        "\n",
        "#### ",
        "<think>",
        "answer is ",
        "1=",
        "\u0301\u0316",
    ],
)
def test_a_huge_repetitive_reply_scores_zero(graders, piece):
    # At this size, anything quadratic would never finish.
    reply = f"The answer is {piece * (500_000 // len(piece))}x"
    assert [graders.score(type, reply, answer).value for type, answer in ANSWERS.items()] == [0] * 4


@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join) | st.text())
def test_any_reply_gets_a_verdict_that_can_be_stored(graders, reply):
    for type, answer in ANSWERS.items():
        score = graders.score(type, reply, answer)
        assert score.value == 1 or (score.value == 0 and score.note.encode())
