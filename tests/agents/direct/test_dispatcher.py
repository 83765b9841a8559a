"""Direct mode's dealings with a scripted batch system, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from dirac_wms.agents.batch.base import BatchSystem, NoOptions, State, Status
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.direct import dispatcher
from dirac_wms.agents.direct.attempts import DirectAttempts
from dirac_wms.agents.direct.state import JobRecord, Records
from dirac_wms.agents.settings import CeSettings

JOB = {"job": 7, "attempt": 2, "key": "secret", "executable": "/bin/true", "cores": 1}
HELD = Status(State.QUEUED, reason="PENDING (JobHeldAdmin)")
TOO_LONG = Status(State.QUEUED, reason="PENDING (QOSMaxWallDurationPerJobLimit)", stuck=True)


class Scripted(BatchSystem[NoOptions]):
    options_type = NoOptions

    def __init__(self, settings):
        super().__init__(settings)
        self.says, self.faults, self.cancelled = Status(State.QUEUED), {}, []
        self.polls = self.longest = 0

    def _do(self, what):
        if what in self.faults:
            raise self.faults[what]

    def submit(self, job):
        self._do("submit")
        return "41"

    def status(self, jobs):
        self._do("status")
        self.polls += 1
        return [Status(State.ENDED) if job.batch_id in self.cancelled else self.says for job in jobs]

    def cancel(self, jobs):
        self._do("cancel")
        self.cancelled += [job.batch_id for job in jobs]

    def count_queued(self):
        return 0

    def count_cpus(self):
        return 1000

    def longest_seconds(self):
        return self.longest

    preview = check_access = fetch_log = clean = None


class Ce:
    """With one job that is ready to be submitted."""

    def __init__(self, folder, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(dispatcher, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.system = Scripted(CeSettings(type="slurm", mode="direct", poll_seconds=30))
        self.board = DirectAttempts(Records(folder, self.system.settings))
        self.dispatcher = dispatcher.Dispatcher(self.board, self.system)
        self.folder = folder
        self.entry = self.add()

    def add(self, **changes):
        job = JOB | changes
        entry = self.board.add(JobRecord(f"job{job['job']}", job, str(self.folder / str(job["job"])), "", 1))
        entry.folder.create("")
        entry.staged = True
        return entry

    def run(self, minutes):
        for _ in range(2 * minutes):
            self.now += 30
            self.dispatcher.work()

    def report(self, event):
        return next((report for _, report in self.board.unsent() if report["event"] == event), None)

    def is_stopped(self):
        return (self.entry.folder.path / "stop").exists() and self.system.cancelled == ["41"]


@pytest.fixture
def ce(tmp_path, monkeypatch):
    return Ce(tmp_path, monkeypatch)


def test_a_refusal_pauses_jobs_like_it_and_not_the_ce(ce):
    ce.system.faults["submit"] = Rejected("too much memory")
    ce.dispatcher.work()
    report = ce.report("ended")
    assert report["outcome"] == "refused" and "too much memory" in report["message"]
    (advertised,) = ce.dispatcher.refusals.advertised()
    assert (advertised["cores"], advertised["reason"]) == (1, "too much memory")
    assert ce.dispatcher.room().jobs

    ce.system.faults.clear()
    alike, other = ce.add(job=8), ce.add(job=9, cores=2)
    ce.dispatcher.work()
    assert (alike.ended, alike.record.sent, other.record.batch_id) == (True, False, "41")
    ce.now += 1
    assert ce.dispatcher.refusals.advertised() == []


def test_a_ce_that_refuses_whatever_is_asked_is_paused(ce):
    ce.system.faults["submit"] = Rejected("invalid account")
    for number in range(2, 40):
        ce.add(job=100 + number, cores=number)
    ce.dispatcher.work()
    assert len(ce.dispatcher.refusals.advertised()) == 32
    assert "paused" in ce.dispatcher.room().reason and "invalid account" in ce.dispatcher.room().reason


def test_a_cycle_asks_for_the_status_once(ce):
    ce.run(30)
    assert 0 < ce.system.polls <= 60


def test_hidden_jobs_count_as_waiting(ce):
    ce.system.settings.total_cpus = 1
    ce.run(1)
    assert ce.dispatcher.room().jobs == 1
    ce.system.hides_jobs = True
    assert ce.dispatcher.room() == (0, "Its queue has 1 waiting for 1 CPUs")


def test_a_missing_job_lives_while_its_heartbeat_changes(ce):
    ce.system.says = Status(State.MISSING)
    for number in range(10):
        (ce.entry.folder.out / "beat").write_text(str(number))
        ce.run(1)
    assert ce.entry.is_in_batch and not ce.system.cancelled
    ce.run(4)
    assert ce.is_stopped() and not ce.entry.is_in_batch


def test_a_missing_job_is_not_lost_until_it_is_cancelled(ce):
    ce.system.says, ce.system.faults["cancel"] = Status(State.MISSING), BatchError("down")
    ce.run(10)
    assert ce.entry.is_in_batch
    ce.system.faults.clear()
    ce.run(1)
    assert ce.is_stopped() and "vanished" in ce.entry.epitaph


@pytest.mark.parametrize("status", [HELD, TOO_LONG, Status(State.UNKNOWN, reason="state Z")])
def test_a_stuck_job_shows_why_and_is_handed_back_in_the_end(ce, status):
    ce.system.says = status
    ce.run(29)
    assert status.reason in ce.report("submitted")["message"]
    assert not (ce.report("ended") or ce.system.cancelled)
    ce.run(10)
    assert ce.is_stopped() and ce.report("ended")["outcome"] == "refused"
    assert status.reason in ce.report("ended")["message"]


def test_the_time_limit_is_read_again_when_a_job_is_over_it(ce):
    ce.run(1)
    ce.system.says, ce.system.longest = TOO_LONG, 3600
    ce.run(1)
    assert ce.dispatcher.longest_seconds == 3600


def test_a_job_that_outlives_its_cancellation_is_cancelled_again(ce):
    ce.run(1)
    ce.entry.record.stopping, ce.system.cancel = True, lambda jobs: None
    ce.run(1)
    del ce.system.cancel
    ce.run(6)
    assert ce.system.cancelled == ["41"] and not ce.entry.is_in_batch


def test_a_reason_that_comes_while_the_last_report_is_on_its_way_is_still_sent(ce):
    ce.run(1)
    on_its_way = ce.report("submitted")
    ce.system.says = HELD
    ce.run(1)
    ce.board.acknowledge(ce.entry, on_its_way)
    assert HELD.reason in ce.report("submitted")["message"]
    ce.board.acknowledge(ce.entry, ce.report("submitted"))
    assert not ce.report("submitted")


@pytest.mark.parametrize("command", ["status", "cancel"])
def test_a_held_job_stays_while_the_system_fails(ce, command):
    ce.system.says = HELD
    ce.run(10)
    ce.system.faults[command] = BatchError("down")
    ce.run(60)
    assert not (ce.report("ended") or ce.system.cancelled)
    ce.system.faults.clear()
    ce.run(5)
    assert ce.is_stopped() and ce.report("ended")


def test_a_released_job_waits_its_turn_without_limit(ce):
    ce.system.says = HELD
    ce.run(20)
    ce.system.says = Status(State.QUEUED, reason="The load is above the threshold")
    ce.run(120)
    assert not (ce.report("submitted")["message"] or ce.report("ended") or ce.system.cancelled)


def test_a_wide_job_with_no_wall_time_asks_for_what_its_size_is_allowed(ce):
    asked = {}
    ce.system.resource_minutes = lambda: (("cores", 4800),)
    ce.system.submit = lambda job: str(asked.setdefault(job.cores, job.seconds))
    ce.entry.staged = False
    ce.run(1)
    ce.entry.staged = True
    ce.add(job=2, cores=8)
    ce.run(1)
    assert asked == {1: 86400, 8: 36000}
