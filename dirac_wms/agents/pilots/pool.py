"""A batch CE's pilots, and the rules for adding and cancelling them. It does no I/O."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from dirac_wms.agents.backoff import Backoff
from dirac_wms.agents.batch.base import Load, State, Status
from dirac_wms.agents.batch.stuck import STUCK_SECONDS, obstacle
from dirac_wms.agents.batch.throttle import QueueRoom, Rate, queue_room
from dirac_wms.agents.pilot_files import PLAIN, Start
from dirac_wms.agents.settings import CeSettings
from dirac_wms.agents.state import PilotEntry

log = logging.getLogger(__name__)

# The server soon stops counting a pilot that has no batch id, so few may wait for their turn.
_MOST_UNSENT = 16
# With this many stuck and none that only waits its turn, more would be stuck too.
_STUCK_TO_BLAME_THE_CE = 3
# Failed validations on this many nodes, with no pass between them, are the CE's fault and not the nodes'.
_NODES_TO_BLAME_THE_CE = 3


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
    waits: str = ""  # the system's words for why it is queued
    stuck_as: str = ""  # why waiting won't help
    stuck_since: float = math.inf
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
    def is_gone(self) -> bool:
        """From the batch system's listing."""
        return self.state in (State.ENDED, State.MISSING)


class PilotPool:
    """After pilots die at their start it pauses, and then allows one at a time until one of them calls."""

    def __init__(self, settings: CeSettings, clock: Callable[[], float]) -> None:
        self.members: dict[str, PooledPilot] = {}
        self.fault = "It hasn't answered yet"
        self.wall = 0  # the seconds that the next pilot would ask for
        self._settings = settings
        self._clock = clock
        self._load = Load(0, 0)
        self._rate = Rate(settings, clock)
        self._backoff = Backoff(clock)
        self._wave = 0
        self._last_death = ""
        self._invalid_nodes: set[str] = set()
        self._surplus_since = math.inf

    @property
    def pause_seconds(self) -> float:
        """Until time alone may make room."""
        return max(self._backoff.pause_seconds, self._rate.wait_seconds())

    @property
    def load(self) -> Load:
        """The last reading, and the pilots that have been made since."""
        return self._load

    def room(self) -> QueueRoom:
        members, settings = self.members.values(), self._settings
        if self.fault:
            return QueueRoom(0, self.fault)
        if self._backoff.pause_seconds:
            return QueueRoom(0, f"It is paused because a pilot failed: {self._last_death}")
        if any(each.is_gone and not each.called and not each.unwanted for each in members):
            return QueueRoom(0, "It is asking whether a pilot that ended had ever started")
        if any(each.is_sent and not each.is_gone and not each.pilot.record.batch_id for each in members):
            return QueueRoom(0, "It is looking for a pilot whose submission got no clear answer")
        queued = sum(each.is_queued for each in members)
        if len(self.stuck()) >= max(queued, _STUCK_TO_BLAME_THE_CE):
            return QueueRoom(0, self.warning())
        limits = [
            QueueRoom(settings.max_pilots - len(members), "It has as many pilots as max_pilots allows"),
            QueueRoom(
                settings.max_queued_pilots - queued, "It has as many queued as max_queued_pilots allows"
            ),
            queue_room(self._load, settings.max_queued_ratio),
            self._rate.room(),
            QueueRoom(_MOST_UNSENT - len(self.unsent()), "It is busy submitting"),
        ]
        if self._backoff.failures:
            on_trial = sum(each.wave == self._wave and not each.pilot.record.cancelled for each in members)
            limits.insert(
                0, QueueRoom(1 - on_trial, f"It is trying one pilot after a failure: {self._last_death}")
            )
        tightest = min(limits, key=lambda limit: max(0, limit.jobs))
        return QueueRoom(max(0, tightest.jobs), tightest.reason)

    def stuck(self) -> list[PooledPilot]:
        return [each for each in self.members.values() if self._is_stuck(each)]

    def warning(self) -> str:
        """Why pilots don't start, if some are stuck."""
        if not (stuck := self.stuck()):
            return ""
        others = f", nor can {len(stuck) - 1} more" if len(stuck) > 1 else ""
        return f"Pilot {stuck[-1].pilot.record.id} can't start{others}: {stuck[-1].stuck_as}"

    def unsent(self) -> list[PooledPilot]:
        return [each for each in self.members.values() if each.state is None]

    def add(self, pilot: PilotEntry, start: Start, wall: int) -> None:
        self.members[pilot.record.name] = PooledPilot(pilot, self._wave, wall=wall, start=start)
        self._rate.spend()
        self._load = Load(self._load.queued + 1, self._load.total_cpus)

    def adopt(self, pilot: PilotEntry, unwanted: bool) -> None:
        self.members[pilot.record.name] = PooledPilot(pilot, self._wave, State.UNKNOWN, unwanted=unwanted)

    def measured(self, load: Load) -> None:
        self._load = Load(load.queued + len(self.unsent()), load.total_cpus)

    def listed(self, member: PooledPilot, status: Status) -> None:
        """What a poll that worked says of a pilot that hasn't ended."""
        member.waits = status.reason[:200] if status.state is State.QUEUED else ""
        member.stuck_as = obstacle(status)
        member.stuck_since = min(member.stuck_since, self._clock()) if member.stuck_as else math.inf

    def note_surplus(self, count: int) -> bool:
        """Marks the newest queued pilots as unwanted, and says whether there were any.

        The surplus must last a whole cycle, since a place in a queue is lost for good.
        """
        self._surplus_since = min(self._surplus_since, self._clock()) if count else math.inf
        if self._clock() - self._surplus_since < self._settings.poll_seconds:
            return False
        waiting = [each for each in self.members.values() if each.is_queued]
        count -= sum(each.unwanted and not each.pilot.record.cancelled for each in waiting)
        spare = [
            each
            for each in waiting
            if not each.unwanted and (each.state is State.QUEUED or self._is_stuck(each))
        ]
        chosen = sorted(spare, key=lambda each: -each.pilot.record.id)[: max(0, count)]
        for each in chosen:
            each.unwanted = True
        if chosen:
            self._surplus_since = math.inf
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
            return
        del self.members[record.name]
        if member.called or member.unwanted:
            log.info("%s: pilot %d ended: %s", record.ce, record.id, record.ended)
        else:
            self._fail(member, record.ended)

    def _consider_replacing(self, member: PooledPilot) -> None:
        record = member.pilot.record
        if member.state is State.QUEUED and self.wall < member.wall:
            # The next asks for less, so there is nothing to wait or pause for.
            member.cancel_reason = f"which asked for {member.wall} s where {self.wall} s are allowed"
        elif self._clock() - member.stuck_since >= STUCK_SECONDS:
            member.cancel_reason = f"which couldn't start for {STUCK_SECONDS} s"
            self._fail(member, member.stuck_as)
        else:
            return
        member.unwanted = member.replaced = True
        member.cancel_reason += f": {member.stuck_as}"
        log.warning("%s: replacing pilot %d, %s", record.ce, record.id, member.cancel_reason)

    def _first_call(self, member: PooledPilot, has_ended: bool) -> None:
        """A pilot that holds a bad node's slot is no reason to pause: the next must get past that node."""
        record = member.pilot.record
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
