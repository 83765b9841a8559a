"""The operations that a DRMAA session needs beyond those on jobs."""

from dirac_wms.api.operations.arguments import Id, Ids, Name
from dirac_wms.api.operations.table import USERS, Context, Effect, Table
from dirac_wms.services.control.marks import Marks
from dirac_wms.services.jobdb.records import Page
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.why.file_systems import FileSystemRecord, file_systems

table = Table()


@table.add(USERS, Effect.READS)
def list_job_categories(c: Context) -> dict[str, str]:
    """The JDL of each job category, by name."""
    return c.wms.settings.job_categories


@table.add(USERS, Effect.READS)
def list_file_systems(c: Context, jdl: str = "") -> list[FileSystemRecord]:
    """The shared file systems of the CEs that could run this job, or of all."""
    return file_systems(c.wms.db, c.wms.filter, c.wms.queue_assigner, c.caller, jdl)


@table.add(USERS, Effect.SUBMITS)
def mark_jobs(c: Context, ids: Ids, mark: Name = "", claimant: Name = "") -> list[int]:
    """Marks jobs for good, and returns those that this claimant was the first to mark."""
    return Marks(c.wms.db).claim(Selection.parse(c.caller, ids), mark, claimant)


@table.add(USERS, Effect.READS)
def list_marked_jobs(c: Context, mark: Name = "", after: Id = 0) -> Page[int]:
    """The jobs on which the caller has put this mark."""
    return Marks(c.wms.db).page(c.caller, mark, after)
