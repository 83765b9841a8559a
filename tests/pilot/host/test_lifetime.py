"""Deadlines, retirement, and what a killed pilot leaves."""

import math
import os
import signal
import time
from pathlib import Path

import pytest

from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.host import deadlines, leftovers, lifetime, procfs
from dirac_wms.pilot.host.lifetime import RETIRED, Lifetime
from tests.pilot.scripted import is_alive, shell, until, written_pids

NOW = 1_800_000_000


class Clock:
    seconds = 0

    def monotonic(self):
        return self.seconds

    def time(self):
        return NOW + self.seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    for module in (lifetime, deadlines):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(deadlines, "_began", lambda: NOW - 100)
    return clock


def life(**settings):
    return Lifetime(PilotConfig("", "", "", "", **settings))


def test_the_attributes_follow_the_earliest_limit(clock):
    own = life(lifetime_seconds=9000, job_max_seconds=60)
    own.heed({"glidein_max_walltime": 99999, "GLIDEIN_Job_Max_Time": 1000})
    assert own.attributes() == {
        "GLIDEIN_Max_Walltime": 9000,
        "GLIDEIN_Job_Max_Time": 1000,
        "GLIDEIN_Max_Idle": 1200,
        "GLIDEIN_ToDie": NOW + 9000,
        "GLIDEIN_ToRetire": NOW + 8000,
    }
    own.heed_batch_system(5030, "Slurm")
    assert (own.attributes()["GLIDEIN_ToDie"], own.leave_at, own.retire_at) == (NOW + 5000, 4992, 4000)
    own.heed({"GLIDEIN_Max_Walltime": 3000, "GLIDEIN_Max_Idle": 5})
    assert (own.retire_at, own.idle_seconds) == (2000, 5)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"GLIDEIN_Job_Max_Time": 100}, "would retire at once"),
        ({"GLIDEIN_Max_Idle": -1}, "number of seconds"),
    ],
)
def test_limits_that_cannot_work_are_refused(clock, attributes, cause):
    with pytest.raises(ValueError, match=cause):
        life(lifetime_seconds=100).heed(attributes)


def test_no_job_starts_after_retirement_or_with_too_little_time(clock):
    own = life(lifetime_seconds=1000, job_max_seconds=100)
    clock.seconds = 899
    assert (own.objection({"wall_seconds": 93}), "less time" in own.objection({"wall_seconds": 94})) == (
        "",
        True,
    )
    clock.seconds = 900
    assert (own.objection({}), life().objection({"wall_seconds": 10**9})) == (RETIRED, "")


@pytest.mark.parametrize(
    ("environment", "files", "left"),
    [
        ({}, {}, None),
        ({"SLURM_JOB_END_TIME": NOW + 50, "PBS_WALLTIME": 600}, {}, 50),
        ({"SLURM_JOB_END_TIME": NOW - 50, "PBS_WALLTIME": 600}, {}, 500),
        ({"PBS_WALLTIME": "soon", "SLURM_JOB_ID": 7}, {}, None),
        ({"SLURM_JOB_ID": 7}, {"squeue": "#!/bin/sh\necho Welcome 1; echo 1-02:03:04"}, 93784),
        ({"SLURM_JOB_ID": 7}, {"squeue": "#!/bin/sh\necho 3:04"}, 184),
        ({"SLURM_JOB_ID": 7}, {"squeue": "#!/bin/sh\necho UNLIMITED"}, None),
        (
            {"_CONDOR_JOB_AD": "ad"},
            {"ad": f"AllowedJobDuration = 300\nJobCurrentStartDate = {NOW - 5}\n"},
            295,
        ),
        ({"_CONDOR_MACHINE_AD": "ad"}, {"ad": f"Cpus = 1\nGLIDEIN_ToDie = {NOW + 70}\n"}, 70),
        ({"JOBFEATURES": "."}, {"wall_limit_secs": "300\n", "jobstart_secs": f"{NOW - 20}\n"}, 280),
        ({"JOBFEATURES": ".", "MACHINEFEATURES": "."}, {"shutdowntime": f"{NOW + 9}"}, 9),
    ],
)
def test_the_batch_systems_deadline_is_found(clock, tmp_path, monkeypatch, environment, files, left):
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    found = deadlines.earliest({"PATH": str(tmp_path), **{k: str(v) for k, v in environment.items()}}, 1)
    assert (found and found[0]) == left


def test_a_limit_on_cpu_time_counts_only_where_it_is_the_whole_jobs(clock, monkeypatch):
    monkeypatch.setattr(deadlines.resource, "getrlimit", lambda _: (800, 800))
    assert (deadlines.earliest({"LSB_JOBID": "1"}, 4)[0], deadlines.earliest({}, 4)) == (200, None)


def test_a_pilot_hands_back_a_job_that_would_outlast_its_batch_job(server, start):
    start(environment={"SLURM_JOB_END_TIME": str(end := int(time.time()) + 3600)})
    report = server.run(shell("true", wall_seconds=3600))
    assert (report["outcome"], "less time left" in report["message"]) == ("returned", True)
    assert server.calls[0]["seconds_left"] < 3570
    assert end - 33 <= server.calls[0]["node"]["attributes"]["GLIDEIN_ToDie"] <= end - 30


def test_slurm_is_asked_again_and_its_last_answer_outlasts_its_silence(clock, tmp_path):
    def left_after(seconds, answer):
        (tmp_path / "squeue").write_text(f"#!/bin/sh\n{answer}")
        (tmp_path / "squeue").chmod(0o755)
        clock.seconds += seconds
        found.refresh(lambda _: None)
        return found.earliest()[0]

    environment = {"PATH": str(tmp_path), "SLURM_JOB_ID": "7", "SLURM_JOB_END_TIME": str(NOW + 9000)}
    found = deadlines.Deadlines(environment, 1)
    assert left_after(10, "echo 50:00") == 8990
    assert left_after(600, "echo 50:00") == 3000
    assert left_after(600, "exit 1") == 2400
    assert left_after(600, "echo UNLIMITED") == math.inf


def test_a_shutdown_that_moves_is_heeded(server, start, tmp_path):
    def move(seconds):
        (tmp_path / "new").write_text(str(end := int(time.time()) + seconds))
        (tmp_path / "new").replace(tmp_path / "shutdowntime")
        return end

    def advertised_end():
        return [call for call in server.calls if "node" in call][-1]["node"]["attributes"]["GLIDEIN_ToDie"]

    move(9000)
    pilot = start(environment={"MACHINEFEATURES": str(tmp_path)}, skips=True)
    job = shell("true", wall_seconds=3600)
    assert server.run(job)["outcome"] == "succeeded"
    end = move(1000)
    assert server.run(job)["outcome"] == "returned"
    assert server.calls[-1]["seconds_left"] < 1000 and end - 33 <= advertised_end() <= end - 29
    move(9000)
    assert server.run(job)["outcome"] == "succeeded"
    # With no job about to start, only its own clock makes it look.
    running = server.add(shell("sleep 600"))
    until(lambda: server.told(running, "started"))
    move(-5)
    pilot.skip(10)
    report = server.result(running)
    assert (report["outcome"], report["message"], pilot.wait()) == ("evicted", "The pilot's time ran out", 0)


def test_an_idle_pilot_leaves_at_retirement_and_does_not_wait_out_its_call(server, start):
    server.lease_seconds = 3000
    pilot = start(lifetime_seconds=1001, job_max_seconds=1000)
    assert (pilot.wait(45), server.calls[-1]["leaving"]) == (0, RETIRED)


def test_a_retired_pilot_lets_its_job_finish_and_takes_no_other(server, start, tmp_path):
    first = server.add(shell(f"until [ -e {tmp_path}/go ]; do sleep 0.02; done"))
    pilot = start(lifetime_seconds=1300, job_max_seconds=1000, skips=True)
    until(lambda: server.told(first, "started"))
    pilot.skip(300)
    until(lambda: "Retiring" in pilot.log.read_text() and "free" not in server.calls[-1])
    server.add(shell("true"))
    (tmp_path / "go").touch()
    assert (pilot.wait(), server.calls[-1]["leaving"]) == (0, RETIRED)
    assert (len(server.waiting), server.result(first)["outcome"]) == (1, "succeeded")


def test_the_next_pilot_sweeps_a_killed_ones_folder_and_never_a_live_ones(server, start, tmp_path):
    live, killed, other = (tmp_path / f"dirac-wms-pilot-{name}" for name in ("live", "killed", "other"))
    pilots = {}
    for count, folder in enumerate((live, killed), 1):
        pilots[folder] = start(cores=1, scratch=str(folder))
        # Its own line to the server, which knows of one pilot only, is cut once the job runs.
        job = server.add(shell(f"echo $$ >>{tmp_path}/pids; exec sleep 600"))
        payloads = written_pids(tmp_path / "pids", count)
        pilots[folder].send_signal(signal.SIGSTOP)
        server.revoke(job)
    (guardian,) = (pid for pid in procfs.with_descendants([pilots[killed].pid])[1:] if pid not in payloads)
    os.kill(guardian, signal.SIGKILL)
    pilots[killed].kill()
    until(lambda: not is_alive(guardian) and pilots[killed].poll())
    other.mkdir()
    (other / ".alive").write_text("another-node")
    assert list(map(is_alive, payloads)) == [True, True]
    assert start(scratch=f"{tmp_path}/dirac-wms-pilot-next", max_idle_seconds=0).wait() == 0
    assert [path.exists() for path in (live, killed, other)] == [True, False, True]
    assert list(map(is_alive, payloads)) == [True, False]
    assert leftovers.sweep_beside(f"{tmp_path}/dirac-wms-pilot-next") == []
