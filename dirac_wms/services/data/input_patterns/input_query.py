"""What InputDataQuery adds to the resolution of InputData."""

from collections.abc import Sequence

from dirac_wms.db.database import Transaction
from dirac_wms.jdl.classads.metadata_query import Query
from dirac_wms.services.common.steps import Read, Steps, read_chunks
from dirac_wms.services.data import groups
from dirac_wms.services.data.file_search import readable_by
from dirac_wms.services.data.metadata.search import unknown_key
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.replicas import files_named
from dirac_wms.services.jobdb.jobs import Job


def absent_names(read: Read, job: Job, names: Sequence[str]) -> Steps[list[tuple[str, bool]]]:
    """The named files that the query can't be put to, each with whether it may yet come."""

    def look(tx: Transaction, some: Sequence[str]) -> list[tuple[str, bool]]:
        files = files_named(tx, some)
        absent = [n for n in some if n not in files or not files[n].readable_by(job.owner, job.owner_group)]
        foreign = groups.foreign_names(tx, job.owner_group, absent)
        return [(name, name not in files and name not in foreign) for name in absent]

    return read_chunks(read, look, names)


def query_problem(read: Read, job: Job, files: PatternSet, query: Query, has_match: bool) -> Steps[str]:
    """A key that no file has is taken for a mistake even if files match, as all do with `isUndefined`."""
    if key := (yield from unknown_key(read, files, readable_by(job.owner, job.owner_group), query.keys)):
        return f"InputDataQuery has {key}, which no file of InputData has, and no job or upload will add one"
    if not has_match:
        return (
            f"No file of InputData matches InputDataQuery, {query.brief}, and no job or upload will add one"
        )
    return ""
