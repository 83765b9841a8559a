"""What a job's outputs take from its inputs with InheritMetadata.

The Optimizer checks it before the job is queued. It is worked out again, and stored, as an attempt is given
its input, since the files may be changed or gone by the time that the output comes.
"""

from collections.abc import Iterable, Sequence

from dirac_wms.core import metadata
from dirac_wms.core.errors import BadInput
from dirac_wms.core.metadata import Metadata
from dirac_wms.core.spec import Payload
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.services.common.steps import QUERY_COST, Read, Steps
from dirac_wms.services.data.metadata.rows import metadata_of
from dirac_wms.services.data.replicas import files_named
from dirac_wms.services.jobdb import job_metadata, samples
from dirac_wms.services.jobdb.jobs import Job

_AT_ONCE = 100


class _Agreement:
    """The keys on which all that it has been shown agree. Raises BadInput if one is required and isn't."""

    def __init__(self, payload: Payload) -> None:
        self._payload = payload
        self._first = ""
        self.shared: Metadata = {}

    def add(self, sources: Iterable[tuple[str, Metadata]]) -> None:
        for source, own in sources:
            if not self._first:
                self._first, self.shared = source, own
            first, other = metadata.by_key(self.shared), metadata.by_key(own)
            for key in self._payload.required_metadata:
                if key.lower() not in other:
                    raise BadInput(f"InheritMetadata needs the key {key}, which {source} lacks")
                if not metadata.is_same(*(pair := (first[key.lower()], other[key.lower()]))):
                    one, another = map(metadata.show_value, pair)
                    raise BadInput(
                        f"InheritMetadata needs one value of {key}, "
                        f"but it is {one} in {self._first} and {another} in {source}"
                    )
            self.shared = metadata.common(self.shared, own)

    def result(self) -> Metadata:
        metadata.require_few_keys(len(of_outputs(self._payload, self.shared)), "this job's output")
        return self.shared


def of_outputs(payload: Payload, shared: Metadata) -> Metadata:
    """`shared` is what its inputs agree on. OutputMetadata goes before that."""
    required = {key.lower() for key in payload.required_metadata}
    wanted = (required or set(metadata.by_key(shared))).difference(payload.withheld_metadata)
    inherited = {key: value for key, value in shared.items() if key.lower() in wanted}
    return metadata.updated(inherited if payload.inherits_metadata else {}, dict(payload.output_metadata))


def shared_by_files(read: Read, job: Job, payload: Payload, names: Sequence[str]) -> Steps[Metadata | None]:
    """None if one of them isn't there for this job to read."""

    def look(tx: Transaction, some: Sequence[str]) -> list[tuple[str, Metadata]]:
        files = [f for f in files_named(tx, some).values() if f.readable_by(job.owner, job.owner_group)]
        known = metadata_of(tx, [file.id for file in files])
        return [(file.name, known[file.id]) for file in files]

    agreement = _Agreement(payload)
    for some in chunks(names, _AT_ONCE):
        found = read(lambda tx: look(tx, some))  # noqa: B023
        yield 3 * QUERY_COST + sum(2 + len(own) for _, own in found)
        if len(found) < len(some):
            return None
        agreement.add(found)
    return agreement.result()


def shared_by_subjobs(read: Read, merge: Job, payload: Payload, subjobs: range) -> Steps[Metadata]:
    """What the inputs agreed on, of all those that have succeeded, at these positions or in earlier parts."""
    agreement, first_id = _Agreement(payload), merge.id - merge.position
    earlier = read(lambda tx: samples.earlier_subjobs(tx, merge.parent_id))
    parts = (*earlier, range(first_id + subjobs.start, first_id + subjobs.stop))
    for some in (some for ids in parts for some in chunks(ids, _AT_ONCE)):
        found = read(lambda tx: job_metadata.inputs_of_succeeded(tx, some))  # noqa: B023
        yield QUERY_COST + sum(2 + len(own) for own in found.values())
        agreement.add((f"the input of subjob {job_id}", own) for job_id, own in found.items())
    return agreement.result()
