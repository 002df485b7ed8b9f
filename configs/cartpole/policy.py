"""A linear controller: push the cart to the side that the pole is falling to."""

from orchestrator import Reply


def balance(messages):
    position, velocity, angle, spin = messages[-1]["data"]
    return Reply(action=int(0.1 * position + 0.5 * velocity + 10 * angle + 2 * spin > 0))
