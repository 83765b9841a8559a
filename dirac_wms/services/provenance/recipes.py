"""Works out all that an attempt was given. Paths and order are those of `services.staging.stage_in`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import msgspec
import sqlalchemy as sa

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.spec import Needs, Payload
from dirac_wms.db.tables import queues
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.jobdb.remake_record import Ingredient
from dirac_wms.services.jobdb.submission import Stored
from dirac_wms.services.provenance.history import JobHistory, Run
from dirac_wms.services.staging.assignments import Lease, assignment
from dirac_wms.services.staging.merge_inputs import MergeInputs, Source
from dirac_wms.services.staging.stage_in import data_paths
from dirac_wms.wire.messages import Assignment

_NEEDS = sa.select(queues.c.needs).where(queues.c.id == sa.bindparam("queue"))


@dataclass(frozen=True, slots=True)
class Recipe:
    run: Run
    stored: Stored
    payload: Payload
    needs: Needs
    assignment: Assignment  # with no key
    ingredients: list[Ingredient]

    @property
    def archives(self) -> dict[str, str]:
        """Its part of the submission's input sandbox."""
        names = (item["name"] for item in self.assignment["inputs"])
        return {
            key: self.stored.inputs[key] for key in (jdl.input_key(self.payload.folder, n) for n in names)
        }


class Recipes:
    """For one request."""

    def __init__(self, db: JobDb, descriptions: Descriptions, past: JobHistory) -> None:
        self.past = past
        self._db = db
        self._descriptions = descriptions
        self._needs: dict[int, Needs | None] = {}

    def stored(self, run: Run) -> Stored:
        return self._descriptions.of(run.job).stored

    def of(self, run: Run) -> Recipe:
        job, descriptions = run.job, self._descriptions
        submission, payload = descriptions.of(job), descriptions.payload(job)
        needs = self._matched_needs(run) or replace(submission.needs(job), cores=run.row.cores)
        queue = Queue(run.row.queue_id, job.owner, job.owner_group, needs)
        told = assignment(Lease(job, run.row.number, "", queue), descriptions, None)
        if remake := submission.stored.remake:
            self.past.load(item.job_id for item in remake.ingredients if item.job_id)
            ingredients = [self._as_given(run, item) for item in remake.ingredients]
        else:
            data = self._merged(run) if job.is_merge else self._data(run, payload)
            ingredients = [*_remote(run, payload), *self._from_nodes(run, payload), *data]
        if payload.inherits_metadata:
            # Its inputs' metadata may have changed since.
            given = tuple(descriptions.output_metadata(job).items())
            payload = replace(payload, output_metadata=given, inherits_metadata=False, required_metadata=())
        return Recipe(run, submission.stored, payload, needs, told, ingredients)

    def _matched_needs(self, run: Run) -> Needs | None:
        """Its queue has them as they were then, whatever `modify` or a retry has made of them since."""
        queue_id = run.row.queue_id
        if queue_id not in self._needs:
            text = self._db.read(lambda tx: tx.scalar(_NEEDS, queue=queue_id))
            self._needs[queue_id] = msgspec.json.decode(text, type=Needs) if text else None
        return self._needs[queue_id]

    def _as_given(self, run: Run, item: Ingredient) -> Ingredient:
        if item.in_catalogue:
            return msgspec.structs.replace(item, sha256=run.read.get(item.name, item.sha256))
        if item.job_id and not item.attempt and (source := self.past.share_state(item.job_id, run)):
            return msgspec.structs.replace(item, attempt=source.row.number)
        return item

    def _data(self, run: Run, payload: Payload) -> Iterator[Ingredient]:
        names = self._descriptions.input_data(run.job, payload) or []
        for name, path in data_paths(names).items():
            yield Ingredient(path, "data", name, run.read.get(name, ""))

    def _from_nodes(self, run: Run, payload: Payload) -> Iterator[Ingredient]:
        wanted = defaultdict(list)
        for node, name in payload.node_inputs:
            wanted[run.job.id - run.job.position + node].append(name)
        self.past.load(wanted)
        for job_id, names in sorted(wanted.items()):
            if source := self.past.share_state(job_id, run):
                made = self._descriptions.payload(source.job)
                logs = {made.stderr: "stderr", made.stdout: "stdout"}
                for name in (name for name in names if name in logs):
                    yield _output(source, logs[name], Ingredient(base_name(name), "sandbox"))
                if (
                    members := tuple(name for name in names if name not in logs)
                ) and "output" in source.files:
                    yield _output(source, "output", Ingredient("", "sandbox", members=members))

    def _merged(self, run: Run) -> Iterator[Ingredient]:
        def look(job_ids: Sequence[int]) -> Iterator[Source]:
            self.past.load(job_ids)
            for source in filter(None, (self.past.share_state(job_id, run) for job_id in job_ids)):
                yield Source(source.job, source.row.number, source.files, source.made)

        inputs = MergeInputs(run.job, self._descriptions, look)
        return (item for source in inputs.sources() for item in inputs.ingredients(source))


def base_name(name: str) -> str:
    return PurePosixPath(name).name


def _remote(run: Run, payload: Payload) -> Iterator[Ingredient]:
    for entry in payload.remote_inputs:
        name = logical_names.clean(entry) if logical_names.is_logical(entry) else entry
        yield Ingredient(base_name(name), "sandbox", name, run.read.get(name, ""))


def _output(source: Run, kind: str, where: Ingredient) -> Ingredient:
    return msgspec.structs.replace(where, job_id=source.job.id, attempt=source.row.number, kind=kind)
