"""Tells open-ended campaigns to close. The File Intake then does it."""

from functools import partial

from dirac_wms.core.campaigns.progress import Closing, Phase, Progress
from dirac_wms.core.limits import PAGE_ROWS
from dirac_wms.core.records import Changes
from dirac_wms.db.database import Transaction
from dirac_wms.services.jobdb.families import sealed
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.open_files import close_subject
from dirac_wms.services.jobdb.parents import load_progress
from dirac_wms.services.jobdb.reader import JobReader, next_page
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.optimizer.dependency_checker import check_again

_PAGE = 500


def close_campaigns(db: JobDb, reader: JobReader, selection: Selection, partly: bool = False) -> Changes:
    """Other jobs in a range or a group are passed over, and so is a campaign that has been told already."""
    reader.check(selection)
    outcome: Changes = {"changed": 0, "refused": []}
    how, named, after = Closing.PARTLY if partly else Closing.WHOLLY, set(selection.ids), 0
    while True:
        page = reader.page(selection, after, _PAGE, _progress)
        for job, is_archived, seen in page:
            if not seen or seen.files_taken is None:
                problem = "it isn't an open-ended campaign" * (job.id in named)
            elif not _is_news(seen, how):
                problem = ""
            elif not is_archived and db.change(partial(_close, job.id, how)):
                outcome["changed"] += 1
                problem = ""
            else:
                problem = "it is archived" * (job.id in named)
            if problem and len(outcome["refused"]) < PAGE_ROWS:
                outcome["refused"].append({"JobID": job.id, "Reason": f"{problem}, so it can't be closed"})
        if not (after := next_page(page, _PAGE)):
            return outcome


def _progress(tx: Transaction, page: list[Job]) -> dict[int, Progress]:
    return load_progress(tx, [job.id for job in page if job.is_parent])


def _is_news(parent: Progress, how: Closing) -> bool:
    return not parent.is_closed and parent.closing not in (how, Closing.PARTLY)


def _close(parent_id: int, how: Closing, ledger: Ledger) -> bool:
    """False if it has just left for the archive."""

    def edit(parent: Progress) -> None:
        if _is_news(parent, how):
            if parent.closing and parent.phase is Phase.REFUSED:
                check_again(parent)  # it may have failed for the files that it can now leave out
            parent.closing = how.value

    ledger.exclude_others()
    if sealed(ledger.tx, [parent_id]) or not load_progress(ledger.tx, [parent_id]):
        return False
    ledger.edit_parent(parent_id, edit)
    ledger.signal([close_subject(parent_id)])
    return True
