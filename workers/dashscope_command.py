"""The flags of `rollout-worker dashscope`."""


def dashscope() -> None:
    raise NotImplementedError
