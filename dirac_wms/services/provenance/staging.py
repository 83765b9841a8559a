"""Tells a pilot, or `replay`, how to get an earlier attempt's inputs."""

import base64
from collections.abc import Callable
from typing import Any

from dirac_wms.db.database import Database
from dirac_wms.services.data import lineage
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.data.missing_inputs import FILE_SOURCE
from dirac_wms.services.data.replicas import DataFile
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.remake_record import Ingredient
from dirac_wms.services.provenance.history import JobHistory, Run
from dirac_wms.services.sandboxes.outputs import EMPTY_SHA256
from dirac_wms.services.staging.stage_in import PlaceFinder, StageIn
from dirac_wms.services.staging.tickets import Ticket, Tickets
from dirac_wms.services.staging.transfers import Claim
from dirac_wms.storage.sandboxes import SandboxStore
from dirac_wms.wire.staging import InputPage, StagedInput

_ITEMS_A_PAGE = 500


def staged(
    item: Ingredient,
    file: DataFile | None,
    past: JobHistory,
    of_file: Callable[[DataFile], StagedInput | Any],
    of_output: Callable[[Run, Any], StagedInput | Any],
) -> StagedInput:
    """The last two give the `places` or `data` of a catalogue file, and of a row of a job's files."""
    made = item.layout()
    if file:
        made["size"], made["sha256"] = file.size, file.sha256
        made.update(of_file(file))
    elif item.name and not item.in_catalogue:
        made["places"] = [{"element": "", "way": "command", "address": item.name}]
    elif item.job_id and (source := past.run(item.job_id, item.attempt)):
        if row := source.files.get(item.kind):
            made["size"], made["sha256"] = row.size, row.sha256
            made.update(of_output(source, row))
        elif item.kind != "output":
            made["size"], made["sha256"], made["data"] = 0, EMPTY_SHA256, ""
    return made


class RemakeStaging(StageIn):
    """Also serves the jobs of `remake`, whose inputs are those of another job."""

    def __init__(
        self,
        db: JobDb,
        descriptions: Descriptions,
        stores: Stores,
        sandboxes: SandboxStore,
        tickets: Tickets,
        archive: Database,
    ) -> None:
        super().__init__(db, descriptions, stores, sandboxes, tickets)
        self._archive = archive

    def page(self, claim: Claim, after: int) -> InputPage:
        job = self._db.read(claim.verify_open)
        remake = self._descriptions.get(job.root_id).stored.remake
        if not remake:
            return super().page(claim, after)
        some, past = remake.ingredients[after : after + _ITEMS_A_PAGE], JobHistory(self._db, self._archive)
        finder = PlaceFinder(self._stores, self._tickets, claim, self._db.read(claim.reach))
        found = past.catalogue(item.name for item in some if item.in_catalogue)
        files = {name: file for name, file in found.items() if file.readable_by(job.owner, job.owner_group)}
        self._db.write(lambda tx: lineage.record(tx, job.id, claim.number, "read", list(files.values())))
        past.load(item.job_id for item in some if item.job_id)

        def of_file(file: DataFile) -> dict[str, Any]:
            tickets = [Ticket(r.element, r.path, file.sha256, file.size) for r in file.usable]
            return {"places": finder.places(tickets), "source": f"{FILE_SOURCE}{file.id}"}

        def of_output(source: Run, row: Any) -> dict[str, Any]:
            if row.is_inline:
                return {"data": base64.b64encode(past.inline_data(source, row.kind) or b"").decode()}
            return {
                "places": finder.places([Ticket(row.element or "", row.path or "", row.sha256, row.size)])
            }

        items = [staged(item, files.get(item.name), past, of_file, of_output) for item in some]
        end = after + len(some)
        return {"items": items, "next": end if end < len(remake.ingredients) else 0}
