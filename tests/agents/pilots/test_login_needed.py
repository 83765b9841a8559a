"""A batch CE whose SSH connection, which a person opened, comes and goes."""

import pytest

from dirac_wms.agents.batch.base import State
from dirac_wms.agents.batch.errors import CutOff, LoginNeeded
from dirac_wms.agents.batch.stuck import STUCK_SECONDS
from dirac_wms.agents.settings import CeSettings
from tests.agents.pilots.test_batch_ce import rig_with  # noqa: F401

REQUEST = "A login is needed"


@pytest.fixture
def rig(rig_with):  # noqa: F811
    return rig_with(ssh="login", ssh_socket="/socket")


def drop(rig, **faults):
    steps = ("status", "cancel", "load", "longest", "fetch_log", "clean")
    rig.system.faults = dict.fromkeys(steps, LoginNeeded(REQUEST)) | faults


def log_in(rig, cycles=1):
    rig.system.faults = {}
    rig.cycle(cycles)


def test_an_idle_ce_soon_asks_for_a_login(rig):
    drop(rig)
    rig.cycle()
    assert (rig.reason, rig.fleet.room()) == (REQUEST, 0)


def test_pilots_outlast_a_long_drop(rig):
    running, _ = rig.submit(2)
    rig.set([running], State.RUNNING)
    drop(rig)
    rig.cycle(3, STUCK_SECONDS)
    assert (rig.reason, rig.ended) == (REQUEST, {})
    log_in(rig)
    assert (rig.reason, rig.ended, rig.system.asked["cancel"]) == ("", {}, 0)


@pytest.mark.parametrize(
    ("step", "error", "arrived"),
    [("submit", LoginNeeded, False), ("submit", CutOff, False), ("reply", CutOff, True)],
)
def test_a_drop_during_a_submission_is_no_failure(rig, step, error, arrived):
    drop(rig, **{step: error(REQUEST)})
    (name,) = rig.submit(1)
    assert (rig.reason, rig.fleet.room()) == (REQUEST, 0)
    rig.cycle(3)
    log_in(rig, 2)
    assert (rig.reason, rig.fleet.pause_seconds, rig.system.asked["submit"]) == ("", 0, 1)
    assert rig.fleet.room() > 1
    if arrived:
        assert (rig.told[name].pilot.record.batch_id, rig.ended) == (f"id-{name}", {})
    else:
        assert rig.ended[name].final and rig.ended[name].unneeded


def test_files_are_removed_after_the_login(rig):
    drop(rig, submit=LoginNeeded(REQUEST))
    rig.submit(1)
    rig.cycle(2)
    assert rig.system.asked["clean"] == 1
    log_in(rig, 3)
    assert rig.system.asked["clean"] == 2


@pytest.mark.parametrize(
    ("host", "path"), [("", "/s"), ("a", "s"), ("a", "/%h"), ("a", "/" + "s" * 90), ("a", "/s\n")]
)
def test_a_socket_that_cannot_work_is_refused(host, path):
    with pytest.raises(ValueError, match=r"`ssh_socket`|one line"):
        CeSettings(ssh=host, ssh_socket=path)
