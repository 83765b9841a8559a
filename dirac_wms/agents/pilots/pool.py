"""A batch CE's pilots, and the rules for adding and cancelling them. It does no I/O."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from dirac_wms.agents.backoff import Backoff
from dirac_wms.agents.batch.base import Load, State, Status
from dirac_wms.agents.batch.largest_node import set_by_site
from dirac_wms.agents.batch.stuck import (
    STUCK_SECONDS,
    delay,
    has_no_turn,
    note_overtaking,
    obstacle,
    overdue_at,
    spares_for,
)
from dirac_wms.agents.batch.throttle import QueueRoom, Rate, queue_room
from dirac_wms.agents.pilot_files import PLAIN, Start
from dirac_wms.agents.pilots.refused_sizes import RefusedSizes
from dirac_wms.agents.settings import CeSettings
from dirac_wms.agents.state import PilotEntry
from dirac_wms.core.pilot_sizes import ResourceMinutes, Size, wall_within

log = logging.getLogger(__name__)

# The server soon stops counting a pilot that has no batch id, so few may wait for their turn.
_MOST_UNSENT = 16
# With this many stuck and none that only waits its turn, more would be stuck too.
_STUCK_TO_BLAME_THE_CE = 3
# Failed validations on this many nodes, with no pass between them, are the CE's fault and not the nodes'.
_NODES_TO_BLAME_THE_CE = 3
# A large pilot may wait for days, so after a failure the others wait only this long for its call.
_LARGE_TRIAL_SECONDS = 120
# And only this long for a place in a queue that such pilots have filled.
_LARGE_WAIT_SECONDS = 600
# Each may have added one pilot to a full queue.
_MOST_FULL_SIZES = 20
# The server takes no longer list of sizes.
_MOST_ADVERTISED = 100
_UNANSWERED = "It hasn't answered yet"


@dataclass(slots=True)
class PooledPilot:
    pilot: PilotEntry
    wave: int  # how many pauses there had been when it was made
    state: State | None = None  # None until it is submitted, and ENDED until the server knows that
    called: bool = False
    unwanted: bool = False
    replaced: bool = False  # cancelled because it was stuck
    cut_off: bool = False  # a person's SSH connection dropped during its submission
    answered: bool = False  # whether `called` is the server's word
    wall: int = 0  # the seconds that it asks for; unknown if it was adopted
    made_at: float = -math.inf
    waits: str = ""  # the system's words for why it is queued
    stuck_as: str = ""  # why waiting won't help
    stuck_since: float = math.inf
    overdue_as: str = ""  # why waiting may not help, though the system doesn't say so
    cancel_at: float = -math.inf  # once it is unwanted
    cancel_reason: str = "which was no longer needed"
    # While it is MISSING: how it would have ended, and whether the server has had it running since.
    absence: str = ""
    outlived: bool = False
    released: bool = False  # the server doesn't have it running either
    start: Start = PLAIN
    # If it has failed its validation: the node, and why.
    invalid_on: str = ""
    invalid_reason: str = ""

    @property
    def is_sent(self) -> bool:
        return self.state not in (None, State.ENDED)

    @property
    def is_queued(self) -> bool:
        """An unknown state counts, to be safe."""
        return not self.called and self.state not in (State.RUNNING, State.ENDED)

    @property
    def is_overdue(self) -> bool:
        return bool(self.overdue_as) and self.state is State.QUEUED and not (self.called or self.unwanted)

    @property
    def is_gone(self) -> bool:
        """From the batch system's listing."""
        return self.state in (State.ENDED, State.MISSING)


class PilotPool:
    """After pilots die at their start it pauses, and then allows one at a time until one of them calls.

    A size above the default that is refused, is stuck or dies has a pause of its own, and holds up no other.
    An overdue pilot keeps its place, and spare ones may queue beside it.
    """

    def __init__(
        self, settings: CeSettings, clock: Callable[[], float], calendar: Callable[[], float]
    ) -> None:
        self.members: dict[str, PooledPilot] = {}
        self.fault = _UNANSWERED
        self.wall = 0  # the most seconds that the next pilot would ask for
        self.resource_minutes: ResourceMinutes = ()
        self._settings = settings
        self._clock = clock
        self._calendar = calendar
        # By size, when the newest pilot that has started was submitted.
        self._newest_started: dict[Size | None, float] = {}
        self._load = Load(0, 0)
        self._rate = Rate(settings, clock)
        self._backoff = Backoff(clock)
        self._wave = 0
        self._last_death = ""
        self._invalid_nodes: set[str] = set()
        self._surplus_since: dict[Size | None, float] = {}
        self._default_size = Size().replacing(set_by_site(settings))
        self._refused = RefusedSizes(clock)

    @property
    def pause_seconds(self) -> float:
        """Until time alone may make room."""
        return max(self._backoff.pause_seconds, self._rate.wait_seconds())

    @property
    def load(self) -> Load:
        """The last reading, and the pilots that have been made since."""
        return self._load

    def wall_for(self, size: Size | None) -> int:
        return wall_within(self.resource_minutes, size or self._default_size, self.wall)

    def room_for(self, size: Size | None) -> int:
        if size in self.refused_sizes() or size in self.full_sizes():
            return 0
        return min(self.room().jobs, 1) if size in self._refused.dying else self.room().jobs

    def full_at(self) -> int:
        """`max_pilots`, if nothing else keeps the next pilot back. An idle one may then make way."""
        most = self._settings.max_pilots
        return most if len(self.members) >= most and self.room(leaving=len(self.members)).jobs else 0

    def room(self, leaving: int = 0) -> QueueRoom:
        """As it would be without so many of the running pilots."""
        members = self.members.values()
        if self.fault:
            return QueueRoom(0, self.fault)
        if self._backoff.pause_seconds:
            return QueueRoom(0, f"It is paused because a pilot failed: {self._last_death}")
        if any(each.is_gone and not each.called and not each.unwanted for each in members):
            return QueueRoom(0, "It is asking whether a pilot that ended had ever started")
        if any(each.is_sent and not each.is_gone and not each.pilot.record.batch_id for each in members):
            return QueueRoom(0, "It is looking for a pilot whose submission got no clear answer")
        stuck = self.stuck()
        large = sum(bool(self._large_size(each)) for each in stuck)
        if len(stuck) - large >= max(sum(each.is_queued for each in members) - large, _STUCK_TO_BLAME_THE_CE):
            return QueueRoom(0, self.warning())
        limits = [
            *([QueueRoom(1, "")] if self._filling_sizes() else self._queue_limits(leaving)),
            self._rate.room(),
            QueueRoom(_MOST_UNSENT - len(self.unsent()), "It is busy submitting"),
        ]
        if self._backoff.failures:
            trials = [each for each in members if self._is_on_trial(each)]
            on_trial = len(trials) - sum(self._spares_for(trials).values())
            limits.insert(
                0, QueueRoom(1 - on_trial, f"It is trying one pilot after a failure: {self._last_death}")
            )
        tightest = min(limits, key=lambda limit: max(0, limit.jobs))
        return QueueRoom(max(0, tightest.jobs), tightest.reason)

    def _queue_limits(self, leaving: int = 0) -> list[QueueRoom]:
        settings = self._settings
        queued = sum(each.is_queued for each in self.members.values()) - sum(self.spares().values())
        staying = len(self.members) - leaving
        return [
            QueueRoom(settings.max_pilots - staying, "It has as many pilots as max_pilots allows"),
            QueueRoom(
                settings.max_queued_pilots - queued, "It has as many queued as max_queued_pilots allows"
            ),
            self.ratio_room(self._load),
        ]

    def ratio_room(self, load: Load) -> QueueRoom:
        ratio, counted = self._settings.max_queued_ratio, max(0, load.queued - sum(self.spares().values()))
        return QueueRoom(
            queue_room(Load(counted, load.total_cpus), ratio).jobs, queue_room(load, ratio).reason
        )

    def spares(self) -> dict[Size | None, int]:
        """By size, how many pilots may queue beyond the jobs' need and the limits on the queue."""
        return self._spares_for(self.members.values())

    def _spares_for(self, members: Iterable[PooledPilot]) -> dict[Size | None, int]:
        overdue = defaultdict(list)
        for each in members:
            if each.is_overdue:
                overdue[each.pilot.record.size].append(each.pilot.record)
        now = self._calendar()
        return {size: spares_for(overdue[size], now) for size in list(overdue)[:_MOST_ADVERTISED]}

    def full_sizes(self) -> list[Size]:
        """Those that get no more pilots for now, though the jobs may count on the ones that they have."""
        tried = [each for each in self.members.values() if not (each.called or each.unwanted)]
        trials = Counter(each.pilot.record.size for each in tried)
        trials.subtract(self._spares_for(tried))
        dying = [size for size in self._refused.dying if trials[size] or self._refused.is_paused(size)]
        return list(dict.fromkeys((*self._filling_sizes(), *dying)))[:_MOST_ADVERTISED]

    def _filling_sizes(self) -> list[Size]:
        """The large sizes that have filled the queue and don't start. One pilot of another may pass them."""
        settings = self._settings
        if len(self.members) >= settings.max_pilots or all(each.jobs > 0 for each in self._queue_limits()):
            return []
        queued = [each for each in self.members.values() if each.is_queued]
        long_ago = self._clock() - _LARGE_WAIT_SECONDS
        slow = (each for each in queued if each.state is State.QUEUED and each.made_at <= long_ago)
        sizes = list(dict.fromkeys(filter(None, map(self._large_size, slow))))
        others = Load(max(0, self._load.queued - len(queued)), self._load.total_cpus)
        are_alone = all(each.pilot.record.size in sizes for each in queued)
        has_place = are_alone and queue_room(others, settings.max_queued_ratio).jobs
        return sizes if has_place and len(sizes) <= _MOST_FULL_SIZES else []

    def _is_on_trial(self, member: PooledPilot) -> bool:
        is_slow = member.is_queued and self._clock() >= member.made_at + _LARGE_TRIAL_SECONDS
        if is_slow and self._large_size(member):
            return False
        return member.wave == self._wave and not member.pilot.record.cancelled

    def _large_size(self, member: PooledPilot) -> Size | None:
        """None if it asks for no more than every pilot does."""
        size = member.pilot.record.size
        return None if size == self._default_size else size

    def refused_sizes(self) -> dict[Size, str]:
        """With the reasons. A size is stuck if all of its queued pilots are."""
        queued = defaultdict(list)
        for each in self.members.values():
            if (
                each.state is State.QUEUED
                and not (each.called or each.unwanted)
                and (size := self._large_size(each))
            ):
                queued[size].append(each)
        stuck = {
            size: members[0].stuck_as
            for size, members in queued.items()
            # One that asks for too long a time is about to be replaced.
            if all(each.stuck_as and each.wall <= self.wall_for(size) for each in members)
        }
        return self._refused.reasons(stuck, queued)

    def blame_size(self, member: PooledPilot, words: str, died: bool = False) -> bool:
        """For a pilot that won't start, or that `died`. False if the fault must be the whole CE's."""
        if not (size := self._large_size(member)):
            return False
        log.warning("%s: pausing pilots of %s: %s", member.pilot.record.ce, size, words)
        self._refused.add(size, words, died)
        member.unwanted = True
        return True

    def stuck(self) -> list[PooledPilot]:
        return [each for each in self.members.values() if self._is_stuck(each)]

    def warning(self) -> str:
        """Why pilots don't start, if some are stuck or overdue."""
        if not (stuck := self.stuck()):
            return self._overdue_warning()
        others = f", nor can {len(stuck) - 1} more" if len(stuck) > 1 else ""
        return f"Pilot {stuck[-1].pilot.record.id} can't start{others}: {stuck[-1].stuck_as}"

    def _overdue_warning(self) -> str:
        if not (overdue := [each for each in self.members.values() if each.is_overdue]):
            return ""
        oldest = min(overdue, key=lambda each: each.pilot.record.id)
        others = f", like {len(overdue) - 1} more" if len(overdue) > 1 else ""
        return f"Pilot {oldest.pilot.record.id} is overdue{others}: {oldest.overdue_as}"

    def unsent(self) -> list[PooledPilot]:
        return [each for each in self.members.values() if each.state is None]

    def add(self, pilot: PilotEntry, start: Start, wall: int) -> None:
        self.members[pilot.record.name] = PooledPilot(
            pilot, self._wave, wall=wall, made_at=self._clock(), start=start
        )
        self._rate.spend()
        self._load = Load(self._load.queued + 1, self._load.total_cpus)

    def adopt(self, pilot: PilotEntry, unwanted: bool) -> None:
        self.members[pilot.record.name] = PooledPilot(pilot, self._wave, State.UNKNOWN, unwanted=unwanted)

    def measured(self, load: Load) -> None:
        self._load = Load(load.queued + len(self.unsent()), load.total_cpus)

    def listed(self, member: PooledPilot, status: Status) -> bool:
        """What a poll that worked says of a pilot that hasn't ended. True if its record is to be saved."""
        member.waits = status.reason[:200] if status.state is State.QUEUED else ""
        member.stuck_as = obstacle(status)
        member.stuck_since = min(member.stuck_since, self._clock()) if member.stuck_as else math.inf
        member.overdue_as = ""
        if status.state is not State.QUEUED or member.stuck_as or member.called:
            return False
        record, now, started = member.pilot.record, self._calendar(), self._newest_started
        changed = note_overtaking(record, max(started.values(), default=0), started.get(record.size, 0), now)
        if now >= overdue_at(record):
            member.overdue_as = delay(record, record.size or self._default_size, member.waits, now)
        return changed

    def note_surplus(self, counts: Mapping[Size | None, int]) -> bool:
        """Marks the newest queued pilots of each size as unwanted, and says whether there were any.

        A surplus must last a whole cycle, since a place in a queue is lost for good.
        """
        if self.fault == _UNANSWERED:
            return False  # the server has yet to hear of the spares among adopted pilots
        now = self._clock()
        self._surplus_since = {size: self._surplus_since.get(size, now) for size in counts if counts[size]}
        due = [
            size for size, since in self._surplus_since.items() if now - since >= self._settings.poll_seconds
        ]
        return any([self._mark_surplus(size, counts[size]) for size in due])  # noqa: C419

    def _mark_surplus(self, size: Size | None, count: int) -> bool:
        waiting = [
            each for each in self.members.values() if each.is_queued and each.pilot.record.size == size
        ]
        count -= sum(each.unwanted and not each.pilot.record.cancelled for each in waiting)
        idle = [
            each
            for each in waiting
            if not each.unwanted and (each.state is State.QUEUED or self._is_stuck(each))
        ]
        idle.sort(key=lambda each: -each.pilot.record.id)
        # The spare ones go last, since all of the older ones may be unable to start.
        spares = self.spares().get(size, 0)
        chosen = (idle[spares:] + idle[:spares])[: max(0, count)]
        for each in chosen:
            each.unwanted = True
        if chosen:
            del self._surplus_since[size]
        return bool(chosen)

    def heard(self, member: PooledPilot, final: bool, called: bool) -> None:
        """What the server says of a pilot. `final` is for the answer to the news of its end."""
        record = member.pilot.record
        if called and not member.called:
            self._first_call(member, final)
        member.called |= called
        member.answered = True
        if not final:
            # Decided here, since the server has only just said that it never called.
            if self._is_stuck(member):
                self._consider_replacing(member)
            elif member.is_overdue and not self.fault and has_no_turn(record, self._calendar()):
                member.unwanted = member.replaced = True
                member.cancel_reason = f"which a fresh one of its size had passed: {member.overdue_as}"
                log.warning("%s: replacing pilot %d, %s", record.ce, record.id, member.cancel_reason)
            return
        del self.members[record.name]
        if member.called or member.unwanted:
            log.info("%s: pilot %d ended: %s", record.ce, record.id, record.ended)
        elif not self.blame_size(member, f"the last one never called. {record.ended}", died=True):
            self._fail(member, record.ended)

    def _consider_replacing(self, member: PooledPilot) -> None:
        record = member.pilot.record
        if member.state is State.QUEUED and (wall := self.wall_for(record.size)) < member.wall:
            # The next asks for less, so there is nothing to wait or pause for.
            member.cancel_reason = f"which asked for {member.wall} s where {wall} s are allowed"
            member.replaced = True
        elif self._clock() - member.stuck_since >= STUCK_SECONDS:
            member.cancel_reason = f"which couldn't start for {STUCK_SECONDS} s"
            if not self.blame_size(member, member.stuck_as):
                self._fail(member, member.stuck_as)
                member.replaced = True
        elif self._is_in_the_way(member):
            member.cancel_reason = "which couldn't start, and had a place that others need"
            self.blame_size(member, member.stuck_as)
        else:
            return
        member.unwanted = True
        member.cancel_reason += f": {member.stuck_as}"
        log.warning("%s: replacing pilot %d, %s", record.ce, record.id, member.cancel_reason)

    def _is_in_the_way(self, member: PooledPilot) -> bool:
        if member.state is not State.QUEUED or not self._large_size(member):
            return False
        return any(limit.jobs <= 0 for limit in self._queue_limits())

    def _first_call(self, member: PooledPilot, has_ended: bool) -> None:
        """A pilot that holds a bad node's slot is no reason to pause: the next must get past that node."""
        record = member.pilot.record
        self._newest_started[record.size] = max(record.queued_at, self._newest_started.get(record.size, 0))
        if record.size:
            self._refused.forget(record.size)
        if member.invalid_reason:
            log.warning(
                "%s: pilot %d on %s: %s", record.ce, record.id, member.invalid_on, member.invalid_reason
            )
            self._invalid_nodes.add(member.invalid_on)
            if has_ended or len(self._invalid_nodes) >= _NODES_TO_BLAME_THE_CE:
                self._fail(member, member.invalid_reason)
                return
        else:
            self._invalid_nodes.clear()
        if member.wave == self._wave and self._backoff.failures:
            log.info("%s: pilot %d has started, so submission resumes", record.ce, record.id)
            self._backoff.reset()

    def _fail(self, member: PooledPilot, cause: str) -> None:
        # Pilots that were made before the last pause share its cause, and don't lengthen it.
        if member.wave == self._wave:
            self._wave += 1
            self._last_death = cause
            pause, record = self._backoff.fail(), member.pilot.record
            log.warning("%s: pilot %d failed; pausing %.0f s: %s", record.ce, record.id, pause, cause)

    def _is_stuck(self, member: PooledPilot) -> bool:
        """And can be cancelled. An adopted pilot's state is unknown too, but it may be at work."""
        if self.fault or member.called or member.unwanted or member.is_gone:
            return False
        return member.answered and bool(member.stuck_as and member.pilot.record.batch_id)
