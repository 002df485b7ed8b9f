import pytest

from orchestrator.dashscope.package import hides_failed_sub_rewards
from support import ROOT

PART = "@sub_reward_func('a')\n async def a(self, given): ..."


@pytest.mark.parametrize(
    ("base", "body", "hides"),
    [
        ("AbstractRewardProcessor", PART, True),
        ("rl.AbstractRewardProcessor", PART, True),
        ("AbstractRewardProcessor", f"{PART}\n @rl.aggregate_func\n def total(self, parts): ...", False),
        ("AbstractRewardProcessor", "def process(self, given): ...", False),
        ("Mine", PART, False),
    ],
)
def test_sub_rewards_need_an_aggregator(tmp_path, base, body, hides):
    (tmp_path / "code.py").write_text(f"class Marker({base}):\n {body}\n")
    assert hides_failed_sub_rewards(tmp_path, "code.Marker") == hides


def test_the_example_has_one():
    assert not hides_failed_sub_rewards(ROOT / "configs/dashscope-local", "functions.Marker")
