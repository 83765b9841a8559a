"""What each subjob was given to do, so that it is compared only with its like, and by its amount."""

import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dirac_wms.core import logical_names
from dirac_wms.core.campaigns.progress import Progress
from dirac_wms.core.campaigns.run_lengths import Run
from dirac_wms.core.errors import JdlError
from dirac_wms.db.database import KEYS
from dirac_wms.db.tables import catalogue
from dirac_wms.jdl.job import value_of
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb
from dirac_wms.services.jobdb.submission import Submission

# Beyond so many files at once, each subjob's bytes are reckoned from some of its files.
_MOST_FILES_SIZED, _FEWEST_EACH = 5000, 5
_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?")
_SIZES = (
    catalogue.select().with_only_columns(catalogue.c.name, catalogue.c.size).where(catalogue.c.name.in_(KEYS))
)


class _Workload(NamedTuple):
    kind: Hashable
    work: tuple[float, ...]  # events, stated seconds, files and bytes


class Workloads:
    def __init__(self, db: JobDb, descriptions: Descriptions) -> None:
        self._db = db
        self._descriptions = descriptions
        self._known: Cache[int, _Workload] = Cache(20_000)

    def described(self, parent: Progress, runs: Sequence[Run]) -> list[Run]:
        """The runs with their kind and work. Call it outside any transaction."""
        found = {run.job_id: known for run in runs if (known := self._known.get(run.job_id))}
        if new := sorted({run.job_id for run in runs} - found.keys()):
            submission = self._descriptions.get(parent.job_id)
            inputs = self._inputs(parent, submission, new)
            for job_id in new:
                kind, stated = _from_jdl(submission, job_id - parent.first_id)
                found[job_id] = self._known.put(job_id, _Workload(kind, (*stated, *inputs[job_id])))
        return [run._replace(kind=found[run.job_id].kind, work=found[run.job_id].work) for run in runs]

    def _inputs(
        self, parent: Progress, submission: Submission, ids: list[int]
    ) -> dict[int, tuple[int, float]]:
        """Each one's files and bytes."""
        most = max(_MOST_FILES_SIZED // len(ids), _FEWEST_EACH)
        chosen = {}
        for job_id in ids:
            names = self._names(parent, submission, job_id)
            chosen[job_id] = len(names), names[:: len(names) // (most + 1) + 1]
        wanted = sorted({name for _, some in chosen.values() for name in some})
        rows = self._db.read(lambda tx: tx.rows_in(_SIZES, wanted)) if wanted else []
        sizes = {row.name: row.size for row in rows}
        return {
            job_id: (count, count * sum(sizes.get(name, 0) for name in some) / max(len(some), 1))
            for job_id, (count, some) in chosen.items()
        }

    def _names(self, parent: Progress, submission: Submission, job_id: int) -> Sequence[str]:
        """Empty if all the subjobs read the same."""
        description, index = submission.description.at(job_id - parent.first_id)
        if description.kind == "files":
            return self._descriptions.group(parent.job_id, job_id - parent.first_id)
        sources = filter(None, map(description.fields(index).get, ("InputData", "InputDataQuery")))
        if not any(source.slots or description.node_names for source in sources):
            return ()
        payload = description.payload(index, job_id)
        names = [logical_names.clean(name, patterns=True) for name in payload.input_data]
        if not (payload.input_query or any(map(logical_names.is_pattern, names))):
            return names
        row = self._db.read(lambda tx: tx.row(SELECT_JOBS, keys=[job_id]))
        return (row and self._descriptions.input_data(Job.from_row(row), payload)) or ()


def _from_jdl(submission: Submission, position: int) -> tuple[Hashable, tuple[float, float]]:
    """Its kind, and its events and stated seconds. Subjobs of two blocks are never alike."""
    description, index = submission.description.at(position)

    def value(name: str) -> Any:
        with suppress(JdlError):  # `modify` may have replaced a wrong one
            return value_of(description.fields(index), name, (index, "%j", ()))

    events = description.merge_job.events if description.kind == "events" else None
    amounts = (
        events.range_of(index).events if events else value("NbEvents") or 0,
        value("CPUTime") or value("WallTime") or 0,
    )
    command = repr(value("Executable"))
    if description.node_names:
        command += repr([value(name) for name in ("Arguments", "Environment", "InputSandbox", "StdInput")])
    inputs = len(submission.awaited(position))
    # Nodes are alike if they differ only in numbers, such as a seed. But step1.sh isn't step2.sh.
    program = value("Executable") if description.node_names else None
    block = None if description.node_names else submission.merge_tree.block(position).number
    return hash((block, program, _NUMBER.sub("0", command), inputs, value("NumberOfProcessors"))), amounts
