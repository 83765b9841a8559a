"""Finds what would make an open-ended campaign's result wrong, before it closes.

It took each file as that was then. By now an earlier stage may have been redone, or a file replaced.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.errors import BadInput
from dirac_wms.core.states import LEASED, State
from dirac_wms.db.database import Transaction
from dirac_wms.services.common.steps import Read, Steps, at_once, read_chunks
from dirac_wms.services.data import lineage
from dirac_wms.services.data.input_patterns.double_counting import require_once
from dirac_wms.services.data.input_patterns.pending_inputs import Suppliers
from dirac_wms.services.data.redone.withdrawal import deselected
from dirac_wms.services.data.replicas import files_named, superseded_among
from dirac_wms.services.growing.open_ended.matches import Matches
from dirac_wms.services.growing.open_ended.rows import IntakeRows
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS

_FILES_A_READ = 1000


class Flaw(NamedTuple):
    reason: str
    subjob_id: int = 0  # whose running again may mend it


class _Taken(NamedTuple):
    name: str
    job_id: int  # that made it


def find_flaw(matches: Matches, rows: IntakeRows, seen: Progress, read_archive: Read) -> Steps[Flaw | None]:
    read, subjobs = matches.read, range(seen.first_id, seen.first_id + seen.leaves)
    size = max(_FILES_A_READ * seen.leaves // max(seen.files_taken or 0, 1), 1)
    stale = yield from read_chunks(read, lambda tx, some: stale_reads(tx, matches, some), subjobs, size)
    if stale:
        more = f". There are {len(stale) - 1:,} more such files" if len(stale) > 1 else ""
        return stale[0]._replace(reason=stale[0].reason + more)

    def taken(tx: Transaction, some: Sequence[int]) -> list[_Taken]:
        found = rows.of_subjobs(tx, some)
        there = files_named(tx, (row.name for row in found))
        return [_Taken(r.name, there[r.name].job_id if r.name in there else r.maker_id) for r in found]

    by_pattern: dict[str, list[Any]] = defaultdict(list)
    for file in (yield from read_chunks(read, taken, subjobs, size)):
        for pattern in (yield from matches.patterns.overlapping(file.name)) if file.job_id else ():
            by_pattern[pattern].append(file)
    try:
        for pattern, files in by_pattern.items():
            yield from require_once(read, read_archive, pattern, files)
    except BadInput as error:
        both = error.message.rpartition(": narrow")[0]
        return Flaw(f"It has taken some work twice, and must be submitted anew: {both}")
    return None


def stale_reads(tx: Transaction, matches: Matches, subjob_ids: Sequence[int]) -> Iterator[Flaw]:
    """A file that a user has removed since is no flaw, as what is processed is often cleaned up."""
    parent, counting = matches.parent, LEASED | {State.OUTPUTREADY}
    subjobs = [Job.from_row(row) for row in tx.rows_in(SELECT_JOBS, subjob_ids) if row.state in counting]
    yield from _restored(tx, matches, subjobs)
    # Nothing is left of the last attempt of a subjob whose files have all been withdrawn.
    attempts = {(job.id, job.attempts) for job in subjobs if not job.learning.is_void}
    read = {key: uses for key, uses in lineage.uses(tx, subjob_ids, "read").items() if key in attempts}
    names = list({use.name for uses in read.values() for use in uses})
    files = files_named(tx, names)
    superseded = superseded_among(tx, (name for name in names if name not in files))
    outdated = {each.name: each.job_id for each in Suppliers(tx, parent).unreplaced(names)}
    for (job_id, _), uses in sorted(read.items()):
        for name, sha256 in uses:
            what = f"It would mix old and new input, since subjob {job_id} read {name}"
            if name in superseded:
                yield Flaw(f"{what}, whose work has been redone under other names. Submit it anew", job_id)
            elif name in files and files[name].sha256 != sha256:
                yield Flaw(f"{what} before that was replaced. Run `dirac-wms redo {name}`", job_id)
            elif name in outdated:
                advice = (
                    "Reschedule that job or keep the old result with `data rm --gaps`, and reschedule this"
                )
                yield Flaw(f"{what}, which job {outdated[name]} failed to replace. {advice}", job_id)


def _restored(tx: Transaction, matches: Matches, subjobs: Sequence[Job]) -> Iterator[Flaw]:
    """A name is taken once, so only a redo gives a subjob a file that has come back."""
    parent, lacking = matches.parent, {name: job.id for job in subjobs for name in job.learning.withdrawn}
    back = [n for n, f in files_named(tx, lacking).items() if f.readable_by(parent.owner, parent.owner_group)]
    for name in sorted(
        set(back).difference(at_once(deselected(lambda work: work(tx), parent, matches.query, back)))
    ):
        what = f"It would lack {name}, which was withdrawn from subjob {lacking[name]} and has come back"
        yield Flaw(f"{what}. Run `dirac-wms redo {name}`", lacking[name])
