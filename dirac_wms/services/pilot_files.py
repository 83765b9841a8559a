"""The files that pilots fetch as they start."""

from dirac_wms.services.duties import Duty
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.settings import ServerSettings
from dirac_wms.storage.sandboxes import SandboxStore


class PilotFiles:
    def __init__(self, db: JobDb, store: SandboxStore, settings: ServerSettings) -> None:
        self.duties: list[Duty] = []
