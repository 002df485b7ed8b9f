"""A reply that was cut off inside a reasoning block which the prompt opened earns nothing by default."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from orchestrator.grading.maths import MathScorer
from orchestrator.types import StopReason
from support.graders import played, started

ANSWERS = {"numeric": "14", "math": "14", "choice": "C", "exact": "Oslo", "contains": "Oslo"}
THOUGHTS = [
    "Okay, let me think. The answer is @.\nLet me check that",
    "Hmm, perhaps \\boxed{@}. To be sure, I",
    "So the answer is @.\nTo be sure, I will check",
    "Hmm.\n\nAnswer: @\nTo be sure, I",
    "1. Read the question.\n2. Draft it.\nAnswer: @\nNow to be sure, I",
    "嗯，答案是@。\n让我再检查一下这个",
]


def cut_off(reply, answer=None, **row):
    trajectory = played(reply, answer, **row)
    trajectory.stop_reason = StopReason.LENGTH
    return trajectory


def scorer(graders, type, **keys):
    return MathScorer(**keys) if type == "math" else graders.config(type, **keys).build(None).score


@pytest.mark.parametrize("type", ANSWERS)
@pytest.mark.parametrize("thought", THOUGHTS)
def test_it_is_read_only_with_a_sign_that_the_reasoning_is_over(graders, type, thought):
    answer, score = ANSWERS[type], scorer(graders, type)
    reply = thought.replace("@", answer)
    unsure = score(trajectory := cut_off(reply, answer))
    assert (unsure.value, "when_cut_off: grade" in unsure.note) == (0, True)
    assert scorer(graders, type, when_cut_off="grade")(trajectory).value == 1
    for closing in ("</think>", "assistantfinal"):
        assert score(cut_off(f"Well.{closing}{reply}", answer)).value == 1
    for field, value in (("reasoning", "Well."), ("reasoning_tokens", 3)):
        setattr((apart := cut_off(reply, answer)).turns[0], field, value)
        apart.turns[0].completion_tokens = 9
        assert score(apart).value == 1
    apart.turns[0].reasoning_tokens = 9  # so all of the text is reasoning
    assert score(apart).value == 0
    trajectory.stop_reason = StopReason.CONTEXT_OVERFLOW
    assert score(trajectory).value == 1


@pytest.mark.parametrize(
    ("type", "reply"),
    [
        ("choice", " C"),
        ("choice", "C) Oslo is the"),
        ("choice", "**C**\n\nThe reason is that"),
        ("choice", "答案是C。因为"),
        ("numeric", "14\n\nThis is since"),
        ("numeric", "The final answer is 14. She has"),
        ("math", "$\\boxed{14}$, which we"),
        ("exact", "Oslo"),
        ("numeric", "Two weeks. The answer is 14.\n\nQuestion: How many days have 3"),
    ],
)
def test_one_that_starts_with_its_answer_or_runs_on_is_read(graders, type, reply):
    trajectory = cut_off(reply, ANSWERS[type])
    assert scorer(graders, type)(trajectory).value == 1
    assert scorer(graders, type, when_cut_off="zero")(trajectory).value == 0


@pytest.mark.parametrize("type", ["numeric", "math"])
@pytest.mark.parametrize("opening", ["Yes, let me think.", "A. First", "2.\nHmm.", "Answer: 7? Hmm, no."])
def test_an_opening_that_looks_like_an_answer_does_not_let_a_later_guess_count(graders, type, opening):
    trajectory = cut_off(f"{opening} So the answer is 18.\nLet me check this again by", "18")
    assert scorer(graders, type, when_cut_off="grade")(trajectory).value == 1
    assert scorer(graders, type)(trajectory).value == 0


@pytest.mark.parametrize("when", ["auto", "zero"])
def test_one_that_is_not_read_is_not_compared(graders, monkeypatch, when):
    """A comparison can take seconds or crash, which would fail a rollout that must score 0."""
    grader = graders.config("numeric", when_cut_off=when).build(None)
    monkeypatch.setattr(grader, "mistake", lambda *_: pytest.fail("it was compared"))
    assert grader.score(cut_off(THOUGHTS[0].replace("@", "14"), "14")).value == 0


def test_an_agent_cannot_make_an_answer_of_it(graders):
    trajectory = cut_off("Okay, so two weeks have 14", 14)
    trajectory.output = "14"
    assert scorer(graders, "numeric")(trajectory).value == 0


@seed(11)
@settings(max_examples=60)
@given(st.sampled_from(THOUGHTS), st.integers(0, 80))
def test_wherever_reasoning_is_cut_it_earns_nothing(graders, thought, length):
    assert scorer(graders, "numeric")(cut_off(thought.replace("@", "14")[:length], 14)).value == 0


async def test_a_draft_of_code_in_reasoning_is_not_run():
    block = "```python\ndef double(x):\n    return 2 * x\n```\nThis works since"
    stub = {"prompt": "def double(x):\n", "entry_point": "double", "test": "def check(f): assert f(2) == 4"}
    async with started(type="code", sandbox="none") as grader:
        for reply, value in [
            (f"Okay, a first draft:\n{block}", 0),
            (f"Okay.</think>Here it is:\n{block}", 1),
            (block, 1),
            ("    return 2 * x\n\n# Another", 1),
        ]:
            assert (await grader.grade(cut_off(reply, **stub))).value == value, reply
