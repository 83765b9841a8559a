"""Where files came from."""

from dirac_wms.db.database import Database
from dirac_wms.services.descriptions import Descriptions
from dirac_wms.services.duties import Duty
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.receiver import JobReceiver
from dirac_wms.services.settings import ServerSettings
from dirac_wms.storage.sandboxes import SandboxStore


class Provenance:
    def __init__(
        self,
        db: JobDb,
        archive: Database,
        descriptions: Descriptions,
        receiver: JobReceiver,
        store: SandboxStore,
        settings: ServerSettings,
    ) -> None:
        self.duties: list[Duty] = []
