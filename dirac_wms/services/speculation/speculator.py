"""Keeps the list of subjobs that should get a second attempt, and stops those that are in the way.

The list is only a hint in this server's memory. The Match Maker checks each entry under the job's lock.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Intent, Progress
from dirac_wms.core.retry import Outcome
from dirac_wms.core.states import LEASED, State
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import queues
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.ledger import JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.queues import GridQueues
from dirac_wms.services.jobdb.second_attempts import end_one_of_two, is_second
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.scheduling.share_state import ShareState, ShareStateReader
from dirac_wms.services.speculation.candidates import MOST_SAMPLED, Candidate, CandidateFinder
from dirac_wms.services.speculation.giving_way import GivingWay

GAVE_WAY = "A second attempt gave way to a waiting job"
WASTEFUL = "A second attempt was overdue itself, and its campaign had wasted all that it may"

_PASS_SECONDS = 0.5
_GUARD_SECONDS = 1
# A tail is looked at so often in a subjob's usual time, within these bounds, and more rarely if it is large.
_LOOKS_A_LENGTH, _LONGEST_PAUSE_SECONDS, _SAMPLED_A_SECOND = 20, 10, 1000
_COST_OF_A_LOOK = 100  # in sampled subjobs
_MOST_CANDIDATES = 500
_SPECULATING = sa.select(queues.c.id, queues.c.active).where(
    queues.c.occupied == sa.true(), queues.c.active > 0, queues.c.needs.contains('"speculates":true')
)


class _Campaign(NamedTuple):
    progress: Progress
    queue_ids: list[int]
    has_seconds: bool

    @property
    def is_at_its_tail(self) -> bool:
        parent = self.progress
        has_more = parent.counts[State.WAITING] or parent.is_splitting
        return parent.intent is Intent.RUN and not has_more and parent.counts[State.OUTPUTREADY] > 0


class Speculator:
    def __init__(
        self,
        db: JobDb,
        descriptions: Descriptions,
        grid: GridQueues,
        match: Filter,
        shares: ShareStateReader,
        settings: ServerSettings,
    ) -> None:
        self._db = db
        self._descriptions = descriptions
        self._grid = grid
        self._shares = shares
        self._finder = CandidateFinder(db, descriptions, grid)
        self._giving_way = GivingWay(match)
        self._looks: dict[int, tuple[float, list[Candidate]]] = {}  # by parent: when the next is due
        self._guarded_at = 0.0
        # The Match Maker's thread reads these two, so each is replaced whole.
        self.candidates: dict[int, Candidate] = {}  # by job, in their order
        self.wanted_ces: frozenset[str] = frozenset()
        interval = min(settings.poll_seconds, _PASS_SECONDS)
        self.duty = Duty("speculator", self.run_once, interval, everywhere=True)

    def run_once(self) -> bool:
        now, campaigns = self._db.read(self._read)
        self._look(now, [each.progress for each in campaigns if each.is_at_its_tail or each.has_seconds])
        lists = [
            self._looks.get(each.progress.job_id, (0, []))[1] for each in campaigns if each.is_at_its_tail
        ]
        in_turns = [each for rank in zip_longest(*lists) for each in rank if each][:_MOST_CANDIDATES]
        busy = [queue_id for each in campaigns if each.has_seconds for queue_id in each.queue_ids]
        if (in_turns or busy) and not 0 <= now - self._guarded_at < _GUARD_SECONDS:
            self._guarded_at = now
            self._stop(self._shares.look(lambda tx, shares: self._guard(tx, shares, busy)), GAVE_WAY)
        before, self.candidates = self.candidates, {each.job.id: each for each in in_turns}
        if self.candidates.keys() - before.keys():
            self._db.notifier.publish(Notification(waiting=True))
        return False

    def forget(self, used: Sequence[Candidate]) -> None:
        """The Match Maker has tried them. The next look finds those again that still deserve it."""
        ids = {each.job.id for each in used}
        self.candidates = {job_id: each for job_id, each in self.candidates.items() if job_id not in ids}
        for parent_id in {each.job.parent_id for each in used}:
            if look := self._looks.get(parent_id):
                look[1][:] = [each for each in look[1] if each.job.id not in ids]

    def _read(self, tx: Transaction) -> tuple[float, list[_Campaign]]:
        active = {row.id: row.active for row in tx.rows(_SPECULATING)}
        by_parent = defaultdict(list)
        for queue in self._grid.load(tx, active).values():
            by_parent[queue.needs.parent_id].append(queue.id)
        campaigns = []
        for parent_id, parent in sorted(load_progress(tx, list(by_parent)).items()):
            # Queues count attempts, and a parent counts jobs.
            attempts = sum(active[queue_id] for queue_id in by_parent[parent_id])
            has_seconds = attempts > sum(parent.counts[state] for state in LEASED)
            campaigns.append(_Campaign(parent, by_parent[parent_id], has_seconds))
        return tx.now, campaigns

    def _look(self, now: float, parents: list[Progress]) -> None:
        """At as many as one pass may take, beginning with those that have been due for longest."""
        self._looks = {each.job_id: self._looks.get(each.job_id, (0.0, [])) for each in parents}
        sampled = 0
        for parent in sorted(parents, key=lambda each: self._looks[each.job_id][0]):
            if sampled >= MOST_SAMPLED or self._looks[parent.job_id][0] > now:
                break
            if self._descriptions.is_ready(parent.job_id):
                # Should the look raise, the next passes serve the other campaigns.
                self._looks[parent.job_id] = now + _LONGEST_PAUSE_SECONDS, []
                found = self._finder.find(parent)
                pause = min(found.usual_seconds / _LOOKS_A_LENGTH, _LONGEST_PAUSE_SECONDS)
                due_at = now + max(pause, found.sampled / _SAMPLED_A_SECOND)
                self._looks[parent.job_id] = due_at, found.candidates
                sampled += found.sampled + _COST_OF_A_LOOK
                self._stop(found.wasteful, WASTEFUL)

    def _guard(self, tx: Transaction, shares: ShareState, queue_ids: list[int]) -> list[tuple[int, int]]:
        self.wanted_ces = self._giving_way.wanted_ces(tx, shares)
        return self._giving_way.in_the_way(tx, shares, queue_ids, self.wanted_ces) if queue_ids else []

    def _stop(self, attempts: Sequence[tuple[int, int]], reason: str) -> None:
        def stop(ledger: Ledger) -> None:
            locked = ledger.lock(job_id for job_id, _ in attempts)
            for job_id, number in attempts:
                if (job := locked.get(job_id)) and is_second(job, number):
                    end_one_of_two(ledger, job, number, Outcome.STOPPED, reason, Source.MATCH_MAKER)
            ledger.notification.waiting = True  # under a limit, another pilot may take the room

        if attempts:
            self._db.change(stop)
