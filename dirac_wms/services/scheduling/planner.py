"""Decides which queue's jobs go to which pilot. It touches no database."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from operator import and_

from dirac_wms.core.spec import Needs
from dirac_wms.services.jobdb.queues import Backlog, Queue
from dirac_wms.services.matching.filter import Filter, jobs_that_fit, take
from dirac_wms.services.matching.refusal_cache import RefusalCache
from dirac_wms.services.matching.resources import Resource, Room
from dirac_wms.services.scheduling.fair_share import FairShareOrder
from dirac_wms.services.scheduling.limits import Allowance
from dirac_wms.services.scheduling.reservations import (
    Reservation,
    Waiters,
    declared_seconds,
    fits,
    seconds_until_room,
    spare,
)
from dirac_wms.services.scheduling.run_times import RunTimes
from dirac_wms.services.scheduling.share_state import ShareState

__all__ = ["MatchPlan", "Offer", "RunTimes"]

MAX_JOBS_A_CALL = 512

# A pilot's jobs, each with the seconds that it has left.
Running = Callable[[int], list[tuple[float, Needs]]]
# Whether the room under the limits in a queue's way at a site would pass it by.
Threatened = Callable[[Allowance, Queue, str], bool]


@dataclass(slots=True, eq=False)
class Offer:
    """One pilot's free room, and the queues that a plan picked for it."""

    resource: Resource
    free: Room
    unstarted: int = 0
    batch_slots: int | None = None  # in direct mode, where each job gets the whole of `free`
    most: int = MAX_JOBS_A_CALL
    pilot_id: int = 0
    picks: list[Queue] = field(default_factory=list)
    ahead: int = 0  # how many of the picks go beyond `free`
    awaited: Queue | None = None  # it keeps room for one of these jobs
    gap_seconds: float | None = None  # how long that will take, once somebody has asked

    @property
    def whole(self) -> Room:
        return replace(self.resource.total, seconds=self.free.seconds)

    @property
    def has_space(self) -> bool:
        return len(self.picks) < self.most and (
            self.batch_slots is None or len(self.picks) + bool(self.awaited) < self.batch_slots
        )

    @property
    def is_open(self) -> bool:
        return self.free.cores > 0 and self.has_space


def _roominess(offer: Offer) -> tuple[int, float]:
    return offer.free.cores, offer.free.memory_mb


class MatchPlan:
    """Fills each offer's `picks`. Free slots everywhere come before work taken ahead anywhere."""

    def __init__(
        self,
        match: Filter,
        refusal_cache: RefusalCache,
        share_state: ShareState,
        turns: FairShareOrder,
        running: Running,
        threatened: Threatened,
    ) -> None:
        self._match = match
        self._refusal_cache = refusal_cache
        self._share_state = share_state
        self._running = running
        self._threatened = threatened
        self._waiters = Waiters(share_state.limits)
        self.turns = turns
        # By pilot, the reservations that end, and the queues of those that begin.
        self.dropped: set[int] = set()
        self.made: dict[int, int] = {}
        self._kept: set[int] = set()
        self._open: dict[Offer, None] = {}
        # By queue, the offers not yet ruled out, best last. Room only shrinks, so a refusal stands.
        self._hopes: dict[int, list[Offer]] = {}
        self._roomy: dict[int, list[Offer]] = {}

    def serve(self, offers: Sequence[Offer], reservations: Iterable[Reservation]) -> None:
        self._refusal_cache.begin()
        self._open = dict.fromkeys(offer for offer in offers if offer.is_open)
        by_pilot = {offer.pilot_id: offer for offer in offers}
        for reservation in reservations:
            self._honour(reservation, by_pilot.get(reservation.pilot_id))
        for offer in {offer.resource.ce_name: offer for offer in self._open}.values():
            self._relieve(offer)
        if self._open:
            self._fill()
        eager = [offer for offer in offers if offer.batch_slots is None and offer.has_space]
        if eager and self._share_state.run_times.short:
            for backlog in self._in_turn(eager):
                self._take_ahead(backlog, eager)

    def _relieve(self, offer: Offer) -> None:
        """Gives a turn to the job that this offer's CE has neglected, if there is one."""
        pilot, share_state = offer.resource, self._share_state

        def could_start(queue: Queue) -> bool:
            is_permitted = self.turns.allowance.is_worth_a_wait(queue, pilot.site)
            return is_permitted and not self._match.refusal(queue, pilot, offer.whole)

        backlog = share_state.aging.due(pilot.ce_name, self.turns.now, share_state.backlogs, could_start)
        # It may have had its turn already, by a reservation or on another CE.
        if backlog and self.turns.waiting(backlog) == backlog.waiting:
            queue = backlog.queue
            if not (self._start(queue) or self._await_limits(queue, Allowance.must_wait)):
                self._make_room(queue)

    def _fill(self) -> None:
        for backlog in self._in_turn(self._open):
            queue = backlog.queue
            if (
                self._start(queue)
                or (queue.id in self._share_state.limited and self._await_limits(queue, self._threatened))
                or (queue.id in self._share_state.bulky and self._make_room(queue))
            ):
                continue
            if self.turns.allowance.jobs_left(queue, ""):
                self._refusal_cache.learn(queue, (offer.resource for offer in self._open))

    def _in_turn(self, offers: Collection[Offer]) -> Iterator[Backlog]:
        """While any of `offers` is left. Queues that all of them rule out are skipped."""
        count = hopeless = 0
        for backlog in self.turns:
            if bit := self._refusal_cache.bit(backlog.queue):
                if count != len(offers):
                    count, hopeless = len(offers), reduce(and_, map(self._refused_by, offers))
                if hopeless & bit:
                    continue
            yield backlog
            if not offers:
                return

    def _refused_by(self, offer: Offer) -> int:
        return self._refusal_cache.refused_by(offer.resource)

    def _honour(self, reservation: Reservation, own: Offer | None) -> None:
        """The job has had its turn, so it starts wherever there is room first."""
        pilot_id, backlog = reservation.pilot_id, self._share_state.backlogs.get(reservation.queue_id)
        if not backlog or self.turns.waiting(backlog) <= 0:
            self.dropped.update([pilot_id] if own else [])
            return
        queue, allowance = backlog.queue, self.turns.allowance
        if (own and self._accepts(own, queue) and self._give(own, queue)) or self._start(queue):
            self.dropped.add(pilot_id)
        elif not allowance.is_worth_a_wait(queue, reservation.site) or (
            own and self._match.refusal(queue, own.resource, own.whole)
        ):
            self.dropped.update([pilot_id] if own else [])
        else:
            if not allowance.jobs_left(queue, reservation.site):
                self._waiters.add(queue, reservation.ce_name)
            self._kept.add(pilot_id)
            if own:
                self._keep_room(own, queue)
            else:
                self.turns.count_off(queue, reservation.site)

    def _keep_room(self, offer: Offer, queue: Queue) -> None:
        offer.awaited = queue
        self.turns.count_off(queue, offer.resource.site)
        if not offer.is_open:
            self._open.pop(offer, None)
        # Any pilot could take its part of a limit, so every plan must know of it.
        if queue.id in self._share_state.limited and offer.pilot_id not in self._kept:
            self.made[offer.pilot_id] = queue.id

    def _await_limits(self, queue: Queue, threatened: Threatened) -> bool:
        """It is this queue's turn. If full limits would pass it by, a pilot waits with it for their room."""
        allowance = self.turns.allowance
        if not self._share_state.has_rivals(queue):
            return False
        by_site = cache(lambda site: threatened(allowance, queue, site))
        able = (
            offer
            for offer in self._open
            if by_site(offer.resource.site)
            and not offer.awaited
            and self._waiters.admits(queue, offer.resource.ce_name, allowance)
            and not self._match.refusal(queue, offer.resource, offer.whole)
        )
        if not (best := max(able, key=_roominess, default=None)):
            return False
        self._waiters.add(queue, best.resource.ce_name)
        self._keep_room(best, queue)
        return True

    def _start(self, queue: Queue) -> bool:
        hopes = self._hopes.get(queue.id)
        if hopes is None:
            hopes = self._hopes[queue.id] = self._candidates(queue)
        while hopes:
            if self._accepts(hopes[-1], queue):
                return self._give(hopes[-1], queue)
            hopes.pop()
        return False

    def _candidates(self, queue: Queue) -> list[Offer]:
        if not self.turns.allowance.jobs_left(queue, ""):
            return []
        match, bit = self._match, self._refusal_cache.bit(queue)
        offers = [offer for offer in reversed(self._open) if not (bit and bit & self._refused_by(offer))]
        if queue.needs.rank:
            fitting = (offer for offer in offers if not match.refusal(queue, offer.resource, offer.free))
            return sorted(fitting, key=lambda offer: match.rank(queue, offer.resource))
        return offers

    def _accepts(self, offer: Offer, queue: Queue) -> bool:
        if (
            offer not in self._open
            or self._match.refusal(queue, offer.resource, offer.free)
            or not self.turns.allowance.jobs_left(queue, offer.resource.site)
        ):
            return False
        if not offer.awaited or offer.batch_slots is not None:
            return True
        if self._fills_a_gap(offer, offer.awaited.needs, queue.needs):
            return True
        # Most pilots that lack room are offered nothing narrower, and so need no record.
        if offer.pilot_id not in self._kept:
            self.made[offer.pilot_id] = offer.awaited.id
        return False

    def _fills_a_gap(self, offer: Offer, awaited: Needs, needs: Needs) -> bool:
        if fits(needs, spare(offer.free, awaited)):
            return True
        # If it lacks only room under a limit, that may come at any moment.
        if not declared_seconds(needs) or fits(awaited, offer.free):
            return False
        if offer.gap_seconds is None:
            picked = [(float(declared_seconds(queue.needs)), queue.needs) for queue in offer.picks]
            offer.gap_seconds = seconds_until_room(
                offer.free, awaited, self._running(offer.pilot_id) + picked
            )
        return declared_seconds(needs) <= offer.gap_seconds

    def _give(self, offer: Offer, queue: Queue) -> bool:
        self._pick(offer, queue)
        if offer.batch_slots is None:
            take(queue.needs, offer.free)
        if not offer.is_open:
            del self._open[offer]
        return True

    def _pick(self, offer: Offer, queue: Queue, is_ahead: bool = False) -> None:
        offer.picks.append(queue)
        self.turns.count_off(queue, offer.resource.site, is_ahead)
        self.turns.end_turn(queue)

    def _make_room(self, queue: Queue) -> bool:
        """It is this queue's turn, and no offer takes it. The pilot that lacks least waits for it."""
        allowance, roomy = self.turns.allowance, self._roomy.get(queue.id)
        if roomy is None:
            able = (o for o in self._open if not self._match.refusal(queue, o.resource, o.whole))
            roomy = self._roomy[queue.id] = sorted(able, key=_roominess)
        limited = set()
        while roomy:
            offer = roomy.pop()
            if not allowance.jobs_left(queue, offer.resource.site):
                limited.add(offer.resource.site)
            elif offer.batch_slots is None and not offer.awaited and offer in self._open:
                self._keep_room(offer, queue)
                return True
        for site in sorted(limited):
            allowance.save_up(queue, site)
        return False

    def _goes_first(self, queue: Queue, offer: Offer) -> bool:
        """A pilot that has short jobs in hand gives its next free core to an owner who has none there."""
        return (
            offer.unstarted > 0
            and self.turns.is_newcomer(queue)
            and not self._match.refusal(queue, offer.resource, replace(offer.free, cores=1))
        )

    def _take_ahead(self, backlog: Backlog, offers: list[Offer]) -> None:
        queue = backlog.queue
        for offer in list(offers):
            whole = offer.whole
            permitted = self.turns.allowance.jobs_left(queue, offer.resource.site)
            if not permitted or self._match.refusal(queue, offer.resource, whole):
                continue
            allowed = self._share_state.run_times.jobs_ahead(queue.id, jobs_that_fit(queue.needs, whole))
            # Half of what waits, and of what the limits leave, stays for other pilots.
            is_wanted = offer.unstarted + offer.ahead < allowed and offer.ahead < min(
                self.turns.waiting(backlog), permitted
            )
            if (
                (is_wanted or self._goes_first(queue, offer))
                and offer.has_space
                and offer.awaited in (None, queue)
            ):
                self._pick(offer, queue, is_ahead=True)
                offer.ahead += 1
                return
            # Going on to the next queue would let short jobs overtake the one whose turn it is.
            offers.remove(offer)
        self._refusal_cache.learn(queue, (offer.resource for offer in offers))
