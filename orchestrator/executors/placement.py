"""Decides which worker plays which rollout. No I/O and no tasks: it calls back to start and to trim.

A seat is the right to keep one session open. A worker keeps its seats between rollouts, so sessions stay
warm, and one that is taken back counts against `max_sessions` until its session is closed.

A worker's death accuses all that it was playing. Those that meet a second death are played in ever smaller
company, so that only a rollout that was alone in its worker is ever blamed.
"""

import math
from collections import Counter, deque
from collections.abc import Callable

from orchestrator.telemetry.stats import Stage

# One death is more often a lost node or the kernel's choice than a task's doing.
SUSPECT_AFTER_LOSSES = 2
NARROWING = 8


class Post:
    """A worker that is ready."""

    def __init__(self) -> None:
        self.tickets: dict[int, Ticket] = {}
        self.suspects: set[Ticket] = set()


class Seats:
    """Of one session pool, over all workers."""

    def __init__(self, pool: int, most: int | None, stage: Stage) -> None:
        self.pool = pool
        self.stage = stage
        self.most = most or math.inf
        self.ceiling = math.inf
        """What the environment last proved able to hold."""
        self.growth = 0
        self.given = self.leaving = 0
        self.held: Counter[Post] = Counter()
        self.playing: Counter[Post] = Counter()
        self.trimmed: Counter[Post] = Counter()
        self.queue: deque[Ticket] = deque()

    @property
    def spare(self) -> bool:
        return self.given < self.ceiling and self.given + self.leaving < self.most


class Ticket:
    """One rollout, from when it is asked for until it ends."""

    __slots__ = ("blamed", "company", "losses", "number", "post", "seats", "waits_for")

    def __init__(self, number: int, seats: Seats, *, alone: bool = False) -> None:
        self.number = number
        self.seats = seats
        self.post: Post | None = None
        self.waits_for: str | None = None
        self.losses = self.blamed = 0
        self.company = 1 if alone else 0
        """For a suspect, the most rollouts that its worker may hold."""


class Placement:
    def __init__(
        self,
        seats: list[Seats],
        start: Callable[[Ticket, Post, bool], None],
        trim: Callable[[Post, int, int], None],
    ) -> None:
        self._seats = seats
        self._start = start
        self._trim = trim
        self._posts: list[Post] = []
        self._suspects: deque[Ticket] = deque()
        self._waiting = 0

    def join(self, post: Post) -> None:
        self._posts.append(post)
        self._admit()

    def close(self, post: Post) -> None:
        """Give it no more rollouts."""
        self._posts.remove(post)

    def leave(self, post: Post) -> list[Ticket]:
        """Its rollouts, which the caller submits again or fails. Its seats stay taken until `vacated`."""
        tickets = list(post.tickets.values())
        for ticket in tickets:
            self._lift(ticket)
            ticket.losses += 1
            ticket.blamed += len(tickets) == 1
            if ticket.losses >= SUSPECT_AFTER_LOSSES or ticket.company or ticket.blamed:
                ticket.company = math.ceil(len(tickets) / NARROWING)
        return tickets

    def vacated(self, post: Post) -> None:
        """The worker's process is gone, and its sessions with it."""
        for seats in self._seats:
            seats.given -= seats.held.pop(post, 0)
            seats.leaving -= seats.trimmed.pop(post, 0)
            seats.playing.pop(post, None)
        self._admit()

    def submit(self, ticket: Ticket, *, first: bool = False) -> None:
        seats = ticket.seats
        if not (self._waiting or ticket.company) and (post := self._best(seats, None)):
            self._place(ticket, post)
            return
        queue = self._suspects if ticket.company else seats.queue
        (queue.appendleft if first else queue.append)(ticket)
        limited = self._posts and not ticket.company and min(seats.most, seats.ceiling) < math.inf
        ticket.waits_for = "sessions" if limited else "workers"
        seats.stage.count_waiting(ticket.waits_for, 1)
        self._waiting += 1
        self._admit()

    def remove(self, ticket: Ticket) -> None:
        """Whether it is playing or waiting."""
        if ticket.post is not None:
            self._lift(ticket)
        else:
            self._stop_waiting(ticket)
        self._admit()

    def send_back(self, ticket: Ticket) -> None:
        self._lift(ticket)
        self.submit(ticket, first=True)

    def crowded(self, post: Post, seats: Seats, usable: int) -> None:
        if (surplus := seats.held[post] - usable) > 0:
            self._take_back(post, seats, surplus)
        seats.ceiling, seats.growth = seats.given, 0

    def trimmed(self, post: Post, seats: Seats, count: int) -> None:
        seats.trimmed[post] -= count
        seats.leaving -= count
        self._admit()

    def tick(self) -> None:
        """Ask a full environment for more, and make room for workers that came late."""
        for seats in self._seats:
            if self._waiting and seats.given >= seats.ceiling:
                seats.ceiling += seats.growth
                seats.growth = 2 * seats.growth or 1
            for post in self._posts:
                if seats.playing[post] <= (share := self._share(seats)) < seats.held[post]:
                    self._take_back(post, seats, seats.held[post] - int(share))
        self._admit()

    def _admit(self) -> None:
        if not self._waiting:
            return
        ward = self._admit_suspects()
        for seats in self._seats:
            while _head(seats.queue) and (post := self._best(seats, ward)):
                self._place(seats.queue.popleft(), post)

    def _admit_suspects(self) -> Post | None:
        """Returns the worker that is being emptied for the next one."""
        while ticket := _head(self._suspects):
            seats = ticket.seats
            able = [post for post in self._posts if seats.held[post] or seats.spare]
            if (ward := min(able, key=_load, default=None)) is None:
                return None
            room = min(other.company for other in (ticket, *ward.suspects))
            if _load(ward) >= room or not (seats.playing[ward] < seats.held[ward] or seats.spare):
                return ward
            self._place(self._suspects.popleft(), ward)
        return None

    def _best(self, seats: Seats, ward: Post | None) -> Post | None:
        best, least, spare, share = None, math.inf, seats.spare, self._share(seats)
        for post in self._posts:
            if len(post.tickets) < least and not post.suspects and post is not ward:
                playing = seats.playing[post]
                if playing < share and (spare or playing < seats.held[post]):
                    best, least = post, len(post.tickets)
        return best

    def _share(self, seats: Seats) -> float:
        return math.inf if seats.most == math.inf else math.ceil(seats.most / max(1, len(self._posts)))

    def _place(self, ticket: Ticket, post: Post) -> None:
        self._stop_waiting(ticket)
        seats, ticket.post = ticket.seats, post
        post.tickets[ticket.number] = ticket
        if ticket.company:
            post.suspects.add(ticket)
        if new_seat := seats.playing[post] >= seats.held[post]:
            seats.held[post] += 1
            seats.given += 1
        seats.playing[post] += 1
        self._start(ticket, post, new_seat)

    def _lift(self, ticket: Ticket) -> None:
        post, ticket.post = ticket.post, None
        assert post is not None
        del post.tickets[ticket.number]
        post.suspects.discard(ticket)
        ticket.seats.playing[post] -= 1

    def _stop_waiting(self, ticket: Ticket) -> None:
        if ticket.waits_for is not None:
            ticket.seats.stage.count_waiting(ticket.waits_for, -1)
            ticket.waits_for = None
            self._waiting -= 1

    def _take_back(self, post: Post, seats: Seats, count: int) -> None:
        seats.held[post] -= count
        seats.given -= count
        seats.trimmed[post] += count
        seats.leaving += count
        self._trim(post, seats.pool, count)


def _head(queue: deque[Ticket]) -> Ticket | None:
    while queue and queue[0].waits_for is None:  # removed while it waited
        queue.popleft()
    return queue[0] if queue else None


def _load(post: Post) -> int:
    return len(post.tickets)
