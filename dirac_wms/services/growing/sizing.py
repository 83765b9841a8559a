"""The Sizer: takes a split by events through its rounds of probes, and then adds the rest of its subjobs.

Each decision is stored as the campaign's cut before any subjob of it is added. So whichever server goes on
after a crash gives every subjob the same events.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Intent, Phase, Progress
from dirac_wms.core.campaigns.sizing import MEASURING, Bounds, Decision, decide
from dirac_wms.core.campaigns.splitting import Block, Cut
from dirac_wms.core.errors import BadInput, Conflict, NotPermitted
from dirac_wms.core.limits import MB, QUANTITY
from dirac_wms.core.pacing import Pacer
from dirac_wms.core.states import FINAL, State
from dirac_wms.core.text import plural
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import jobs, progress
from dirac_wms.jdl.subjobs.expansion import EventDivision
from dirac_wms.services.common.notifications import Notification
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.common.steps import Steps, in_slices
from dirac_wms.services.growing.growth import Growth, is_as_seen
from dirac_wms.services.growing.probes import Usage, read_offer, read_usage
from dirac_wms.services.growing.sample_seeds import spare_seeds
from dirac_wms.services.jobdb.descriptions import PARSING_POLL_SECONDS, Descriptions, NotParsed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger, Source
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.queues import QueueKey
from dirac_wms.services.jobdb.sections import replace_cut
from dirac_wms.services.jobdb.submission import Submission
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.optimizer.queue_assignment import QueueAssigner
from dirac_wms.storage.sandboxes import SandboxStore

_PARENTS_A_PASS = 16
_OPEN = (
    sa.select(
        progress.c.job_id,
        sa.select(jobs.c.owner).where(jobs.c.id == progress.c.job_id).scalar_subquery(),
        # It waits for probes that have been made.
        progress.c.blocker.startswith(MEASURING)
        & (sum(progress.c[state.lower()] for state in FINAL) < progress.c.total),
    )
    .where(progress.c.phase == Phase.OPEN.value, progress.c.intent != Intent.KILL.value)
    .where(progress.c.created == progress.c.total)
    .order_by(progress.c.job_id)
)


class Sizer:
    def __init__(
        self,
        db: JobDb,
        descriptions: Descriptions,
        queue_assigner: QueueAssigner,
        match: Filter,
        store: SandboxStore,
        settings: ServerSettings,
        pacer: Pacer,
    ) -> None:
        self._db = db
        self._descriptions = descriptions
        self._queue_assigner = queue_assigner
        self._match = match
        self._store = store
        self._settings = settings
        self._pacer = pacer
        self._growth = Growth(db, descriptions)
        self._under_way: dict[int, Iterator[None]] = {}
        self._others: set[int] = set()  # open campaigns that aren't measured
        self._last: dict[str, int] = {}  # by owner, the parent that had the last step
        self._is_measuring = False

    def cares_for(self, notification: Notification) -> bool:
        return notification.growing or (notification.final and self._is_measuring)

    def run_once(self) -> bool | float:
        """A step each for a few of every owner's campaigns. Says whether there is more, or when."""
        self._is_measuring = True  # so that no end is missed during the read
        rows, lines = self._db.read(lambda tx: tx.rows(_OPEN)), defaultdict(list)
        self._others &= {row.job_id for row in rows}
        self._is_measuring = len(rows) > len(self._others)
        self._under_way = {key: steps for key, *_ in rows if (steps := self._under_way.get(key))}
        for parent_id, owner, is_waiting in rows:
            if not is_waiting and parent_id not in self._others:
                lines[owner].append(parent_id)
        self._last = {owner: self._last.get(owner, 0) for owner in lines}
        advanced, failure, waits = False, None, []
        for owner, line in lines.items():
            line.sort(key=self._last[owner].__ge__)
            for parent_id in line[:_PARENTS_A_PASS]:
                if delay := self._pacer.delay(owner):
                    waits.append(delay)
                    break
                self._last[owner] = parent_id
                try:
                    with self._pacer.charging(owner):
                        if self._descriptions.is_ready(parent_id):
                            self._advance(parent_id)
                            advanced = True
                        else:
                            waits.append(PARSING_POLL_SECONDS)
                except NotParsed:
                    waits.append(PARSING_POLL_SECONDS)
                except Exception as error:
                    failure = error  # the other campaigns still go on
        if failure and not advanced and not waits:
            raise failure
        return advanced or min(waits, default=False)

    def _advance(self, parent_id: int) -> None:
        if not self._descriptions.get(parent_id).description.is_measured:
            self._others.add(parent_id)
            return
        steps = self._under_way.pop(parent_id, None) or in_slices(self._step(parent_id))
        if next(steps, True) is None:
            self._under_way[parent_id] = steps

    def _step(self, parent_id: int) -> Steps[None]:
        def read(tx: Transaction) -> tuple[Job, Progress]:
            parent = Job.from_row(tx.row(SELECT_JOBS, keys=[parent_id]))
            return parent, load_progress(tx, [parent_id])[parent_id]

        parent, seen = self._db.read(read)
        submission = self._descriptions.get(parent_id, seen.version)
        description = submission.description
        cut = description.events.cut
        assert cut
        try:
            if seen.leaves < cut.count:
                yield from self._growth.append(
                    parent, seen, cut.count - seen.leaves, also=self._saying(seen, cut)
                )
            elif description.count:
                yield from self._growth.close(parent, seen)
            elif seen.finished < seen.total:
                self._growth.say(seen, _status(cut))
            else:
                yield from self._judge(parent, seen, submission, cut)
        except (BadInput, Conflict, NotPermitted) as error:
            self._growth.refuse(seen, error.message)

    def _saying(self, seen: Progress, cut: Cut) -> Callable[[Ledger, int], bool]:
        def edit(now: Progress) -> None:
            now.blocker = _status(cut)

        def also(ledger: Ledger, added: int) -> bool:
            ledger.edit_parent(seen.job_id, edit)
            return True

        return also

    def _judge(self, parent: Job, seen: Progress, submission: Submission, cut: Cut) -> Steps[None]:
        """When all the probes have ended. Those that failed stay failures, like any subjob."""

        def read(tx: Transaction) -> tuple[list[Job], dict[int, Usage]]:
            rows = tx.rows_in(SELECT_JOBS, seen.ids(range(seen.leaves)))
            found = sorted(map(Job.from_row, rows), key=lambda job: job.id)
            return found, read_usage(tx, [job.id for job in found if job.state is State.OUTPUTREADY])

        def is_unchanged(ledger: Ledger) -> bool:
            return read(ledger.tx)[0] == subjobs

        subjobs, usage = self._db.read(read)
        if any(job.state not in FINAL for job in subjobs):
            return
        largest = subjobs[-cut.blocks[-1].count :]
        if not any(job.id in usage for job in largest):
            which = (
                f"{plural(len(largest), 'probe')} of {plural(cut.range_of(cut.count - 1).events, 'event')}"
            )
            reason = f"It can't be sized, since none of its {which} succeeded"
            self._growth.refuse(seen, reason, is_unchanged)
            return
        description = submission.description
        probes = [
            used.probe(cut.range_of(job_id - seen.first_id).events, self._store)
            for job_id, used in usage.items()
        ]
        first = replace(subjobs[0], changes=seen.changes, learned=None, version=seen.version)
        bounds = self._bounds(first, submission, cut, usage)
        decision = decide(probes, description.events.total - cut.events, cut.blocks[-1].probe_round, bounds)
        new = replace(cut, blocks=cut.blocks + decision.blocks)
        if new.count > description.room:
            raise BadInput(
                f"{_found(decision)}. It has room for {description.room:,} subjobs: "
                "submit it with a higher MaxSubjobs or TargetRunTime"
            )
        extension = submission.stored.extension
        whole = description.divided(EventDivision(new, extension))
        spare = yield from spare_seeds(
            self._descriptions, extension.earlier if extension else (), whole, cut.count
        )
        new = replace(new, seeds=cut.seeds | spare)

        def save(ledger: Ledger) -> None:
            if is_as_seen(ledger, seen) and replace_cut(ledger.tx, parent.id, cut, new):
                own = ledger.lock([parent.id])[parent.id]
                own.application_status = _found(decision)
                ledger.remark(own, own.application_status, Source.SPLITTER)
                ledger.edit_parent(parent.id, partial(_restart_pace, ledger.tx.now))

        self._db.change(save)

    def _bounds(self, first: Job, submission: Submission, cut: Cut, usage: dict[int, Usage]) -> Bounds:
        """`first` is the first probe, which asks for no more than its owner does."""
        description, needs = submission.description, self._queue_assigner.needs(first)
        queue = self._queue_assigner.trial_queue(QueueKey(first.owner, first.owner_group, needs))
        used = [each.place for each in usage.values()]
        offer = self._db.read(lambda tx: read_offer(tx, self._match, queue, used))
        bytes_each, target_seconds, target_bytes = description.targets
        limits = (
            offer.seconds,
            needs.wall_seconds,
            needs.cpu_limit_seconds // needs.cores,
            self._descriptions.payload(first).elapsed_limit_seconds,
        )
        disk_bytes = (needs.disk_mb * MB) // 2
        most_running = description.max_running or QUANTITY
        return Bounds(
            target_seconds=target_seconds,
            limit_seconds=min(filter(None, limits), default=0),
            target_bytes=min(filter(None, (target_bytes, disk_bytes, self._settings.max_file_bytes // 2))),
            sandbox_bytes=self._settings.max_sandbox_bytes,
            most_events=max(target_bytes // bytes_each, 1) if bytes_each else 0,
            cores=needs.cores,
            memory_mb=needs.memory_mb,
            node_memory_mb=offer.memory_mb,
            slots=min(offer.slots, most_running),
            has_more_slots=offer.has_more_slots and offer.slots < most_running,
            room=description.room - cut.count,
        )


def _restart_pace(time: float, parent: Progress) -> None:
    """The time left mustn't go by the pace of smaller subjobs."""
    parent.pace_since, parent.pace_from = time, parent.finished


def _sizes(block: Block) -> str:
    most = -(-block.events // block.count)
    events = "up to " * bool(block.events % block.count) + plural(most, "event")
    return f"{plural(block.count, 'subjob')} of {events}"


def _status(cut: Cut) -> str:
    number = cut.blocks[-1].probe_round
    if not number:
        return "Being split"
    blocks = " and ".join(_sizes(block) for block in cut.blocks if block.probe_round == number)
    return f"{MEASURING} time, memory and output with {blocks} (round {number})"


def _found(decision: Decision) -> str:
    rest = decision.blocks[-1]
    if rest.probe_round:
        return f"Measured so far: {decision.finding}"
    memory = f" and {rest.memory_mb:,} MB" * bool(rest.memory_mb)
    return f"Measured: {decision.finding}. The rest is {_sizes(rest)}, with {rest.seconds:,} s{memory} each"
