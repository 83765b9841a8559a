"""Writes each change of a job to the server's log."""

from dirac_wms.services.duties import Duty
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.settings import ServerSettings


class JobLog:
    def __init__(self, db: JobDb, settings: ServerSettings) -> None:
        self.duties: list[Duty] = []
