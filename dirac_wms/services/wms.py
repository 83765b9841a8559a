"""All the services, wired to one database and one sandbox store."""

import sqlalchemy as sa

from dirac_wms.db.database import Database
from dirac_wms.db.tables import counters
from dirac_wms.services.control import JobControl, SlowQueueGuard
from dirac_wms.services.descriptions import Descriptions
from dirac_wms.services.duties import Duty
from dirac_wms.services.leases import LeaseKeeper
from dirac_wms.services.ledger import JobDb
from dirac_wms.services.matching import Filter
from dirac_wms.services.matchmaker import MatchMaker
from dirac_wms.services.monitoring import JobMonitoring
from dirac_wms.services.notifications import Notifier
from dirac_wms.services.optimizer import Optimizer
from dirac_wms.services.outputs import Outputs
from dirac_wms.services.pilots import Pilots
from dirac_wms.services.queues import GridQueues
from dirac_wms.services.receiver import JobReceiver
from dirac_wms.services.settings import ServerSettings
from dirac_wms.services.splitter import Splitter
from dirac_wms.services.tokens import Tokens
from dirac_wms.services.transfers import Transfers
from dirac_wms.storage.sandboxes import SandboxStore


class Wms:
    def __init__(self, database: Database, store: SandboxStore, settings: ServerSettings) -> None:
        self.settings = settings
        self.store = store
        self.notifier = Notifier()
        self.db = db = JobDb(database, self.notifier)
        descriptions = Descriptions(db)
        match = Filter(settings.ignore_placement)
        self.queues = queues = GridQueues(db)
        self.tokens = Tokens(db)
        self.receiver = JobReceiver(db, descriptions, store, settings)
        self.splitter = Splitter(db, descriptions, queues)
        self.optimizer = Optimizer(db, descriptions, queues)
        self.match_maker = MatchMaker(db, descriptions, queues, match, settings)
        self.pilots = Pilots(db, queues, match, settings)
        self.transfers = Transfers(db, descriptions, store)
        self.lease_keeper = LeaseKeeper(db, settings)
        self.monitoring = JobMonitoring(db)
        self.outputs = Outputs(db, descriptions, store)
        self.control = JobControl(db)
        poll_seconds = settings.poll_seconds
        self.duties = [
            Duty("splitter", self.splitter.run_once, poll_seconds, lambda news: news.splitting),
            Duty("optimizer", self.optimizer.run_once, poll_seconds, lambda news: news.due),
            Duty("lease keeper", self.lease_keeper.run_once, self.lease_keeper.interval_seconds),
            Duty("slow queue guard", SlowQueueGuard(db, match).run_once, poll_seconds),
        ]
        for duty in self.duties:
            self.notifier.subscribe(duty.hear)

    def counters(self) -> dict[str, int]:
        """Also the cheapest proof that the database answers."""
        return {row.name: row.value for row in self.db.read(lambda tx: tx.rows(sa.select(counters)))}
