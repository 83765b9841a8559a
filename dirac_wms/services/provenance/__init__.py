"""Where files came from, and how to make them again."""

from collections.abc import Sequence

from dirac_wms.core.identity import Caller
from dirac_wms.db.database import Database
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.provenance.availability import Availability
from dirac_wms.services.provenance.history import JobHistory
from dirac_wms.services.provenance.recipes import Recipes
from dirac_wms.services.provenance.remake import Remake, Remaker
from dirac_wms.services.provenance.replay import Replay, job_bytes, plan_replay
from dirac_wms.services.provenance.trace import Trace, Tracer
from dirac_wms.services.receiver.service import JobReceiver
from dirac_wms.storage.sandboxes import SandboxStore


class Provenance:
    def __init__(
        self,
        db: JobDb,
        archive: Database,
        descriptions: Descriptions,
        receiver: JobReceiver,
        store: SandboxStore,
        stores: Stores,
    ) -> None:
        self._db = db
        self._archive = archive
        self._descriptions = descriptions
        self._receiver = receiver
        self._availability = Availability(stores, store)

    def trace(self, caller: Caller, name: str, depth: int = 0) -> Trace:
        return Tracer(caller, self._recipes()).trace(name, depth)

    def replay(self, caller: Caller, job_id: int, attempt: int = 0, allow_changed: bool = False) -> Replay:
        """Attempt 0 is the last that started."""
        return plan_replay(caller, self._recipes(), self._availability, job_id, attempt, allow_changed)

    def job_bytes(self, caller: Caller, job_id: int, sha256: str, offset: int = 0) -> bytes:
        return job_bytes(caller, self._recipes(), self._availability, job_id, sha256, offset)

    def remake(
        self, caller: Caller, names: Sequence[str], allow_changed: bool = False, dry_run: bool = False
    ) -> Remake:
        remaker = Remaker(caller, self._recipes(), self._availability, allow_changed)
        remaker.plan(names)
        return remaker.result({} if dry_run else remaker.submit(self._db, self._receiver))

    def _recipes(self) -> Recipes:
        return Recipes(self._db, self._descriptions, JobHistory(self._db, self._archive))
