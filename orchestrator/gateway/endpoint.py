"""One attempt's access to the policy: its key, and the calls that it has under way."""

import asyncio
import contextvars
import secrets
from collections import Counter
from dataclasses import dataclass

from orchestrator.errors import Fault, Replay, as_fault
from orchestrator.gateway.reading import RequestReader
from orchestrator.policies.apis.base import ClientRequest
from orchestrator.recording.agent_recorder import AgentRecorder, EpisodeOver
from orchestrator.types import Message, Reply
from orchestrator.util.concurrency import cancel_all

# After a limit an agent may still work out its reward, unless all that it does is ask again.
_MOST_REPEATS = 3
_MOST_REFUSALS = 32


@dataclass(eq=False, slots=True)
class Call:
    """One sample. It goes on when its client hangs up, so that the client's retry can take it over."""

    body: bytes
    messages: list[Message]
    result: asyncio.Task[Reply | EpisodeOver | Fault]
    answers_before: int
    """How many of the agent's requests had been answered when it began."""
    clients: int = 0
    timed_out: bool = False


def abandoned() -> Replay:
    return Replay(
        "the agent did not wait for the model's reply. If its client timed out, give that a longer "
        "timeout: a call is held through retries and pauses.",
        kind="abandoned_call",
    )


class Endpoint:
    """Passes an agent's requests to its recorder, each of them once, however often the client sends it."""

    def __init__(self, recorder: AgentRecorder, origin: str) -> None:
        self.recorder = recorder
        self.id = secrets.token_hex(8)
        self.url = f"{origin}/r/{self.id}/v1"
        self.key = f"sk-rollout-{secrets.token_hex(16)}"
        self.reader = RequestReader()
        self.changed = asyncio.Event()
        """Set when a call begins or ends."""
        self.in_flight = 0
        self.unanswered: Fault | None = None
        """Why the latest request has had no reply. An agent that ends now did not get the model's answer."""
        self.wrongly_keyed: set[int] = set()
        """Hashes of the requests that came with a wrong key, and have not been answered since."""
        self.keeps_asking = False
        """Whether the agent goes on calling although the episode has ended."""
        self.closed = False
        self._answers = 0
        self._undelivered: list[Call] = []
        self._last_delivered: Call | None = None
        self._refusals: Counter[int] = Counter()
        self._context = contextvars.copy_context()  # the rollout's, for logs

    @property
    def last_reply_was_cut_off(self) -> bool:
        reply = self._last_delivered and self._last_delivered.result.result()
        return isinstance(reply, Reply) and reply.stop is not None and self.unanswered is None

    @property
    def has_timed_out(self) -> bool:
        """Whether the agent gave up waiting for a reply, and did not ask for it again."""
        return any(call.timed_out for call in self._undelivered)

    @property
    def last_seen_text(self) -> str | None:
        """Of the last reply that the agent got, if the model has also made replies that it never got."""
        reply = self._undelivered and self._last_delivered and self._last_delivered.result.result()
        return reply.text if isinstance(reply, Reply) else None

    def earlier_call(self, body: bytes, *, is_retry: bool) -> Call | None:
        """The call that this request repeats. An equal body alone may be meant as a second sample."""
        equal = [call for call in self._undelivered if call.body == body]
        if unattended := next((call for call in equal if not call.clients), None):
            return unattended
        if not is_retry:
            return None
        # We may not have noticed yet that the client hung up, or have answered just as it did.
        last = self._last_delivered
        return equal[0] if equal else last if last and last.body == body else None

    def begin(self, request: ClientRequest, body: bytes) -> Call:
        sampling = asyncio.create_task(self._sample(request), context=self._context.copy())
        self._undelivered.append(call := Call(body, request.messages, sampling, self._answers))
        self.unanswered = abandoned()
        self.in_flight += 1
        self.changed.set()
        return call

    def hung_up(self, call: Call) -> None:
        """An agent that has had another reply meanwhile may just have taken the first of several."""
        call.timed_out = call.answers_before == self._answers

    def delivered(self, call: Call) -> None:
        if call in self._undelivered:
            self._undelivered.remove(call)
        self._answers += 1
        if self.wrongly_keyed:
            self.wrongly_keyed.discard(hash(call.body))
        for other in self._undelivered:  # a retry may differ in its model's name or its ids
            other.timed_out = other.timed_out and other.messages != call.messages
        self.unanswered = None
        if isinstance(call.result.result(), Reply):
            self._last_delivered = call
        else:
            self._refusals[digest := hash(call.body)] += 1
            if self._refusals[digest] > _MOST_REPEATS or self._refusals.total() > _MOST_REFUSALS:
                self.keeps_asking = True
                self.changed.set()

    async def aclose(self) -> None:
        self.closed = True
        if self.in_flight:
            await cancel_all(*(call.result for call in self._undelivered))

    async def _sample(self, request: ClientRequest) -> Reply | EpisodeOver | Fault:
        try:
            return await self.recorder.call(request.messages, request.tools, request.options)
        except (EpisodeOver, Fault) as refusal:
            return refusal
        except Exception as error:  # a request that nobody foresaw must not end other rollouts
            return self.recorder.fail(as_fault(error))
        finally:
            self.in_flight -= 1
            self.changed.set()
