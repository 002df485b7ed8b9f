import re

from orchestrator import Score, Trajectory


def closeness(trajectory: Trajectory) -> Score:
    """1 for the right number, and less the further off it is."""
    numbers = re.findall(r"-?\d{1,18}", trajectory.completion)
    if not numbers:
        return Score(0.0, note="no number in the reply")
    distance = abs(int(numbers[-1]) - trajectory.task.answer)
    return Score(1 / (1 + distance), metrics={"exact": float(distance == 0)})


def agreement(trajectories: list[Trajectory]) -> list[float]:
    """For each rollout, the share of its group that gave the same reply."""
    replies = [trajectory.completion for trajectory in trajectories]
    return [replies.count(reply) / len(replies) for reply in replies]
