"""Finds what would make an open-ended campaign's result wrong, before it closes.

It took each file as that was then. By now an earlier stage may have been redone, or a file replaced.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput
from dirac_wms.core.progress import Progress
from dirac_wms.core.states import LEASED, State
from dirac_wms.db.database import FORCE_PRIMARY, KEYS, Transaction
from dirac_wms.db.tables import jobs
from dirac_wms.services.common.steps import Read, Steps, read_chunks
from dirac_wms.services.data import lineage
from dirac_wms.services.data.input_patterns.double_counting import require_once
from dirac_wms.services.data.input_patterns.pending_inputs import Suppliers
from dirac_wms.services.data.replicas import files_named, superseded_among
from dirac_wms.services.growing.open_ended.matches import Matches
from dirac_wms.services.growing.open_ended.rows import IntakeRows
from dirac_wms.services.jobdb.jobs import Job

_FILES_A_READ = 1000
_ATTEMPTS = (
    sa.select(jobs.c.id, jobs.c.attempts, jobs.c.state)
    .where(jobs.c.id.in_(KEYS))
    .with_hint(jobs, FORCE_PRIMARY, "mysql")
)


class Flaw(NamedTuple):
    reason: str
    subjob_id: int = 0  # whose running again may mend it


class _Taken(NamedTuple):
    name: str
    job_id: int  # that made it


def find_flaw(matches: Matches, rows: IntakeRows, seen: Progress, read_archive: Read) -> Steps[Flaw | None]:
    read, subjobs = matches.read, range(seen.first_id, seen.first_id + seen.leaves)
    size = max(_FILES_A_READ * seen.leaves // max(seen.files_taken or 0, 1), 1)
    stale = yield from read_chunks(
        read, lambda tx, some: stale_reads(tx, matches.parent, some), subjobs, size
    )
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


def stale_reads(tx: Transaction, parent: Job, subjob_ids: Sequence[int]) -> Iterator[Flaw]:
    """A file that a user has removed since is no flaw, as what is processed is often cleaned up."""
    counting = LEASED | {State.OUTPUTREADY}
    attempts = {(row.id, row.attempts) for row in tx.rows_in(_ATTEMPTS, subjob_ids) if row.state in counting}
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
