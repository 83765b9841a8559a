"""What the ledger keeps for open-ended campaigns: the log of changed files, and the counts of their files."""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from dirac_wms.core.campaigns.progress import Phase, Progress
from dirac_wms.core.records import FileCounts
from dirac_wms.core.states import FINAL, State
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import descriptions, progress
from dirac_wms.db.tables.intake_tables import file_changes

# The section of `descriptions` that says how many files a subjob has.
_FILE_COUNT = -20
_FILE_COUNTS = sa.select(descriptions.c.job_id, descriptions.c.data).where(
    descriptions.c.job_id.in_(KEYS), descriptions.c.section == _FILE_COUNT
)
IS_TAKING = sa.and_(progress.c.phase == Phase.OPEN.value, progress.c.files_taken.is_not(None))
_ANY_TAKING = sa.select(progress.c.job_id).where(IS_TAKING).limit(1)


def close_subject(job_id: int) -> str:
    """What is signalled when the campaign is told to close."""
    return f"close:{job_id}"


def log_changes(tx: Transaction, names: Iterable[str]) -> None:
    """Under the history counter's lock, once a signal has shown that something watches these files."""
    if tx.row(_ANY_TAKING):
        last = counter(tx, "file_changes")
        rows = [{"id": number, "name": name} for number, name in enumerate(sorted(names), last + 1)]
        tx.insert(file_changes, rows)
        set_counter(tx, "file_changes", last + len(rows))


def file_count_section(files: int) -> dict[int, bytes]:
    return {_FILE_COUNT: str(files).encode()}


def file_counts(parent: Progress) -> FileCounts:
    done, failed = parent.files_done or 0, parent.files_failed or 0
    return {
        "Waiting": parent.files_waiting or 0,
        "Processing": (parent.files_taken or 0) - done - failed,
        "Done": done,
        "Failed": failed + (parent.files_refused or 0),
    }


def count_files(tx: Transaction, parent: Progress, steps: Sequence[tuple[int, State, int]]) -> None:
    """Each step is a subjob's id, a state, and whether it has entered that (1) or left it (-1)."""
    ends = [step for step in steps if step[1] in FINAL]
    sizes = dict(tx.rows_in(_FILE_COUNTS, list({job_id for job_id, _, _ in ends})))
    for job_id, state, sign in ends:
        files = sign * int(sizes.get(job_id, 0))
        if state is State.OUTPUTREADY:
            parent.files_done = (parent.files_done or 0) + files
        else:
            parent.files_failed = (parent.files_failed or 0) + files
