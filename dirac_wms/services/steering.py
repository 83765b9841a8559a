"""The parts that decide where a job may run, wired together."""

from dirac_wms.services.aftermath import Aftermath
from dirac_wms.services.descriptions import Descriptions
from dirac_wms.services.duties import Duty
from dirac_wms.services.growth import Teacher
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.matching import Filter
from dirac_wms.services.notifications import News
from dirac_wms.services.policies import Policies
from dirac_wms.services.preemption import Preemption
from dirac_wms.services.quarantine import Quarantine
from dirac_wms.services.queues import GridQueues
from dirac_wms.services.settings import ServerSettings
from dirac_wms.services.sorting import Sorter


class Steering:
    def __init__(
        self, db: JobDb, descriptions: Descriptions, queues: GridQueues, settings: ServerSettings
    ) -> None:
        self.filter = match = Filter(
            settings.ignore_placement, lambda: db.notifier.publish(News(waiting=True))
        )
        self.sorter = Sorter(db, descriptions, queues, match)
        self.policies = Policies(db)
        self.preemption = Preemption(queues, match, settings)
        self.aftermath = Aftermath(queues, match, settings)
        self.quarantine = Quarantine(db, descriptions, settings)
        poll = settings.poll_seconds
        self.duties = [
            Duty("rule reader", self.sorter.follow_rules, poll, everywhere=True),
            Duty("sorter", self.sorter.catch_up, poll),
            Duty("teacher", Teacher(db, self.sorter).run_once, poll),
            Duty("quarantine", self.quarantine.run_once, poll, lambda news: news.final and match.any_strikes),
        ]
