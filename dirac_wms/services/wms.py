"""All the services, wired to one database and one sandbox store."""

from collections.abc import Mapping
from functools import partial

from dirac_wms.core.pacing import Pacer
from dirac_wms.db.counters import all_counters
from dirac_wms.db.database import Database
from dirac_wms.services.accounting import Accounting
from dirac_wms.services.archive.job_monitor import JobMonitor
from dirac_wms.services.auth.audit import Audit
from dirac_wms.services.auth.sessions import Sessions
from dirac_wms.services.auth.tokens import Tokens
from dirac_wms.services.checkpoints.service import Checkpoints
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.common.notifications import Notification, Notifier
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.control.closing import close_campaigns
from dirac_wms.services.control.service import JobControl, SlowQueueGuard
from dirac_wms.services.data import uploads
from dirac_wms.services.data.catalogue import Catalogue
from dirac_wms.services.data.copier import Copier, ReplicaCleaner
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.data.input_patterns import input_versions
from dirac_wms.services.data.input_patterns.patterns import Patterns
from dirac_wms.services.data.output_names.output_listing import OutputLister
from dirac_wms.services.data.replica_manager import ReplicaManager
from dirac_wms.services.extending.extender import Extender
from dirac_wms.services.forecast.service import Forecaster
from dirac_wms.services.growing.open_ended.intake import FileIntake
from dirac_wms.services.growing.sizing import Sizer
from dirac_wms.services.jabber.notices import Notices
from dirac_wms.services.jabber.presence import Presence
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.queues import GridQueues
from dirac_wms.services.jobdb.reader import JobReader
from dirac_wms.services.live.service import LiveView
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.matching.policies import Policies
from dirac_wms.services.matching.sites import Sites
from dirac_wms.services.matchmaker.attempt_review import AttemptReviewer
from dirac_wms.services.matchmaker.preemption import Preemption
from dirac_wms.services.matchmaker.quarantine import Quarantine
from dirac_wms.services.matchmaker.service import MatchMaker
from dirac_wms.services.monitoring.events import Events
from dirac_wms.services.monitoring.follow_log import Follower
from dirac_wms.services.monitoring.job_log import JobLog
from dirac_wms.services.monitoring.service import JobMonitoring
from dirac_wms.services.monitoring.shares_and_queues import Overview
from dirac_wms.services.monitoring.summary import Summarizer
from dirac_wms.services.optimizer.dependency_checker import DependencyChecker
from dirac_wms.services.optimizer.limit_growth import SiblingLimits
from dirac_wms.services.optimizer.optimizer import Optimizer
from dirac_wms.services.optimizer.queue_assignment import QueueAssigner
from dirac_wms.services.optimizer.readiness import Readiness, signal_times
from dirac_wms.services.optimizer.splitter import Splitter
from dirac_wms.services.pilots.leases import LeaseKeeper
from dirac_wms.services.pilots.pilot_files import PilotFiles
from dirac_wms.services.pilots.pilot_logs import PilotLogs
from dirac_wms.services.pilots.service import Pilots
from dirac_wms.services.provenance import Provenance
from dirac_wms.services.provenance.staging import RemakeStaging
from dirac_wms.services.receiver.data_checks import DataAdmission
from dirac_wms.services.receiver.service import JobReceiver
from dirac_wms.services.receiver.web_submission import Drafts
from dirac_wms.services.redo.mend_passes import MendPasses
from dirac_wms.services.redo.mending import Mender
from dirac_wms.services.redo.service import Redo
from dirac_wms.services.redo.versions import Versions
from dirac_wms.services.restore.replica_check import ReplicaCheck
from dirac_wms.services.restore.resumption import Resumption
from dirac_wms.services.sandboxes.output_archive import OutputArchive
from dirac_wms.services.sandboxes.outputs import Outputs
from dirac_wms.services.sandboxes.receipts import Receipts
from dirac_wms.services.sandboxes.sandboxes import Sandboxes
from dirac_wms.services.scheduling.share_state import ShareStateReader
from dirac_wms.services.scheduling.shares import Shares
from dirac_wms.services.servers.membership import Membership
from dirac_wms.services.servers.roles import Services
from dirac_wms.services.servers.table_mender import mend_tables
from dirac_wms.services.speculation.speculator import Speculator
from dirac_wms.services.staging.stage_out import StageOut
from dirac_wms.services.staging.tickets import Tickets
from dirac_wms.services.staging.transfers import Transfers
from dirac_wms.services.users.handover import Handover
from dirac_wms.services.users.service import Users
from dirac_wms.services.why import Explainer, SubmitWarnings
from dirac_wms.storage.element import StorageElement
from dirac_wms.storage.sandboxes import SandboxStore


class Wms:
    def __init__(
        self,
        database: Database,
        store: SandboxStore,
        elements: Mapping[str, StorageElement],
        settings: ServerSettings,
        archive: Database,
        credential_key: bytes,
    ) -> None:
        self.archive = archive
        self.settings = settings
        self.store = store
        self.stores = stores = Stores(elements, settings)
        self.notifier = Notifier()
        self.pacer = pacer = Pacer()
        self.db = db = JobDb(database, self.notifier, settings.campaign_failure_limit)
        descriptions, tickets = Descriptions(db, archive, settings, pacer), Tickets(db)
        self.reader = reader = JobReader(db, archive)
        self.sandboxes = sandboxes = Sandboxes(db, store, settings)
        job_log = JobLog(db, settings)
        self.job_monitor = JobMonitor(db, archive, reader, descriptions, sandboxes, job_log, settings, pacer)
        self.shares = Shares(db, settings)
        self.queues = queues = GridQueues(db)
        self.tokens = Tokens(db, settings)
        self.sessions = Sessions(db, settings.portal_session_seconds)
        self.checker = DependencyChecker(db, descriptions, pacer)
        self.live = LiveView(db, descriptions, settings, credential_key)
        self.filter = match = Filter(
            settings.ignore_placement, lambda: db.notifier.publish(Notification(waiting=True))
        )
        self.queue_assigner = queue_assigner = QueueAssigner(db, descriptions, queues, match)
        self.policies = Policies(db)
        self.quarantine = Quarantine(db, descriptions, settings)
        submit_warnings = SubmitWarnings(db, match, queue_assigner, settings)
        lister = OutputLister(db, archive, descriptions)
        patterns = Patterns(db, archive, descriptions, lister)
        self.receiver = JobReceiver(
            db,
            descriptions,
            store,
            stores,
            settings,
            reader,
            sandboxes,
            submit_warnings,
            DataAdmission(db, patterns),
        )
        share_state = ShareStateReader(db, queues, settings)
        self.overview = Overview(share_state, match)
        forecaster = Forecaster(db, reader, descriptions)
        self.why = Explainer(reader, descriptions, share_state, match, queue_assigner, patterns, forecaster)
        self.optimizer = Optimizer(
            db, descriptions, queues, Readiness(db, descriptions, patterns), queue_assigner, lister, pacer
        )
        self.splitter = Splitter(db, descriptions, queues, queue_assigner, patterns, pacer)
        self.speculator = Speculator(db, descriptions, queues, match, share_state, settings)
        self.intake = FileIntake(db, archive, descriptions, patterns, pacer)
        self.sizer = Sizer(db, descriptions, queue_assigner, match, store, settings, pacer)
        self.match_maker = MatchMaker(
            db,
            descriptions,
            queues,
            match,
            settings,
            self.live,
            Preemption(queues, match, settings),
            AttemptReviewer(queues, match, settings),
            pacer,
            self.speculator,
        )
        self.pilot_files = PilotFiles(db, self.tokens)
        self.pilot_logs = PilotLogs(db)
        self.audit = Audit(db)
        self.accounting = Accounting(db, archive, settings)
        self.provenance = Provenance(db, archive, descriptions, self.receiver, store, stores)
        self.pilots = Pilots(db, queues, match, stores, settings)
        self.sites = Sites(db, settings)
        self.transfers = Transfers(db, descriptions, store, sandboxes)
        versions = Versions(descriptions, store, settings.max_sandbox_bytes)
        self.checkpoints = Checkpoints(db, descriptions, store, sandboxes, versions.run_alike)
        self.stage_in = RemakeStaging(db, descriptions, stores, store, tickets, archive)
        self.stage_out = StageOut(db, descriptions, stores, tickets, settings)
        self.catalogue = Catalogue(db, stores)
        self.lease_keeper = LeaseKeeper(db, settings)
        self.monitoring = JobMonitoring(reader, forecaster)
        self.summarizer = Summarizer(db, reader, self.sites)
        self.events = Events(db, reader)
        self.notices = Notices(db, self.events, self.monitoring, settings)
        self.presence = Presence(settings.jabber)
        self.outputs = Outputs(db, reader, descriptions, store, stores)
        self.receipts = Receipts(reader, descriptions, store)
        # Each of these makes an object for one request.
        self.output_archive = partial(OutputArchive, self.outputs, self.receipts)
        self.follow_log = partial(Follower, db, store, self.monitoring, self.outputs)
        self.web_submission = partial(Drafts, db, store, stores, self.outputs, self.receiver, settings)
        self.control = JobControl(db, self.checker, reader, self.receiver)
        self.redo = Redo(db, reader, descriptions, lister, self.job_monitor, pacer, settings.poll_seconds)
        self.close_campaigns = partial(close_campaigns, db, reader)
        passes = MendPasses(db, descriptions, versions, pacer)
        self.mender = Mender(
            db, reader, descriptions, self.receiver, sandboxes, self.job_monitor, versions, passes, self.redo
        )
        self.extender = Extender(db, reader, descriptions, self.receiver, self.job_monitor, store)
        self.users = Users(db, archive, self.tokens, self.control, settings)
        self.handover = Handover(db, archive, self.users, self.tokens, self.job_monitor, sandboxes)
        self.resumption = Resumption(db, descriptions)
        poll, copier = settings.poll_seconds, Copier(db, stores, store, settings)
        self.duties = [
            Duty("splitter", self.splitter.run_once, poll, lambda n: n.splitting),
            Duty("file intake", self.intake.run_once, poll, lambda n: n.growing or n.signals),
            Duty("intake sweeper", self.intake.sweep, 60),
            Duty("sizer", self.sizer.run_once, poll, self.sizer.cares_for, gather_seconds=0.05),
            Duty("optimizer", self.optimizer.run_once, poll, lambda n: n.due, gather_seconds=0.1),
            Duty("dependency checker", self.checker.run_once, poll, lambda n: n.signals),
            Duty("lease keeper", self.lease_keeper.run_once, self.lease_keeper.interval_seconds),
            Duty("slow queue guard", SlowQueueGuard(db, match).run_once, poll, everywhere=True),
            Duty("queue resumer", self.match_maker.resume_queues, poll, everywhere=True),
            Duty("description sweeper", descriptions.drop_unused, 60, everywhere=True),
            Duty("garbage collector", pacer.collect, 5, everywhere=True),
            Duty("campaign guard", self.control.hold_tripped_campaigns, poll, lambda n: n.tripped),
            Duty("replica manager", ReplicaManager(db, queues, descriptions, match, settings).run_once, poll),
            Duty("mender", passes.run_once, poll),
            Duty("deadlines", self.control.enforce_deadlines, poll),
            Duty("queue sweeper", queues.drop_unused, 60),
            Duty("upload sweeper", lambda: uploads.sweep(db), poll, lambda n: n.copies),
            Duty("retired file sweeper", lambda: input_versions.forget_retired(db), 600),
            Duty("output lister", lister.catch_up, 3600),
            Duty("start times", lambda: signal_times(db), poll),
            Duty("replica check", ReplicaCheck(db, stores).run_once, 20 * poll),
            Duty("replica cleaner", ReplicaCleaner(db, stores, settings).run_once, poll, lambda n: n.copies),
            *(
                Duty("copier", copier.run_once, poll, lambda n: n.copies)
                for _ in range(settings.max_transfers)
            ),
            Duty("rule reader", queue_assigner.follow_rules, poll, everywhere=True),
            Duty("queue assigner", queue_assigner.catch_up, poll),
            Duty("sibling limits", SiblingLimits(db, queue_assigner).run_once, poll),
            Duty("quarantine", self.quarantine.run_once, poll, lambda n: n.final and match.any_strikes),
            self.speculator.duty,
            *self.live.duties,
            *self.pilot_files.duties,
            *self.pilot_logs.duties,
            *self.accounting.duties,
            *self.summarizer.duties,
            *job_log.duties,
            *self.notices.duties,
            *self.job_monitor.duties,
            *self.users.duties,
            *self.redo.duties,
        ]
        if db.is_mysql:
            self.duties.append(Duty("tablespace growth", lambda: mend_tables(database, archive), 10 * poll))
        for duty in self.duties:
            self.notifier.subscribe(duty.hear)
        self.services = Services(settings.services)
        self.member = Membership(db, self.duties, settings) if db.is_mysql else None

    def stop_work(self) -> None:
        """Ends the work that users have set going and that could outlast a server's stop."""
        self.pacer.stop()
        self.filter.evaluator.close()

    def counters(self) -> dict[str, int]:
        """Also the cheapest proof that the database answers."""
        return self.db.read(all_counters)
