"""Direct mode's dealings with a scripted batch system, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from dirac_wms.agents.batch.base import BatchSystem, NoOptions, State, Status
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.direct import dispatcher
from dirac_wms.agents.direct.board import Board
from dirac_wms.agents.direct.records import JobRecord, Records
from dirac_wms.agents.settings import CeSettings

JOB = {"job": 7, "attempt": 2, "key": "secret", "executable": "/bin/true", "cores": 1}
HELD = Status(State.QUEUED, reason="PENDING (JobHeldAdmin)")


class Scripted(BatchSystem[NoOptions]):
    options_type = NoOptions

    def __init__(self, settings):
        super().__init__(settings)
        self.says, self.faults, self.cancelled = Status(State.QUEUED), {}, []

    def _do(self, what):
        if what in self.faults:
            raise self.faults[what]

    def submit(self, job):
        self._do("submit")
        return "41"

    def status(self, jobs):
        self._do("status")
        return [self.says for _ in jobs]

    def cancel(self, jobs):
        self._do("cancel")
        self.cancelled += [job.batch_id for job in jobs]

    def count_queued(self):
        return 0

    def count_cpus(self):
        return 1000

    preview = check_access = fetch_log = clean = None


class Ce:
    """With one job that is ready to be submitted."""

    def __init__(self, folder, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(dispatcher, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.system = Scripted(CeSettings(type="slurm", mode="direct", poll_seconds=30))
        self.board = Board(Records(folder, self.system.settings))
        self.dispatcher = dispatcher.Dispatcher(self.board, self.system)
        self.entry = self.board.add(JobRecord("name", JOB, str(folder / "attempt"), "", 1))
        self.entry.folder.create("")
        self.entry.staged = True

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


def test_a_refusal_gives_the_systems_words_and_the_pause(ce):
    ce.system.faults["submit"] = Rejected("too much memory")
    ce.dispatcher.work()
    report = ce.report("ended")
    assert report["outcome"] == "refused" and "too much memory" in report["message"]
    assert 0.75 <= report["pause_seconds"] <= 1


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


@pytest.mark.parametrize("status", [HELD, Status(State.UNKNOWN, reason="state Z")])
def test_a_stuck_job_shows_why_and_is_handed_back_in_the_end(ce, status):
    ce.system.says = status
    ce.run(29)
    assert status.reason in ce.report("submitted")["message"]
    assert not (ce.report("ended") or ce.system.cancelled)
    ce.run(10)
    assert ce.is_stopped() and ce.report("ended")["outcome"] == "refused"
    assert status.reason in ce.report("ended")["message"]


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
