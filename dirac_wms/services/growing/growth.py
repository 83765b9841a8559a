"""Appends subjobs to a campaign that is open, and closes it. The Splitter then makes what has been added.

Such a campaign has reserved its ids, for `Description.room` subjobs and their merges. Until it closes, the
outline of its output names stays claimed, so patterns wait for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from dirac_wms.core.campaigns.progress import Intent, Phase, Progress
from dirac_wms.core.errors import JdlError, TooLarge
from dirac_wms.db.database import Transaction
from dirac_wms.services.common.steps import Steps, of_slices
from dirac_wms.services.data.output_names import claims, output_listing
from dirac_wms.services.data.output_names.coverage import Extent
from dirac_wms.services.data.output_names.naming import Batch, Namer, Producer
from dirac_wms.services.data.output_names.producers import load_producers, note_closed
from dirac_wms.services.data.output_names.siblings import require_own_names
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.sections import Sections, has_count, pack_count, pack_own_group, save_sections
from dirac_wms.services.optimizer.split_planning import total_jobs

# The most subjobs for one `append`, and the most rows of names and covers, beyond those of one subjob.
APPENDED_AT_ONCE = 250
_ROWS_AT_ONCE = 1500
_JOB_COST = 10


class Growth:
    """Each method commits at most once, and only if the campaign is still open with the subjobs in `seen`.

    So servers may race, and after a crash the caller reads the progress again and goes on from there. Call
    them outside any transaction. Those that claim names raise BadInput, Conflict or NotPermitted, with
    nothing changed, if a name can't be had.
    """

    def __init__(self, db: JobDb, descriptions: Descriptions) -> None:
        self._db = db
        self._descriptions = descriptions

    def settle(self, seen: Progress, count: int, sections: Sections | None = None) -> bool:
        """Fixes how many subjobs there will be in the end. Every server then parses the description anew.

        `sections` are stored with it. The first call stands.
        """

        def save(ledger: Ledger) -> bool:
            if not is_as_seen(ledger, seen) or has_count(ledger.tx, seen.job_id):
                return False
            save_sections(ledger.tx, {seen.job_id: pack_count(count) | (sections or {})})
            return True

        return self._db.change(save)

    def append(
        self,
        parent: Job,
        seen: Progress,
        count: int,
        groups: Sequence[Sequence[str]] = (),
        also: Callable[[Ledger, int], bool] = lambda ledger, added: True,
    ) -> Steps[int]:
        """Adds the first few of `count` more subjobs, and returns how many. 0 calls for another look.

        A split by files gives `groups`, one for each. `also` is told the number within the transaction.
        If it returns False, which it must do before it writes, nothing is added.
        """
        namer = output_listing.namer_of(parent, self._descriptions.get(parent.id, seen.version))
        if seen.leaves + count > (room := namer.description.room):
            raise TooLarge(f"the campaign has room for {room:,} subjobs")
        batch, added = Batch(), 0
        while added < min(count, APPENDED_AT_ONCE) and len(batch.names) + len(batch.covers) < _ROWS_AT_ONCE:
            if namer.writes:
                _add_leaf(namer, batch, seen, seen.leaves + added, groups[added] if groups else None)
            added += 1
            yield _JOB_COST
        claim = yield from self._claimer(namer, seen, batch, output_listing.extent_of(namer, groups[:added]))
        first_id = seen.first_id + seen.leaves
        sections = {job_id: pack_own_group(group) for job_id, group in enumerate(groups[:added], first_id)}

        def grow(progress: Progress) -> None:
            progress.total = progress.leaves = seen.leaves + added

        def save(ledger: Ledger) -> int:
            if not (is_as_seen(ledger, seen) and also(ledger, added)):
                return 0
            claim(ledger)
            save_sections(ledger.tx, sections)
            ledger.edit_parent(parent.id, grow)
            ledger.notification.splitting = True
            return added

        return self._db.change(save)

    def close(
        self, parent: Job, seen: Progress, also: Callable[[Ledger], bool] = lambda ledger: True
    ) -> Steps[bool]:
        """Puts the merges after the last subjob, of which there must be one. `also` is as for `append`."""
        namer = output_listing.namer_of(parent, self._descriptions.get(parent.id, seen.version))
        description = yield from of_slices(self._descriptions.resized(parent.id, seen.leaves))
        namer = replace(namer, description=description)
        total, batch = total_jobs(description, seen.leaves), Batch()
        closed = namer.producer(seen.first_id, total)
        if closed.merge_id:
            namer.add_job(batch, closed.merge_id, total - 1, description.merge_payload(closed.merge_id))
        claim = yield from self._claimer(namer, seen, batch, output_listing.extent_of(namer, ()), closed)

        def end(progress: Progress) -> None:
            progress.total, progress.blocker = total, ""
            progress.phase = Phase.SPLIT if progress.created == total else Phase.SPLITTING

        def save(ledger: Ledger) -> bool:
            if not (is_as_seen(ledger, seen, is_made=True) and also(ledger)):
                return False
            claim(ledger)
            if namer.writes:
                note_closed(ledger.tx, closed)
                output_listing.end_listing(ledger, parent.id)
            if not has_count(ledger.tx, parent.id):
                save_sections(ledger.tx, {parent.id: pack_count(seen.leaves)})
            ledger.edit_parent(parent.id, end)
            ledger.notification.splitting = True
            return True

        return self._db.change(save)

    def refuse(
        self, seen: Progress, reason: str, also: Callable[[Ledger], bool] = lambda ledger: True
    ) -> bool:
        """Fails the campaign, once its subjobs have ended, with no merge. A reschedule opens it again."""

        def end(progress: Progress) -> None:
            progress.phase, progress.blocker = Phase.REFUSED, reason

        def save(ledger: Ledger) -> bool:
            if is_done := is_as_seen(ledger, seen, is_made=True) and also(ledger):
                ledger.edit_parent(seen.job_id, end)
            return is_done

        return self._db.change(save)

    def say(self, seen: Progress, status: str) -> None:
        """Sets the MinorStatus that the parent has while it is open."""

        def edit(progress: Progress) -> None:
            if progress.phase is Phase.OPEN:
                progress.blocker = status

        if status != seen.blocker:
            self._db.change(lambda ledger: ledger.edit_parent(seen.job_id, edit))

    def _claimer(
        self, namer: Namer, seen: Progress, batch: Batch, extent: Extent, closed: Producer | None = None
    ) -> Steps[Callable[[Ledger], None]]:
        """Does the wide search now, and returns what is left for the transaction."""

        def load(tx: Transaction) -> Producer:
            stored = load_producers(tx, [seen.job_id])[seen.job_id]
            return stored._replace(merge_id=closed.merge_id) if closed else stored

        def claim(ledger: Ledger) -> None:
            if batch.names or batch.covers:
                producer = load(ledger.tx)
                require_own_names(ledger.tx, producer, batch)
                claims.claim(ledger, producer, batch, extent)

        if batch.names:
            yield from output_listing.add_survey(self._db, self._db.read(load), batch)
        return claim


def _add_leaf(namer: Namer, batch: Batch, seen: Progress, position: int, group: Sequence[str] | None) -> None:
    job_id = seen.first_id + position
    try:
        payload = namer.description.payload(position, job_id, group)
    except JdlError:
        return  # that subjob fails alone, and says why
    namer.add_job(batch, job_id, position, payload)


def is_as_seen(ledger: Ledger, seen: Progress, is_made: bool = False) -> bool:
    """From here to the commit it stays so. With `is_made`, the Splitter must have made all its subjobs."""
    ledger.exclude_others()
    now = load_progress(ledger.tx, [seen.job_id]).get(seen.job_id)
    if not now or now.phase is not Phase.OPEN or now.intent is Intent.KILL or now.leaves != seen.leaves:
        return False
    return not is_made or now.created == now.total
