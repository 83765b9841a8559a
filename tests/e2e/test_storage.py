"""The catalogue and jobs on real S3, XRootD and GridFTP servers."""

import os

import pytest

from tests.support.cluster import file_sizes, setting, until

pytestmark = [pytest.mark.e2e, pytest.mark.server]


def start(cluster, server, *settings):
    """The element `remote` is close to the one site, and `spare` is a second place on the same server."""
    elements = [server.element("remote", sites=["here"]), server.element("spare")]
    cluster.env |= server.environment
    cluster.start_server(setting("storage_elements", elements), *settings)
    cluster.start_agent()
    return elements[0]


def stored_by_the_server(cluster):
    sizes = file_sizes(cluster.state)
    return [path for path, size in sizes.items() if path.parent != cluster.state and size > 1 << 20]


@pytest.mark.parametrize("kind", ["s3", "xrootd", "gridftp"])
def test_data_goes_in_through_a_job_to_another_element_and_back(cluster, storage_servers, kind):
    start(cluster, storage_servers(kind))
    data = os.urandom(2 << 20)
    (cluster.work / "raw 1").write_bytes(data)
    cluster.cli("data", "put", "raw 1", "/exp/", "--se", "remote")
    cluster.put("/exp/header", "header", "remote")
    attributes = """InputData = "/exp/raw 1"; InputSandbox = "LFN:/exp/header";
        OutputData = "reco"; OutputSE = "remote"; OutputPath = "/exp";"""
    job = cluster.submit(cluster.script_job("cat header 'raw 1' > reco; env", attributes))
    assert cluster.json("wait", job)[0]["Attempts"] == 1
    assert "secret" not in cluster.output(job)
    assert list(cluster.replicas("/exp/reco")) == ["remote"]

    cluster.cli("data", "replicate", "/exp/reco", "--to", "spare")
    cluster.cli("data", "rm", "/exp/reco", "--se", "remote")
    assert cluster.cli("data", "get", "/exp/reco").stderr == ""
    assert (cluster.work / "reco").read_bytes() == b"header" + data
    until(lambda: not stored_by_the_server(cluster), "the server to keep no copy")


def test_a_sandbox_can_name_a_gsiftp_file(cluster, storage_servers):
    element = start(cluster, storage_servers("gridftp"))
    (replica,) = cluster.put("/exp/geometry", "round", "remote")["Replicas"]
    url = f"{element['url']}/{replica['Path']}"
    job, lost = (
        cluster.submit(
            cluster.script_job("cat ./*geometry", f'InputSandbox = "{entry}"; ShallowRetryCount = 0;')
        )
        for entry in (url, f"{element['url']}/absent")
    )
    cluster.cli("wait", job)
    assert cluster.output(job) == "round"
    assert "absent" in cluster.cli("wait", lost, code=1).stdout


def test_sandboxes_can_live_on_s3(cluster, storage_servers):
    start(cluster, storage_servers("s3"), "sandbox_element=spare")
    data = os.urandom(2 << 20)
    (cluster.work / "in").write_bytes(data)
    job = cluster.submit(cluster.script_job("cat in in > out", 'InputSandbox = "in"; OutputSandbox = "out";'))
    cluster.cli("wait", job)
    until(lambda: not stored_by_the_server(cluster), "the server to keep no copy")
    cluster.cli("output", job)
    assert (cluster.work / f"{job}/out").read_bytes() == data * 2
