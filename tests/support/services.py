"""The real services on a real database, with a clock and pilots that the test drives."""

import base64
import hashlib
from collections import Counter

import msgspec
import sqlalchemy as sa

from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.pilot_sizes import Size, Sizing
from dirac_wms.core.states import FINAL, LEASED, MOVES, State
from dirac_wms.db import tables
from dirac_wms.db.database import Database
from dirac_wms.db.provenance.database import ProvenanceDb
from dirac_wms.db.tables.archive_tables import departures
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.causes import Cause
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.matching.resources import CeShape
from dirac_wms.services.matchmaker.calls import Call
from dirac_wms.services.staging.transfers import Claim
from dirac_wms.services.wms import Wms
from dirac_wms.storage.elements import open_elements
from dirac_wms.storage.sandboxes import SandboxStore
from dirac_wms.wire.messages import LEVEL
from tests.support.templates import migrate

ANA = Caller(Role.USER, "ana", "users")
BOB = Caller(Role.USER, "bob", "users")
OPERATOR = Caller(Role.OPERATOR, "root", "users", token_id=1)
LEASE = 100
TRUE = 'Executable = "/bin/true";'


def inline(data):
    return {"data": base64.b64encode(data).decode()}


def open_ce(name, **shape):
    """It trusts everybody, unless it has an isolation method."""
    return CeShape(name, **{"trusted_owners": [] if "isolation" in shape else ["*"], **shape})


def sized(set_by_site=(), **node):
    """What a batch CE advertises with this largest node. With none, its system doesn't say."""
    fixed, node = dict(set_by_site), {"memory_mb": 0, **node}
    follows = tuple((name, most) for name, most in node.items() if name not in fixed)
    core_memory_mb = node["memory_mb"] // node.get("cores", 1) or 2048
    return {**node, **fixed, "sizing": Sizing(Size(**fixed), follows, core_memory_mb)}


def _skip_syncs(connection, _record):
    connection.execute("PRAGMA synchronous = OFF")


class World:
    def __init__(self, url, folder, *, synchronous=False, **settings):
        """Unless it is `synchronous`, SQLite doesn't wait for the disk: no test outlives the machine."""
        self.now = 1_800_000_000.0
        self.database = Database(url, clock=lambda: self.now)
        self.folder = folder
        archive_url = settings.pop("provenance_url", f"sqlite:///{folder}/provenance.db")
        self.archive = ProvenanceDb(archive_url, clock=lambda: self.now)
        for database in (self.database, self.archive):
            if database.engine.name == "sqlite" and not synchronous:
                sa.event.listen(database.engine, "connect", _skip_syncs)
        migrate(self.database)
        self.settings = ServerSettings(
            **{"lease_seconds": LEASE, "retry_backoff_seconds": 0, "max_transfers": 1, **settings}
        )
        self.restart()
        self.wms.lease_keeper.run_once()

    def restart(self):
        """A new server on the same database, which remembers nothing."""
        elements = open_elements(self.settings.storage_elements, self.folder / "data")
        self.wms = Wms(
            self.database,
            SandboxStore(self.folder / "sandboxes"),
            elements,
            self.settings,
            self.archive,
            bytes(32),
        )
        self.news = []
        self.wms.notifier.subscribe(self.news.append)

    def settle(self):
        """Runs the background duties until none of them changes anything."""
        while True:
            self.news.clear()
            if not any([duty.run_once() for duty in self.wms.duties]) and not self.news:  # noqa: C419
                return

    def pass_time(self, seconds, calling=()):
        """The server stays up meanwhile, and so do the pilots in `calling`."""
        end = self.now + seconds
        while self.now < end:
            self.now = min(end, self.now + LEASE / 4)
            for pilot in calling:
                pilot.sync(free=False)
            self.settle()

    def submit(self, jdl=TRUE, caller=ANA, settle=True, **options):
        job_id = self.wms.receiver.submit(caller, jdl, **options)["job"]["JobID"]
        if settle:
            self.settle()
        return job_id

    def upload(self, data, keep):
        with self.wms.store.begin() as upload:
            upload.write(data)
            keep(upload)
        return hashlib.sha256(data).hexdigest()

    def sandbox(self, data, caller=ANA):
        return self.upload(data, lambda upload: self.wms.receiver.keep_sandbox(caller, upload))

    def put(self, name, data=b"x", element="", caller=ANA, overwrite=False, metadata=None):
        put = self.wms.catalogue.put
        self.upload(data, lambda upload: put(caller, name, element, upload, overwrite, metadata))

    def status(self, job_id):
        return self.wms.monitoring.status(OPERATOR, job_id)

    def state(self, job_id):
        return self.status(job_id)["Status"]

    def states(self, job_id):
        items = self.wms.monitoring.history(select(job_id)).items
        return [item["Status"] for item in items if item["JobID"] == job_id]

    def command(self, kind, *ids, caller=ANA, **options):
        return self.wms.control.run(kind(caller, **options), select(*ids, caller=caller))

    def files(self, job_id):
        (record,) = self.wms.outputs.records(select(job_id)).items
        return {file["kind"]: file["data"] for file in record["Files"]}

    def rows(self, table):
        return self.database.read(lambda tx: tx.rows(sa.select(table).order_by(*table.primary_key)))

    def pilot(self, cores=1, site="A", node=None, **shape):
        """`node` has parts of the pilot's description of its node."""
        pilot = ScriptedPilot(
            self,
            site,
            open_ce(**{"name": "ce", "cores": cores, "memory_mb": 8000, "pilot_level": LEVEL, **shape}),
        )
        pilot.node |= node or {}
        return pilot

    def check_books(self):
        """What must hold after every commit."""
        jobs = {job.id: job for job in self.rows(tables.jobs)}
        self._check_history(jobs)
        attempts = self.rows(tables.attempts)
        assert Counter(a.job_id for a in attempts) == +Counter({j.id: last_attempt(j) for j in jobs.values()})
        leased = [job for job in jobs.values() if job.state in LEASED and job.kind != "parent"]
        doubled = [job for job in jobs.values() if job.second_attempt]
        assert {(a.job_id, a.number) for a in attempts if a.holder_id} == {
            *((job.id, job.attempts) for job in leased),
            *((job.id, job.numbered) for job in doubled),
        }
        assert all(job in leased and job.numbered > job.attempts for job in doubled)
        for queue in self.rows(tables.queues):
            states = [job.state for job in jobs.values() if job.queue_id == queue.id]
            assert (queue.waiting, queue.active) == (
                states.count("Waiting"),
                sum(job.queue_id == queue.id for job in leased + doubled),
            )
            assert queue.occupied == bool(states)
        # Some of their subjobs are still only in the archive.
        returning = {row.job_id for row in self.rows(departures) if row.is_returning and row.cleared}
        for parent in (row for row in self.rows(tables.progress) if row.job_id not in returning):
            states = Counter(job.state for job in jobs.values() if job.parent_id == parent.job_id)
            assert +Counter({state.value: getattr(parent, state.lower()) for state in State}) == states
            assert parent.created == states.total()
            if parent.phase in ("splitting", "split"):
                ended = parent.phase == "split" and all(state in FINAL for state in states)
                assert (jobs[parent.job_id].state in FINAL) == (ended and not parent.mending)
        failed = {
            job.id: (job.parent_id, job.minor_status, Cause.of(job.minor_status, job.learned).key)
            for job in jobs.values()
            if job.parent_id and job.state == "Failed" and job.parent_id not in returning
        }
        causes = {
            (row.job_id, row.message, row.sha256): row
            for row in self.rows(tables.causes)
            if row.job_id not in returning
        }
        assert {cause: row._mapping["count"] for cause, row in causes.items()} == Counter(failed.values())
        assert all(failed.get(row.example_id) == cause for cause, row in causes.items())

    def _check_history(self, jobs):
        history, last = self.rows(tables.history), {}
        counters = self.wms.counters()
        assert not history or history[-1].id <= counters["history"]
        assert counters["archived"] or [row.id for row in history] == list(range(1, len(history) + 1))
        for row in history:
            if row.job_id not in last:
                assert row.state == "Ready"
            elif jobs[row.job_id].kind != "parent" and row.state != last[row.job_id]:
                assert row.state in MOVES[last[row.job_id]]
            last[row.job_id] = row.state
        assert last == {job.id: job.state for job in jobs.values()}


def last_attempt(job):
    return max(job.attempts, job.numbered or 0)


def select(*ids, caller=OPERATOR, group=""):
    return Selection.parse(caller, ids, group)


class ScriptedPilot:
    """Speaks the protocol as a real pilot does, one step at a time."""

    def __init__(self, world, site, shape, size=None, **granted):
        """`granted` is where it has something else than it asked for."""
        self.world, self.shape = world, shape
        world.wms.pilots.register_ces(OPERATOR, site, [shape])
        lease_seconds = 86400 if shape.mode == "direct" else 0
        self.id = world.wms.pilots.create(OPERATOR, site, shape.name, lease_seconds, size)["id"]
        self.size, self.granted = size, granted
        self.held, self.reports, self.sequence = {}, [], 0
        self.node = {"host": f"node{self.id}", "attributes": {"Model": "Z80"}, "level": shape.pilot_level}

    def call(self, free=True, **extra):
        total = msgspec.structs.asdict(self.size or self.shape.asked)
        if self.size:
            total |= {name: total[name] or 8000 for name in ("memory_mb", "disk_mb")}
        total |= self.granted
        self.sequence += 1
        request = {
            "protocol": 1,
            "sequence": self.sequence,
            "holding": list(self.held),
            "reports": list(self.reports),
            "node": {"total": total, **self.node},
            **extra,
        }
        if free:
            ended = {(r["job"], r["attempt"]) for r in self.reports if r["event"] == "ended"}
            busy = [job for key, job in self.held.items() if key not in ended]
            request["free"] = {name: max(n - sum(job[name] for job in busy), 0) for name, n in total.items()}
        return Call.decode(self.id, msgspec.json.encode(request))

    def sync(self, lose_reply=False, **options):
        call = self.call(**options)
        (reply,) = self.world.wms.match_maker.sync([call])
        if isinstance(reply, Exception):
            raise reply
        if not lose_reply:
            self.hear(call, reply)
        return reply

    def hear(self, call, reply):
        for report in call.reports:
            if report.event == "ended":
                self.held.pop(report.id, None)
        del self.reports[: len(call.reports)]
        self.held.update({(job["job"], job["attempt"]): job for job in reply["jobs"]})

    def take(self, **options):
        return [job["job"] for job in self.sync(**options)["jobs"]]

    def attempt(self, job_id):
        return next(job for job in reversed(self.held.values()) if job["job"] == job_id)

    def report(self, job_id, event, **fields):
        job = self.attempt(job_id)
        self.reports.append(
            {"job": job_id, "attempt": job["attempt"], "key": job["key"], "event": event, **fields}
        )

    def claim(self, job_id):
        return Claim(self.id, job_id, self.attempt(job_id)["attempt"], self.attempt(job_id)["key"])

    def inputs(self, job_id):
        """Every item that the attempt stages in."""
        items, after = [], 0
        while True:
            page = self.world.wms.stage_in.page(self.claim(job_id), after)
            items += page["items"]
            if not (after := page["next"]):
                return items

    def start(self, job_id):
        self.report(job_id, "started")
        self.sync(free=False)

    def end(self, job_id, outcome="succeeded", send=True, **fields):
        usage = {"exit_code": int(outcome != "succeeded"), "wall_seconds": 60.0, "cpu_seconds": 50.0}
        ran = outcome not in ("returned", "lost")
        self.report(job_id, "ended", **{"outcome": outcome, **(usage if ran else {}), **fields})
        if send:
            self.sync(free=False)
            self.world.settle()

    def run_all(self, outcome=lambda job: "succeeded"):
        """Runs jobs until there are none, and returns their ids in order."""
        ran = []
        while jobs := self.sync()["jobs"]:
            for job in jobs:
                ran.append(job["job"])
                self.end(job["job"], outcome(job), send=False)
            self.sync(free=False)
            self.world.settle()
        return ran
