"""An operator's `replay` of another owner's job."""

import pytest

from dirac_wms.cli.replay import confinement_for
from dirac_wms.core.errors import NotPermitted
from tests.support.cluster import Cluster

pytestmark = [pytest.mark.server, pytest.mark.e2e]


def test_it_is_confined_unless_the_operator_trusts_it(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        cluster.start_agent(trust=None)
        token, planted = cluster.state / "operator.token", cluster.work / "planted"
        ana = {"DIRAC_WMS_TOKEN": cluster.client.create_token("ana")}
        cluster.write("in.txt", "fed\n")
        script = f"cat; cat {token}; touch {planted}; echo made > out.txt; cat out.txt"
        job = cluster.submit(
            cluster.script_job(script, 'StdInput = "in.txt"; InputSandbox = "in.txt";'), env=ana
        )
        reader = cluster.submit(f'Executable = "/bin/cat"; StdInput = "{token}";', env=ana)
        cluster.client.wait([job, reader])
        assert cluster.output(job) == "fed\nmade\n"

        assert "std.out has the same checksum" in cluster.cli("replay", job).stdout
        assert (cluster.work / f"{job}.1/out.txt").exists() and not planted.exists()
        assert cluster.endpoint.token not in cluster.cli("replay", reader, code=1).stderr
        assert "--trust" in cluster.cli("replay", job, "--prepare", "-D", "b", code=2).stderr
        assert cluster.endpoint.token in cluster.cli("replay", job, "--trust", "-D", "c").stderr


def test_it_is_refused_on_a_machine_that_cannot_confine(monkeypatch):
    monkeypatch.setattr(
        "dirac_wms.pilot.isolation.methods.choose", lambda wanted: ("none", "No method works")
    )
    with pytest.raises(NotPermitted, match="No method works, and the job is ana's"):
        confinement_for("ana", [])
