"""Weights, past use and limits."""

from dirac_wms.services.duties import Duty
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.settings import ServerSettings


class Shares:
    def __init__(self, db: JobDb, settings: ServerSettings) -> None:
        db.bookkeeper.half_life_seconds = settings.share_half_life_seconds
        self.duties: list[Duty] = []
