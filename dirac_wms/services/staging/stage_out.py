"""Gives an attempt's output places of its own on storage elements, and publishes them if it is accepted."""

import re
import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, Conflict, NotPermitted, TooLarge, Unavailable
from dirac_wms.core.limits import JOB_FILES, METADATA_VALUES
from dirac_wms.core.metadata import Metadata
from dirac_wms.core.spec import Payload
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.db.tables import files, loose_files
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data import lineage, replicas
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.data.metadata.inheritance import of_outputs
from dirac_wms.services.data.metadata.rows import add_metadata, metadata_of
from dirac_wms.services.data.output_names import claims
from dirac_wms.services.data.output_names.naming import Producer
from dirac_wms.services.data.output_names.output_listing import namer_of
from dirac_wms.services.data.output_names.producers import (
    DROP_CLAIMS,
    load_producers,
    note_written,
    with_remakes,
)
from dirac_wms.services.data.output_names.sample_merges import OtherMerges, other_merges
from dirac_wms.services.data.redone import new_results
from dirac_wms.services.data.writable_names import require_writable
from dirac_wms.services.jobdb import job_metadata
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.job_metadata import Side
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.staging.stage_in import PlaceFinder
from dirac_wms.services.staging.tickets import Ticket, Tickets
from dirac_wms.services.staging.transfers import Claim
from dirac_wms.storage.element import SERVER
from dirac_wms.storage.sandboxes import Upload, check_sha256
from dirac_wms.wire.checksums import Checksums
from dirac_wms.wire.staging import Check, NewFile, Place, Stored

_PLANNED = sa.select(loose_files).where(
    loose_files.c.job_id == sa.bindparam("job"), loose_files.c.number == sa.bindparam("number")
)
_PLANNED_SINCE = _PLANNED.where(loose_files.c.id > sa.bindparam("last")).order_by(loose_files.c.id)
FILES_A_TRANSACTION = 1000


class _Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str  # in the attempt's folder
    logical_name: str  # empty for the output archive
    size: int
    sha256: str
    remade: bool = False  # it takes the place of a lost file
    problem: str = ""  # why it can't have that name
    differs: bool = False  # from the lost file
    has_metadata: bool = False  # which is stored once for the job


class Published(NamedTuple):
    """All are empty as a rule."""

    clash: str = ""  # why the job is to fail
    remark: str = ""  # for the status of a job that succeeds
    addition: str = ""  # to the end of that status


def _without_path(error: Unavailable, ticket: Ticket) -> str:
    """The path is new with each attempt, and would keep equal causes from being counted together."""
    return error.message.replace(repr(ticket.path), "it").replace(ticket.path, "...")


class StageOut:
    def __init__(
        self,
        db: JobDb,
        descriptions: Descriptions,
        stores: Stores,
        tickets: Tickets,
        settings: ServerSettings,
    ) -> None:
        self._db = db
        self._descriptions = descriptions
        self._stores = stores
        self._tickets = tickets
        self._settings = settings

    def places(self, claim: Claim, new_files: Sequence[NewFile]) -> list[list[Place]]:
        job, reach = self._db.read(lambda tx: (claim.verify_open(tx), claim.reach(tx)))
        payload = self._descriptions.payload(job)
        plans = self._plans(job, payload, new_files)
        metadata = self._metadata(job, payload, sum(bool(plan.logical_name) for plan in plans))
        data_elements = self._stores.for_output(payload.output_se)
        archive_elements = [*(name for name in reach.close[:1] if name in self._stores), SERVER]

        earlier: dict[tuple[str, str], str] = {}  # the paths that this call or another has given out
        last_id = 0

        def catch_up(tx: Transaction) -> None:
            nonlocal last_id
            for row in tx.rows(_PLANNED_SINCE, job=job.id, number=claim.number, last=last_id):
                earlier[row.plan, row.element], last_id = row.path, row.id

        def reserve(ledger: Ledger, some: Sequence[_Plan]) -> list[list[Ticket]]:
            tx = ledger.tx
            ledger.lock([job.id])
            claim.verify_open(tx)
            catch_up(tx)
            if metadata is not None:
                job_metadata.save(tx, job.id, Side.OUTPUT, metadata)
            tickets, rows = [], []
            for plan in some:
                text, choices = msgspec.json.encode(plan).decode(), []
                for element in dict.fromkeys(data_elements if plan.logical_name else archive_elements):
                    path = earlier.get((text, element))
                    if not path:
                        path = replicas.managed_path(
                            job.owner_group, job.owner, plan.name or f"{job.id}.tar.gz"
                        )
                        rows.append(
                            {
                                "element": element,
                                "path": path,
                                "job_id": job.id,
                                "number": claim.number,
                                "plan": text,
                                "due_at": tx.now + self._grace(plan),
                            }
                        )
                    choices.append(Ticket(element, path, plan.sha256, plan.size, write=True))
                tickets.append(choices)
            tx.insert(loose_files, rows)
            return tickets

        if len(plans) > FILES_A_TRANSACTION:
            self._db.read(catch_up)
        finder = PlaceFinder(self._stores, self._tickets, claim, reach)
        return [
            [place for ticket in choices for place in finder.places([ticket])]
            for some in chunks(plans, FILES_A_TRANSACTION)
            for choices in self._db.change(partial(reserve, some=some))
        ]

    def redeem(self, claim: Claim, text: str) -> Ticket:
        return self._tickets.redeem(claim, text, write=True)

    def keep(self, ticket: Ticket, upload: Upload) -> None:
        upload.flush()
        try:
            self._stores[ticket.element].write(ticket.path, upload.path, ticket.sha256)
        except Unavailable as error:
            raise Unavailable(_without_path(error, ticket), **error.details) from None

    def check(self, ticket: Ticket, adler32: str, md5: str) -> Check:
        """Of a file that the pilot wrote directly. It may take as long as reading that."""
        expected = Checksums(size=ticket.size, sha256=ticket.sha256, adler32=adler32, md5=md5)
        try:
            if self._stores[ticket.element].holds(ticket.path, expected):
                return {}
        except Unavailable as error:
            return {"problem": f"the copy can't be verified: {_without_path(error, ticket)}"}
        return {"problem": "the copy is missing or has the wrong checksum"}

    def _grace(self, plan: _Plan) -> float:
        """A stale pilot may still be writing, and a file deleted too soon would come back unlisted."""
        return 2 * self._settings.lease_seconds + plan.size / 1e6

    def _metadata(self, job: Job, payload: Payload, files: int) -> Metadata | None:
        """None if there are no files, or its JDL gives them none."""
        if not (files and _gives_metadata(payload)):
            return None
        metadata = of_outputs(payload, self._db.read(lambda tx: job_metadata.load(tx, job.id, Side.INPUT)))
        if files * len(metadata) > METADATA_VALUES:
            raise TooLarge(
                f"a job's output files may have at most {METADATA_VALUES:,} metadata values in all"
            )
        return metadata

    def _plans(self, job: Job, payload: Payload, new_files: Sequence[NewFile]) -> list[_Plan]:
        if len(new_files) > JOB_FILES:
            raise TooLarge(f"OutputData matches more than {JOB_FILES:,} files")
        submission = self._descriptions.get(job.root_id)
        namer, remake = namer_of(job, submission), submission.stored.remake
        lost = {PurePosixPath(name).name: name for name in remake.files} if remake else {}
        plans, sources = {}, dict[str, str]()
        for file in new_files:
            local = file["name"]
            if local and not payload.output_data:
                raise BadInput("this job has no OutputData")
            if not 0 <= file["size"] <= self._settings.max_file_bytes:
                raise TooLarge(f"{local} is larger than the limit of {self._settings.max_file_gb:g} GB")
            if local in plans:
                raise BadInput(f"the pilot names the output {local[:200]!r} twice")
            remade = lost.get(PurePosixPath(local).name)
            name = remade or (local and namer.name(job.id, job.position, payload, local))
            other = sources.setdefault(name, local)
            problem = _problem(name) if other == local else f"both {other} and {local} would be {name}"
            sha256 = check_sha256(file["sha256"])
            differs = bool(remake and remade and remake.files[remade] != sha256)
            plans[local] = _Plan(
                local,
                name,
                file["size"],
                sha256,
                bool(remade),
                problem,
                differs,
                bool(name) and _gives_metadata(payload),
            )
        return list(plans.values())


def _gives_metadata(payload: Payload) -> bool:
    return payload.inherits_metadata or bool(payload.output_metadata)


def _problem(name: str) -> str:
    try:
        if name:
            logical_names.clean_new(name)
    except BadInput as error:
        return error.message
    return ""


def publish(ledger: Ledger, job: Job, stored: Sequence[Stored]) -> Published:
    """Registers all of a successful attempt's files. Raises BadInput before changing anything.

    If one can't have its name they all go to a folder for clashes, and the job is to fail.
    """
    tx = ledger.tx
    planned = {}
    for row in tx.rows(_PLANNED.order_by(loose_files.c.id), job=job.id, number=job.attempts):
        plan = msgspec.json.decode(row.plan, type=_Plan)
        planned[plan.name, row.element] = (plan, row)
    elements = {item["name"]: item["element"] for item in stored}
    if not planned.keys() >= elements.items():
        raise BadInput("The pilot stored output in a place that it wasn't given")
    chosen = [planned[key] for key in elements.items()]
    data = [_Output(plan, row.element, row.path) for plan, row in chosen if plan.logical_name]
    producer, cause = load_producers(tx, [job.root_id]).get(job.root_id), ""
    others = other_merges(tx, producer, job.id) if producer else OtherMerges()
    if others.writer and producer:
        # Its files stay loose, and so are deleted.
        data, chosen = [], [(plan, row) for plan, row in chosen if not plan.logical_name]
        producer = producer._replace(replaces=False)
    of_sample = [] if others.writer else sorted(others.job_ids)
    try:
        readers = _require_names(tx, job, [output.plan for output in data])
        taken = _replaceable(tx, job, producer, [output.plan for output in data], of_sample)
    except Conflict as error:
        folder, made = _keep_aside(ledger, job, data)
        cause = f"Its output is in {folder}, because {error.message}"
    else:
        made = _register(ledger, job, producer, data, taken, readers, of_sample)
    for plan, row in chosen:
        if not plan.logical_name:
            this = (files.c.job_id == job.id, files.c.number == job.attempts, files.c.kind == "output")
            tx.execute(files.delete().where(*this))
            tx.insert_row(
                files,
                job_id=job.id,
                number=job.attempts,
                kind="output",
                size=plan.size,
                sha256=plan.sha256,
                element=row.element,
                path=row.path,
            )
    tx.change_in(replicas.DROP_LOOSE, [row.id for _, row in chosen])
    lineage.record(tx, job.id, job.attempts, "made", made)
    if others.writer:
        return Published(addition=f"; its MergeOutputData is left to job {others.writer}, which extends it")
    differing = [output.plan.logical_name for output in data if output.plan.differs]
    more = f", as do {len(differing) - 1} more" if len(differing) > 1 else ""
    return Published(
        cause, f"Finished, but {differing[0]} differs from the lost file{more}" if differing else ""
    )


class _Output(NamedTuple):
    plan: _Plan
    element: str
    path: str

    def arrival(self, job: Job, name: str, group: str = "") -> replicas.Arrival:
        size, sha256, group = self.plan.size, self.plan.sha256, group or job.owner_group
        file = replicas.DataFile(0, name, job.owner, group, size, sha256, job.id, job.attempts)
        return replicas.Arrival(file, self.element, self.path)


def _require_names(tx: Transaction, job: Job, plans: Sequence[_Plan]) -> dict[str, str]:
    """Raises Conflict. Returns the inherited names, each with the group that goes on reading it."""
    for plan in (plan for plan in plans if plan.problem):
        raise Conflict(plan.problem)
    # A lost file that was stored before the folder was a group's can still be made again.
    new = [plan.logical_name for plan in plans if not plan.remade]
    try:
        return require_writable(tx, job.owner, job.owner_group, new)
    except NotPermitted as error:
        raise Conflict(error.message) from None


def _replaceable(
    tx: Transaction, job: Job, producer: Producer | None, plans: Sequence[_Plan], of_sample: Sequence[int]
) -> dict[str, replicas.DataFile]:
    """Other jobs' files that have these names: lost ones that it remakes, or those of ReplaceOutput."""
    named = {plan.logical_name: plan for plan in plans}
    replicas.require_no_clash(tx, list(named))
    share_state = replicas.files_named(tx, named, lock=True)
    own = [*with_remakes(tx, [job.id]), *of_sample] if share_state else ()
    taken = {name: file for name, file in share_state.items() if file.job_id not in own}
    for file in taken.values():
        plan = named[file.name]
        may_remake = plan.remade and (file.sha256 == plan.sha256 or not file.usable)
        may_replace = producer and producer.replaces and not producer.has(file.job_id)
        if file.owner != job.owner or not (may_remake or may_replace):
            raise Conflict(f"{file.name} exists already")
    if named and producer and (taker := claims.successor(tx, producer, job.id)):
        raise Conflict(f"job {taker} has taken the name {min(named)}")
    return taken


def _register(
    ledger: Ledger,
    job: Job,
    producer: Producer | None,
    data: Sequence[_Output],
    taken: dict[str, replicas.DataFile],
    readers: dict[str, str],
    of_sample: Sequence[int],
) -> list[replicas.DataFile]:
    tx, arrivals, mended = ledger.tx, [], []
    kept: dict[str, Metadata] = {}  # of lost files that come back with other content
    own = {file.id: file for file in replicas.files_made_by(tx, with_remakes(tx, [job.id]))}
    retired = {file.id: file for file in replicas.files_made_by(tx, of_sample)}
    if producer and producer.replaces:
        retired |= {file.id: file for file in claims.superseded(tx, producer, job.id)}
    for output in data:
        plan, old = output.plan, taken.get(output.plan.logical_name)
        if old and plan.remade and old.sha256 == plan.sha256:
            # It is the same file, so it keeps its history.
            others = [r for r in old.replicas if r not in old.usable and r.element != output.element]
            replicas.drop_replicas(ledger, old, others)
            replicas.add_replica(ledger, old, output.element, output.path, managed=True)
            mended.append(old)
            continue
        if old and plan.remade:
            kept[old.name] = metadata_of(tx, [old.id])[old.id]
            replicas.retire_files(ledger, [old])
        elif old:
            retired[old.id] = old
        group = old.owner_group if old and plan.remade else readers.get(plan.logical_name, "")
        arrivals.append(output.arrival(job, plan.logical_name, group))
    before = new_results.retire_own(ledger, job, list(own.values()))
    replicas.retire_files(ledger, [file for file in retired.values() if file.id not in own], job.root_id)
    replicas.add_files(ledger, arrivals)
    ids = {arrival.file.name: arrival.file.id for arrival in arrivals}
    for name, metadata in kept.items():
        add_metadata(tx, [ids.pop(name)], metadata)
    if any(output.plan.has_metadata for output in data):
        add_metadata(tx, list(ids.values()), job_metadata.load(tx, job.id, Side.OUTPUT))
    new_results.note_results(ledger, job, before, [arrival.file for arrival in arrivals])
    tx.change_in(DROP_CLAIMS, [job.id, *of_sample] if producer else [])
    if producer and (data or retired or own) and not producer.wrote:
        note_written(tx, producer.job_id)
    return mended + [arrival.file for arrival in arrivals]


def _keep_aside(ledger: Ledger, job: Job, data: Sequence[_Output]) -> tuple[str, list[replicas.DataFile]]:
    """Under names that nothing has, which are the files' own where they can be."""
    home, bases = logical_names.home(job.owner_group, job.owner), dict[str, _Output]()
    for number, output in enumerate(data):
        base = re.sub(r"[*?\[]", "_", "".join(filter(str.isprintable, PurePosixPath(output.plan.name).name)))
        base = base.encode()[-200:].decode(errors="ignore")
        while base in bases or not base.strip("."):
            base = f"{number}-{base}"
        bases[base] = output
    folders = (
        f"clashes/{job.id}",
        f"clashes/{job.id}-{job.attempts}",
        f"clashes-{secrets.token_hex(8)}/{job.id}",
    )
    for folder in (f"{home}/{each}/" for each in folders):
        arrivals = [output.arrival(job, folder + base) for base, output in bases.items()]
        above = [name[:-1] for name in logical_names.folders_above(folder)]
        if not (replicas.any_within(ledger.tx, [folder]) or replicas.files_named(ledger.tx, above)):
            break
    replicas.add_files(ledger, arrivals)
    return folder, [arrival.file for arrival in arrivals]
