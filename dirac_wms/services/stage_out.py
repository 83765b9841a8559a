"""Gives an attempt's output places of its own on storage elements, and publishes them if it is accepted."""

from collections.abc import Sequence
from pathlib import PurePosixPath

import msgspec
import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, Conflict, TooLarge
from dirac_wms.core.limits import JOB_FILES
from dirac_wms.core.spec import Payload
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import files, loose_files
from dirac_wms.services import lineage, replicas
from dirac_wms.services.descriptions import Descriptions
from dirac_wms.services.jobs import Job
from dirac_wms.services.ledger import JobDb, Ledger
from dirac_wms.services.settings import ServerSettings
from dirac_wms.services.stage_in import Ways
from dirac_wms.services.stores import Stores
from dirac_wms.services.tickets import Ticket, Tickets
from dirac_wms.services.transfers import Claim
from dirac_wms.storage.element import SERVER
from dirac_wms.storage.sandboxes import Upload, check_sha256
from dirac_wms.wire.staging import NewFile, Place, Stored

_PLANNED = sa.select(loose_files).where(
    loose_files.c.job_id == sa.bindparam("job"), loose_files.c.number == sa.bindparam("number")
)


class _Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str  # in the attempt's folder
    logical_name: str  # empty for the output archive
    size: int
    sha256: str
    remade: bool = False  # it takes the place of a lost file


def output_name(job: Job, payload: Payload, name: str) -> str:
    """The logical name of a file in the attempt's folder."""
    base = PurePosixPath(name).name
    for entry in filter(logical_names.is_logical, payload.output_data):
        # The built-in merge packs what isn't text under the same name, with `.tar` added.
        if PurePosixPath(entry).name == base or (job.is_merge and f"{PurePosixPath(entry).name}.tar" == base):
            return logical_names.folder(logical_names.clean(entry)) + base
    folder = payload.output_path or str(job.id)
    if not folder.startswith("/") and not logical_names.is_logical(folder):
        folder = f"{logical_names.home(job.owner_group, job.owner)}/{folder}"
    return logical_names.clean(f"{folder}/{base}")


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
        job, close = self._db.read(lambda tx: (claim.verify_open(tx), claim.close_elements(tx)))
        payload = self._descriptions.payload(job)
        plans = self._plans(job, payload, new_files)
        data_elements = self._stores.for_output(payload.output_se)
        archive_elements = [*(name for name in close[:1] if name in self._stores), SERVER]

        def reserve(ledger: Ledger) -> list[list[Ticket]]:
            tx = ledger.tx
            ledger.lock([job.id])
            claim.verify_open(tx)
            _check_names_are_free(tx, job, plans, lock=False)
            earlier = {
                (row.plan, row.element): row.path
                for row in tx.rows(_PLANNED, job=job.id, number=claim.number)
            }
            tickets, rows = [], []
            for plan in plans:
                text, choices = msgspec.json.encode(plan).decode(), []
                for element in dict.fromkeys(data_elements if plan.logical_name else archive_elements):
                    path = earlier.get((text, element))
                    if not path:
                        path = replicas.managed_path(
                            job.owner_group, job.owner, plan.name or f"{job.id}.tar.gz"
                        )
                        rows.append(
                            (None, element, path, job.id, claim.number, text, tx.now + self._grace(plan))
                        )
                    choices.append(Ticket(element, path, plan.sha256, plan.size, write=True))
                tickets.append(choices)
            tx.insert(loose_files, rows)
            return tickets

        ways = Ways(self._stores, self._tickets, claim, close)
        return [
            [place for ticket in choices for place in ways.places([ticket])]
            for choices in self._db.change(reserve)
        ]

    def redeem(self, claim: Claim, text: str) -> Ticket:
        return self._tickets.redeem(claim, text, write=True)

    def keep(self, ticket: Ticket, upload: Upload) -> None:
        upload.flush()
        self._stores[ticket.element].write(ticket.path, upload.path)

    def _grace(self, plan: _Plan) -> float:
        """A stale pilot may still be writing, and a file deleted too soon would come back unlisted."""
        return 2 * self._settings.lease_seconds + plan.size / 1e6

    def _plans(self, job: Job, payload: Payload, new_files: Sequence[NewFile]) -> list[_Plan]:
        if len(new_files) > JOB_FILES:
            raise TooLarge(f"OutputData matches more than {JOB_FILES:,} files")
        plans: dict[str, _Plan] = {}
        stand_in = self._descriptions.get(job.root_id).stored.stand_in
        lost = {PurePosixPath(name).name: name for name in stand_in.files} if stand_in else {}
        for file in new_files:
            if file["name"] and not payload.output_data:
                raise BadInput("this job has no OutputData")
            remade = lost.get(PurePosixPath(file["name"]).name)
            logical_name = remade or (file["name"] and output_name(job, payload, file["name"]))
            logical_names.require_writable(logical_name, job.owner)
            if not 0 <= file["size"] <= self._settings.max_file_bytes:
                raise TooLarge(
                    f"{file['name']} is larger than the limit of {self._settings.max_file_gb:g} GB"
                )
            if logical_name in plans:
                raise BadInput(f"both {plans[logical_name].name} and {file['name']} would be {logical_name}")
            plans[logical_name] = _Plan(
                file["name"], logical_name, file["size"], check_sha256(file["sha256"]), bool(remade)
            )
        return list(plans.values())


def _check_names_are_free(
    tx: Transaction, job: Job, plans: Sequence[_Plan], lock: bool
) -> dict[str, replicas.DataFile]:
    """Returns the files to be replaced: what this job made earlier, or the lost ones that it remakes."""
    named = {plan.logical_name: plan for plan in plans if plan.logical_name}
    replicas.require_no_clash(tx, list(named))
    taken = replicas.files_named(tx, named, lock)
    for file in taken.values():
        plan = named[file.name]
        may_remake = (
            plan.remade and file.owner == job.owner and (file.sha256 == plan.sha256 or not file.usable)
        )
        if file.job_id != job.id and not may_remake:
            raise Conflict(f"The output file {file.name} exists already, and is left as it is")
    return taken


def publish(ledger: Ledger, job: Job, stored: Sequence[Stored]) -> None:
    """All of a successful attempt's files, or none. Raises Conflict or BadInput before changing anything."""
    tx = ledger.tx
    planned = {}
    for row in tx.rows(_PLANNED.order_by(loose_files.c.id), job=job.id, number=job.attempts):
        plan = msgspec.json.decode(row.plan, type=_Plan)
        planned[plan.name, row.element] = (plan, row)
    elements = {item["name"]: item["element"] for item in stored}
    if not planned.keys() >= elements.items():
        raise BadInput("The pilot stored output in a place that it wasn't given")
    chosen = [planned[key] for key in elements.items()]
    taken = _check_names_are_free(tx, job, [plan for plan, _ in chosen], lock=True)
    made = []
    for earlier in replicas.files_made_by(tx, [job.id]):
        replicas.drop_file(ledger, earlier)
    for plan, row in chosen:
        lost = taken.get(plan.logical_name)
        if lost and lost.job_id == job.id:
            lost = None  # dropped above
        if lost and lost.sha256 == plan.sha256:
            # It is the same file, so it keeps its history.
            others = [r for r in lost.replicas if r not in lost.usable and r.element != row.element]
            replicas.drop_replicas(ledger, lost, others)
            replicas.add_replica(ledger, lost, row.element, row.path, managed=True)
            made.append(lost)
        elif plan.logical_name:
            if lost:
                replicas.drop_file(ledger, lost)
            file = replicas.DataFile(
                0, plan.logical_name, job.owner, job.owner_group, plan.size, plan.sha256, job.id, job.attempts
            )
            replicas.add_file(ledger, file, row.element, row.path, managed=True)
            made.append(file)
        else:
            tx.execute(
                files.delete().where(
                    files.c.job_id == job.id, files.c.number == job.attempts, files.c.kind == "output"
                )
            )
            tx.insert(
                files, [(job.id, job.attempts, "output", plan.size, plan.sha256, None, row.element, row.path)]
            )
    tx.change_in(replicas.DROP_LOOSE, [row.id for _, row in chosen])
    lineage.record(tx, job.id, job.attempts, "made", made)
