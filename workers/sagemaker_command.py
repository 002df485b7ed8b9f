"""The flags of `rollout-worker sagemaker`."""


def sagemaker() -> None:
    raise NotImplementedError
