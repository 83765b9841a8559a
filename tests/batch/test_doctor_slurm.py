"""`doctor` the whole way on a real Slurm."""

import json

import pytest

from tests.support.batch import REAL

pytestmark = [*REAL, pytest.mark.e2e]


def test_a_pilot_calls_home_and_nothing_is_left(slurm, cluster):
    job = cluster.submit('Executable = "/bin/true";')
    ces = [slurm.settings(type="slurm"), slurm.settings(type="slurm", name="wrong", queue="nowhere")]
    config = cluster.write("agent.yaml", json.dumps({"site": "north", "ces": ces}))
    before = set(slurm.work.iterdir())
    findings = cluster.json("doctor", "--config", config, code=1)
    good = {each["Step"]: each for each in findings if each["CE"] == "slurm" and each["OK"]}
    assert list(good) == ["auth", "account", "staging", "script", "submit", "pilot"]
    assert good["account"]["Message"] == f"jobs run as {slurm.user}"
    assert "#SBATCH" in good["script"]["Text"]
    assert not findings[-1]["OK"] and "invalid partition specified: nowhere" in findings[-1]["Message"]
    (pilot,) = cluster.client.pilots()
    assert (pilot["State"], bool(pilot["Started"]), cluster.job(job)["Attempts"]) == ("ended", True, 0)
    assert slurm.run("squeue", "-h", f"--user={slurm.user}") == ""
    assert (set(slurm.work.iterdir()), list(cluster.home.iterdir())) == (before, [])
