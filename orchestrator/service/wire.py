"""What the service and its client send each other. The routes and the OpenAPI document are made from this."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from orchestrator.telemetry.in_flight import WorkInFlight
from orchestrator.training_types import Batch, Group, Replica

MAX_BODY_BYTES = 32 * 2**20
FRAMES = "application/vnd.rollout.frames"
"""A caller that accepts this type gets a batch as `batch_frames.py` writes it."""
WAIT_S = 20.0
"""How long a connection stays silent by default: below the idle timeout of common proxies."""
MAX_WAIT_S = 3600
READY_TASK = "$task"
"""The only key of a row that holds a whole `Task`, whose columns need no mapping."""

Rows = Annotated[list[dict[str, Any]], Meta(description="Rows, as the job's task file would have them.")]
Version = Annotated[int, Meta(ge=0, le=2**53)]
Count = Annotated[int, Meta(ge=1)]
Sampling = Annotated[
    dict[str, Any], Meta(description="Overrides the policy's, for the groups that this starts.")
]


class Request(Struct, kw_only=True, forbid_unknown_fields=True):
    pass


class Collect(Request, kw_only=True):
    """Give either `groups` or `tasks`. The same `step` gives the same batch again."""

    step: str | int
    policy_version: Version
    groups: Count | None = None
    tasks: Rows | None = None
    variant: str | None = None
    rollouts_per_task: Count | None = None
    sampling: Sampling | None = None
    counted_by: Annotated[
        Annotated[str, Meta(max_length=64)] | None,
        Meta(description="Names a caller whose `step` is only a count, which another caller may repeat."),
    ] = None


class Finish(Request):
    pass


class Heartbeat(Request):
    """A caller that gives `counted_by` sends this every second, or another may take its place."""

    counted_by: Annotated[str, Meta(max_length=64)]
    first_step: str | None = None
    closing: bool = False


class Evaluate(Request, kw_only=True):
    """Without `tasks`, those of the variant."""

    policy_version: Version
    variant: str | None = None
    tasks: Rows | None = None
    sampling: Sampling | None = None


class Rewind(Request, kw_only=True):
    """`step` is the first to be made anew, for a checkpoint between two batches of one version."""

    policy_version: Version
    step: str | int | None = None


class Submit(Request, kw_only=True):
    key: str | int
    tasks: Rows
    variant: str | None = None
    rollouts_per_task: Count | None = None


class Key(Request):
    key: str | int


class Stream(Request):
    """`skip` lists the indexes of groups that the caller already has."""

    key: str | int
    skip: list[int] = []


class Look(Request):
    pass


class Cancel(Request):
    rollout_id: str


class SetVersion(Request):
    policy_version: Version


class Pause(Request):
    """`counted_by` is as in a `Collect`. A pause at the server ends when that caller has restarted."""

    counted_by: Annotated[str, Meta(max_length=64)] | None = None


class Resume(Request):
    policy_version: Version | None = None


class ListReplicas(Request):
    pass


class ReplicaUrl(Request):
    url: Annotated[str, Meta(max_length=2048)]


class AddReplica(ReplicaUrl):
    """`policy_version` is that of the weights which the replica has."""

    policy_version: Version | None = None
    variant: str | None = None


class Replicas(Struct):
    replicas: list[Replica]


class Submitted(Struct):
    """`new` is false if the same tasks were already submitted under this key."""

    new: bool


class Withdrawn(Struct):
    """The number of groups that were not finished."""

    groups: int


class Cancelled(Struct):
    """False if the rollout was not under way."""

    cancelled: bool


class Pending(Struct):
    """The work goes on. Send the same request again."""

    pending: bool


class Problem(Struct, omit_defaults=True):
    message: str
    kind: str | None = None


class Refusal(Struct):
    error: Problem


class PolicyServers(Struct):
    """How many a variant's `base_url` lists, and the temperature that the job sends them, if any."""

    count: int
    temperature: Any


class Health(Struct, omit_defaults=True):
    """A caller without the token gets only `status`. `backlog` counts unfinished rollouts."""

    status: Literal["ok", "paused", "stopped", "draining"]
    policy_version: int | None = None
    backlog: int | None = None
    error: Problem | None = None
    group_graded: list[str] = []
    """The variants that have a group grader."""
    servers: dict[str, PolicyServers] = {}
    """By variant, for the policies that have a `base_url`."""


class Finished(Struct, tag="group"):
    """A group, with its place in the submission."""

    index: int
    group: Group


class Ended(Struct, tag="end"):
    """The last line of a whole stream."""


class Broken(Struct, tag="error"):
    """The last line of a stream that cannot go on. `status` is what a new request would have been given."""

    status: int
    error: Problem


Line = Finished | Ended | Broken


class Route(NamedTuple):
    request: type[Request]
    response: Any
    summary: str
    waits: bool = False
    """Whether it answers 202 once `wait_s` has passed."""


ROUTES = {
    "collect": Route(Collect, Batch, "Run one training phase", waits=True),
    "evaluate": Route(Evaluate, Batch, "Play a set of tasks without sending feedback", waits=True),
    "rewind": Route(Rewind, Health, "Go back to a checkpoint, and abandon what came after it"),
    "submit": Route(Submit, Submitted, "Record tasks and start them"),
    "result": Route(Key, Batch, "Wait for a submission", waits=True),
    "stream": Route(Stream, Line, "Get each group of a submission as it finishes"),
    "withdraw": Route(Key, Withdrawn, "Cancel what is unfinished of a submission"),
    "in_flight": Route(Look, WorkInFlight, "See the oldest rollouts in flight, and what each waits for"),
    "cancel": Route(Cancel, Cancelled, "Cancel one rollout that is under way"),
    "set_version": Route(SetVersion, Health, "State the version of the policy's weights"),
    "pause": Route(Pause, Health, "Stop generation, so that the weights can be changed", waits=True),
    "resume": Route(Resume, Health, "Let model calls go on"),
    "replicas": Route(ListReplicas, Replicas, "List the policy's servers"),
    "add_replica": Route(AddReplica, Replicas, "Send calls to a new, drained or stale replica"),
    "drain_replica": Route(ReplicaUrl, Replicas, "Send a replica no more calls, and wait for it", waits=True),
    "remove_replica": Route(ReplicaUrl, Replicas, "Drain a replica, and forget it", waits=True),
    "finish": Route(Finish, Health, "Say that the training has run to its end"),
    "heartbeat": Route(Heartbeat, Health, "Say that a caller with default steps is still running"),
}
"""Each is a POST to /v1/NAME, and is safe to send again."""

REFUSALS = {
    400: "The request cannot be used.",
    401: "The token is missing or wrong.",
    403: "The server has no token, and was not called as localhost.",
    404: "Nothing is known under this key.",
    409: "The key or step was used for something else.",
    413: "The body is too large.",
    424: "A fault stopped the run. Nothing is lost, and the next call starts it again.",
    429: "Too much is unfinished. Send it again after Retry-After.",
    500: "The server has a bug.",
    503: "The server is shutting down. Send it again once it is back.",
}
