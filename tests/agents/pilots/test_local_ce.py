import contextlib
import time

import pytest

from dirac_wms.agents.batch.base import State
from dirac_wms.agents.pilots.local_ce import CeError, LocalCe, PilotProcesses, ProcessStatus
from dirac_wms.agents.settings import CeSettings
from dirac_wms.agents.state import AgentState
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.host.lifetime import Lifetime
from dirac_wms.wire.endpoint import Endpoint

ENDPOINT = Endpoint("http://127.0.0.1:1", "token")


class Rig(PilotProcesses):
    """A CE that starts nothing and says what it is told to, with a fleet and a clock."""

    def __init__(self, ledger):
        super().__init__(CeSettings(), ledger.folder, lambda: None)
        self.ledger = ledger
        self.now = 0.0
        self.fleet = LocalCe(self, lambda: self.now)

    def submit(self, pilot):
        return "1"

    def status(self, pilots):
        if isinstance(self.answer, CeError):
            raise self.answer
        return [self.answer for _ in pilots]

    def live(self, answer):
        self.answer = answer
        self.fleet.submit(self.ledger.add(1, "local", "local", ENDPOINT), "site", ENDPOINT)
        return self.fleet.refresh()


@pytest.fixture
def rig(tmp_path):
    with contextlib.closing(AgentState(tmp_path)) as ledger:
        yield Rig(ledger)


def test_the_pause_doubles_to_its_cap_and_ends_with_a_pilot_that_works(rig):
    died = ProcessStatus(State.ENDED, "no", failed_at_start=True)
    for ceiling in (1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300):
        rig.live(died)
        assert not rig.fleet.advertisement()["available"]
        assert 0.7 * ceiling < rig.fleet.pause_seconds <= ceiling
        rig.now += ceiling
        assert rig.fleet.advertisement()["available"]
    rig.live(ProcessStatus(State.ENDED, "idle"))
    rig.live(died)
    assert rig.fleet.pause_seconds <= 1


@pytest.mark.parametrize("answer", [ProcessStatus(State.UNKNOWN), CeError("timed out")])
def test_a_pilot_of_unknown_state_keeps_its_place(answer, rig):
    assert rig.live(answer) == []
    assert rig.fleet.room() == 0


def test_in_an_allocation_it_advertises_the_time_that_is_left(rig, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 60_000))
    assert 57_000 < rig.fleet.advertisement()["seconds"] < 60_000 - 30
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 600))
    rig.now += 300
    first = rig.fleet.advertisement()["seconds"]
    rig.now += 200
    assert 0 < rig.fleet.advertisement()["seconds"] < first - 180 < 360


def test_its_pilot_can_take_the_longest_job_that_it_advertises(rig):
    rig.settings.lifetime_seconds = 3600
    rig.live(ProcessStatus(State.RUNNING))
    lifetime = Lifetime(PilotConfig.load(str(rig.ledger.entries()[0].settings_file)))
    assert lifetime.objection({"wall_seconds": rig.fleet.advertisement()["seconds"]}) == ""
