"""Tells a pilot what an attempt needs beyond its sandbox, and every way to get each file."""

import base64
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, BinaryIO, Literal

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, StaleAttempt, WmsError
from dirac_wms.core.limits import JOB_FILES
from dirac_wms.core.metadata import Metadata
from dirac_wms.core.spec import Payload
from dirac_wms.core.states import State
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.services.common.cache import Cache
from dirac_wms.services.common.steps import Steps, at_once
from dirac_wms.services.data import lineage
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.metadata.inheritance import shared_by_files, shared_by_subjobs
from dirac_wms.services.data.missing_inputs import FILE_SOURCE, JOB_SOURCE, redo_lost_outputs
from dirac_wms.services.data.replicas import DataFile, files_named
from dirac_wms.services.jobdb import job_metadata
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.sandboxes.outputs import EMPTY_SHA256, published
from dirac_wms.services.staging.current_inputs import require_current
from dirac_wms.services.staging.merge_inputs import MergeInputs, Source
from dirac_wms.services.staging.tickets import Ticket, Tickets
from dirac_wms.services.staging.transfers import Claim, Reach
from dirac_wms.storage.sandboxes import SandboxStore
from dirac_wms.wire.checksums import is_adler32
from dirac_wms.wire.staging import FileToken, InputPage, Place, StagedInput

log = logging.getLogger(__name__)

_FILES_A_PAGE = 2000
_JOBS_A_PAGE = 200


class PlaceFinder:
    """The places at which one attempt can reach a file."""

    def __init__(self, stores: Stores, tickets: Tickets, claim: Claim, reach: Reach) -> None:
        self._stores = stores
        self._tickets = tickets
        self._claim = claim
        self._reach = reach

    def places(self, choices: Sequence[Ticket]) -> list[Place]:
        """The site's own storage first, then others that the node can call, then through the server."""
        stores, (close, checks) = self._stores, self._reach
        through = {
            ticket: self._tickets.place(self._claim, ticket)
            for ticket in choices
            if checks or not is_adler32(ticket.sha256)
        }
        direct = []
        for ticket in sorted(through, key=lambda ticket: ticket.element not in close):
            kind = stores.types.get(ticket.element, "server")
            if kind == "server" or (kind == "folder" and ticket.element not in close):
                continue
            place = stores[ticket.element].place(ticket.path, ticket.write)
            if ticket.write or place["way"] == "token":
                if not checks:
                    continue
                place["ticket"] = through[ticket]["address"]
            direct.append(place)
        return [*direct, *through.values()]


class StageIn:
    def __init__(
        self, db: JobDb, descriptions: Descriptions, stores: Stores, sandboxes: SandboxStore, tickets: Tickets
    ) -> None:
        self._db = db
        self._descriptions = descriptions
        self._stores = stores
        self._sandboxes = sandboxes
        self._tickets = tickets
        # By attempt, its files and their paths, which each page would otherwise work out again.
        self._long_lists: Cache[tuple[int, int], tuple[list[str], dict[str, str]]] = Cache(4 * JOB_FILES)

    def page(self, claim: Claim, after: int) -> InputPage:
        job, reach = self._db.read(lambda tx: (claim.verify_open(tx), claim.reach(tx)))
        finder, payload = (
            PlaceFinder(self._stores, self._tickets, claim, reach),
            self._descriptions.payload(job),
        )
        items = (
            []
            if after
            else [*self._sandbox_items(job, payload, finder), *self._node_items(job, payload, finder)]
        )
        more, following = (
            self._merge_page(job, finder, after)
            if job.is_merge
            else self._data_page(job, payload, finder, after)
        )
        if not following and (lacked := self._note_metadata(claim, job, payload)):
            # As for a file that is gone, the attempt is lost, and the Optimizer then says what is wrong.
            more.append({"name": lacked, "path": "", "places": [], "role": "sandbox"})
        # The page was read in several steps, and is true only if the attempt outlived them all.
        self._db.read(claim.verify_open)
        return {"items": items + more, "next": following}

    def open(self, claim: Claim, text: str) -> BinaryIO:
        ticket = self._tickets.redeem(claim, text, write=False)
        return (
            self._stores[ticket.element].open(ticket.path)
            if ticket.element
            else self._sandboxes.open(ticket.sha256)
        )

    def file_token(self, claim: Claim, text: str) -> FileToken:
        """For reading or writing, as the ticket says. It waits for the storage element."""
        ticket = self._tickets.redeem(claim, text, write=None)
        try:
            return self._stores[ticket.element].file_token(ticket.path, ticket.write)
        except WmsError as error:
            # The way through the server comes next, and tells the job if the trouble lasts.
            log.warning("%s", error.message)
            return {}

    def _note_metadata(self, claim: Claim, job: Job, payload: Payload) -> str:
        """Stores what its input agrees on, if it or its merge inherits that. Says why it can't."""
        submission = self._descriptions.get(job.root_id)
        description = submission.part(job)
        if job.is_merge:
            if not (payload.inherits_metadata and submission.is_final_merge(job)):
                return ""
            steps: Steps[Metadata | None] = shared_by_subjobs(
                self._db.read, job, payload, submission.merge_tree.leaves(job.position)
            )
        else:
            is_for_merge = description.merge and "InheritMetadata" in description.merge_job.fields
            if not (payload.input_data and (payload.inherits_metadata or is_for_merge)):
                return ""
            names = self._descriptions.input_data(job, payload) or []
            steps = shared_by_files(self._db.read, job, payload, names)
        try:
            shared = at_once(steps)
        except BadInput as error:
            return f"the metadata of its input ({error.message})"
        if shared is None:
            return "the metadata of an input file"

        def save(ledger: Ledger) -> str:
            ledger.lock([job.id])
            if not claim.verify_open(ledger.tx).second_attempt:
                job_metadata.save(ledger.tx, job.id, job_metadata.Side.INPUT, shared)
            # It is stored once for the job, so it must be true of whichever attempt wins.
            elif job_metadata.load(ledger.tx, job.id, job_metadata.Side.INPUT) != shared:
                return "the metadata of its input, which has changed since the job's other attempt began"
            return ""

        return self._db.change(save)

    def _data_page(
        self, job: Job, payload: Payload, finder: PlaceFinder, after: int
    ) -> tuple[list[StagedInput], int]:
        if not (known := self._long_lists.get((job.id, job.attempts))):
            names = self._descriptions.input_data(job, payload) or []
            known = names, data_paths(names)
            if len(names) > _FILES_A_PAGE:
                self._long_lists.put((job.id, job.attempts), known, len(names))
        names, paths = known
        some = names[after : after + _FILES_A_PAGE]
        files = self._read_files(job, some, are_data=True)
        items = [_data_item(job, name, files.get(name), paths[name], "data", finder) for name in some]
        return items, after + len(some) if after + len(some) < len(names) else 0

    def _read_files(self, job: Job, names: Sequence[str], are_data: bool = False) -> dict[str, DataFile]:
        """Records that the attempt reads those that it may."""
        files = self._db.read(lambda tx: input_versions.unchanged(tx, job, files_named(tx, names)))
        if given := [file for file in files.values() if file.readable_by(job.owner, job.owner_group)]:
            self._db.write(lambda tx: lineage.record(tx, job.id, job.attempts, "read", given))
            require_current(self._db, job, self._descriptions.of(job), given, are_data)
        return files

    def _sandbox_items(self, job: Job, payload: Payload, finder: PlaceFinder) -> Iterator[StagedInput]:
        entries, files = payload.remote_inputs, dict[str, DataFile]()
        names = {entry: logical_names.clean(entry) for entry in entries if logical_names.is_logical(entry)}
        for some in chunks(list(dict.fromkeys(names.values())), _FILES_A_PAGE):
            files |= self._read_files(job, some)
        for entry in entries:
            if name := names.get(entry):
                yield _data_item(job, name, files.get(name), _base_name(name), "sandbox", finder)
            else:
                place: Place = {"element": "", "way": "command", "address": entry}
                yield {"name": entry, "path": _base_name(entry), "places": [place], "role": "sandbox"}

    def _node_items(self, job: Job, payload: Payload, finder: PlaceFinder) -> Iterator[StagedInput]:
        wanted = defaultdict(list)
        for node, name in payload.node_inputs:
            wanted[job.id - job.position + node].append(name)
        for node_job, rows in self._db.read(lambda tx: _results(tx, list(wanted))):
            made, names = self._descriptions.payload(node_job), wanted.pop(node_job.id)
            logs = {made.stderr: "stderr", made.stdout: "stdout"}
            for name in (name for name in names if name in logs):
                yield {
                    **_job_item(node_job, rows.get(logs[name]), _base_name(name), finder),
                    "role": "sandbox",
                }
            members = [name for name in names if name not in logs]
            if members and "output" not in rows and node_job.is_merge:
                yield {
                    "name": f"{members[0]} of job {node_job.id}",
                    "path": "",
                    "places": [],
                    "role": "sandbox",
                }
            elif members and "output" in rows:
                item = _job_item(node_job, rows["output"], "", finder)
                yield {**item, "archive": True, "members": members, "role": "sandbox"}
        for node_id in wanted:
            yield {"name": f"the output of job {node_id}", "path": "", "places": [], "role": "sandbox"}

    def _merge_page(self, job: Job, finder: PlaceFinder, after: int) -> tuple[list[StagedInput], int]:
        """`after` is the index of the first subjob that earlier pages didn't reach."""
        rows: dict[int, dict[str, Any]] = {}

        def look(job_ids: Sequence[int]) -> list[Source]:
            found, made = self._db.read(lambda tx: (_results(tx, job_ids), lineage.uses(tx, job_ids, "made")))
            rows.update((one.id, kinds) for one, kinds in found)
            return [
                Source(one, one.attempts, kinds, dict(made[one.id, one.attempts])) for one, kinds in found
            ]

        inputs = MergeInputs(job, self._descriptions, look)
        sources = list(islice(inputs.sources(after), _JOBS_A_PAGE))
        files = self._catalogue_files(job, sources if inputs.takes_data else [])
        items: list[StagedInput] = []
        for source in sources:
            for item in inputs.ingredients(source):
                content = (
                    _data_item(job, item.name, files[item.name], item.path, "data", finder)
                    if item.name
                    else _job_item(source.job, rows[item.job_id].get(item.kind), item.path, finder)
                )
                items.append({**content, **item.layout()})
        return items, inputs.subjobs(sources[-1]).stop if len(sources) == _JOBS_A_PAGE else 0

    def _catalogue_files(self, merge: Job, sources: list[Source]) -> dict[str, DataFile]:
        """What they made. One whose file is gone or replaced runs again, which ends this attempt."""
        files = self._db.read(lambda tx: files_named(tx, (name for one in sources for name in one.made)))
        whole = {(file.name, file.sha256) for file in files.values() if file.elements}
        if lost := {source.job.id for source in sources if not whole.issuperset(source.made.items())}:
            self._db.change(lambda ledger: redo_lost_outputs(ledger, merge, lost))
            raise StaleAttempt(f"the output of job {min(lost)} is gone, so the merge waits for it again")
        return files


def data_paths(names: Sequence[str]) -> dict[str, str]:
    """Where InputData lies in the job's folder: under its base name, or if two share that, under `data/`."""
    counts = Counter(map(_base_name, names))
    counts["data"] += len(counts) < len(names)
    return {name: _base_name(name) if counts[_base_name(name)] == 1 else f"data{name}" for name in names}


def _base_name(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]


def _results(tx: Transaction, job_ids: Sequence[int]) -> list[tuple[Job, dict[str, Any]]]:
    """Those of the jobs that have a result, in order, each with its rows of `files`."""
    found = [Job.from_row(row) for row in tx.rows_in(SELECT_JOBS, job_ids) if row.state == State.OUTPUTREADY]
    found = [job for job in found if not (job.learned and job.learning.is_void)]
    outputs = published(tx, found)
    return [(job, outputs[job.id][1]) for job in sorted(found, key=lambda job: job.id)]


def _data_item(
    job: Job,
    name: str,
    file: DataFile | None,
    path: str,
    role: Literal["data", "sandbox"],
    finder: PlaceFinder,
) -> StagedInput:
    if not file or not file.readable_by(job.owner, job.owner_group):
        return {"name": name, "path": path, "places": [], "role": role}
    places = finder.places(
        [Ticket(replica.element, replica.path, file.sha256, file.size) for replica in file.usable]
    )
    item: StagedInput = {
        "name": name,
        "path": path,
        "size": file.size,
        "sha256": file.sha256,
        "places": places,
    }
    return {**item, "role": role, "source": f"{FILE_SOURCE}{file.id}"}


def _job_item(source: Job, row: Any, path: str, finder: PlaceFinder) -> StagedInput:
    item: StagedInput = {
        "name": f"the output of job {source.id}",
        "path": path,
        "source": f"{JOB_SOURCE}{source.id}",
    }
    if row is None:
        return {**item, "size": 0, "sha256": EMPTY_SHA256, "data": ""}
    item["size"], item["sha256"] = row.size, row.sha256
    if row.data is not None:
        return {**item, "data": base64.b64encode(row.data).decode()}
    return {
        **item,
        "places": finder.places([Ticket(row.element or "", row.path or "", row.sha256, row.size)]),
    }
