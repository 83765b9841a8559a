"""Who used what."""

from dirac_wms.db.database import Database
from dirac_wms.services.duties import Duty
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.settings import ServerSettings


class Accounting:
    def __init__(self, db: JobDb, archive: Database, settings: ServerSettings) -> None:
        self.duties: list[Duty] = []
