"""The parts that decide where a job may run, wired together."""

from dirac_wms.services.aftermath import Aftermath
from dirac_wms.services.descriptions import Descriptions
from dirac_wms.services.duties import Duty
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.matching import Filter
from dirac_wms.services.preemption import Preemption
from dirac_wms.services.queues import GridQueues
from dirac_wms.services.settings import ServerSettings
from dirac_wms.services.sorting import Sorter


class Steering:
    def __init__(
        self, db: JobDb, descriptions: Descriptions, queues: GridQueues, settings: ServerSettings
    ) -> None:
        self.filter = Filter(settings.ignore_placement)
        self.sorter = Sorter()
        self.preemption = Preemption()
        self.aftermath = Aftermath()
        self.duties: list[Duty] = []
