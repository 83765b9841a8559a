"""The catalogue and jobs on real S3, XRootD, GridFTP and WebDAV servers."""

import os
import shlex
import zlib
from pathlib import Path

import pytest

from dirac_wms.core.errors import NotFound
from tests.batch.contract import start_agent
from tests.batch.standins.site_folder import StandIn
from tests.storage.drivers import request
from tests.support.cluster import file_sizes, setting, until
from tests.wire.servers import Server, tunnel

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


def writes(cluster, element):
    """With no retries of any kind."""
    attributes = f"""OutputData = "{element}"; OutputSE = "{element}"; OutputPath = "/exp";
        RetryCount = 0; ShallowRetryCount = 0;"""
    return cluster.submit(cluster.script_job(f"printf good > {element}", attributes))


def assert_stored_sound(cluster, job, element):
    assert cluster.json("wait", job)[0]["Attempts"] == 1
    assert cluster.client.read_data(f"/exp/{element}") == b"good"
    assert {name: r["State"] for name, r in cluster.replicas(f"/exp/{element}").items()} == {element: "good"}


def flipping(cluster, command, times):
    """A copy command that changes a byte of its first uploads, and leaves a line in `uploads` for each."""
    script = f"""echo >> {cluster.work}/uploads; source=${{1#file://}}
        if [ $(wc -l < {cluster.work}/uploads) -le {times} ]; then
            tr d e < "$source" > {cluster.work}/flipped; source={cluster.work}/flipped
        fi
        exec {command} "$source" "$2" """
    return ["sh", "-c", script, "-", "{source}", "{target}"]


def test_uploads_that_a_proxy_or_a_copy_command_damages_are_sent_again(cluster, storage_servers):
    def flip_the_first(put):
        data = put.body().replace(b"d", b"e" if len(proxy.seen) == 1 else b"d")
        put.answer(b"", request("PUT", put.path, data)[0])

    elements = [storage_servers(kind).element(kind) for kind in ("s3", "gridftp")]
    cluster.env |= storage_servers("gridftp").environment
    cluster.start_server(setting("storage_elements", elements))
    commands = setting("ces.0.copy_commands", {"gsiftp": flipping(cluster, "globus-url-copy -cd", 1)})
    with Server(flip_the_first) as proxy:
        cluster.start_agent("--set", commands, env={"http_proxy": proxy.url})
        for kind, job in {kind: writes(cluster, kind) for kind in ("s3", "gridftp")}.items():
            assert_stored_sound(cluster, job, kind)
    assert (len(proxy.seen), (cluster.work / "uploads").read_text()) == (2, "\n\n")


def test_direct_mode_goes_through_the_server_if_its_own_uploads_stay_damaged(
    cluster, storage_servers, tmp_path
):
    cluster.start_server(setting("storage_elements", [storage_servers("xrootd").element("far")]))
    with StandIn("pbs", tmp_path / "pbs") as pbs:
        ce = {"type": "pbs", "mode": "direct", "environment": pbs.environment, "poll_seconds": 0.5}
        commands = {"root": flipping(cluster, "xrdcp -f -s -p", 99)}
        start_agent(cluster, {**ce, "total_cpus": 100, "copy_commands": commands})
        assert_stored_sound(cluster, writes(cluster, "far"), "far")
    assert (cluster.work / "uploads").read_text() == "\n" * 3


def test_a_file_on_webdav_is_registered_unread_and_no_damaged_copy_is_taken(cluster, storage_servers):
    server = storage_servers("webdav")
    element = server.element("remote", sites=["here"])
    cluster.start_server(setting("storage_elements", [element]))
    odd, token_file = "ré 1&<b>#%41+.dat", Path(element["token_file"])
    own_token = token_file.read_text()
    token_file.write_text(server.token("READ_METADATA"))  # which can't read a byte
    for name in (odd, "for-job", "for-get"):
        file = server.plant(element, f"raw/{name}", b"121")
        (record,) = cluster.json("data", "register", f"/d/{name}", "--se", "remote", "--path", f"raw/{name}")
        assert (record["Size"], record["SHA256"], record["Adler32"]) == (3, "", f"{zlib.adler32(b'121'):08x}")
        if name != odd:
            file.write_bytes(b"122")
    token_file.write_text(own_token)

    def reads(name):
        attributes = f"""InputData = "/d/{name}"; OutputData = "copy"; OutputSE = "remote";
            OutputPath = "/%j"; ShallowRetryCount = 0;"""
        return cluster.submit(cluster.script_job(f"cat {shlex.quote(name)} > copy", attributes))

    # Only the pilot's own transfers pass this proxy.
    with Server(tunnel) as proxy:
        cluster.start_agent(env={"https_proxy": proxy.url})
        cluster.cli("wait", job := reads(odd))
        assert [each.path for each in proxy.seen] == [f"127.0.0.1:{server.port}"] * 2
        assert "checksum mismatch (at remote)" in cluster.cli("wait", reads("for-job"), code=1).stdout
    assert "(3 bytes, adler32 012b0095, not" in cluster.cli("provenance", f"/{job}/copy").stdout
    # It has the same Adler-32.
    cluster.write(odd, "202")
    assert "with other content" in cluster.cli("data", "get", f"/d/{odd}", code=2).stderr
    cluster.cli("data", "get", f"/{job}/copy", f"/d/{odd}", "--overwrite")
    assert (cluster.work / "copy").read_bytes() == (cluster.work / odd).read_bytes() == b"121"
    cluster.cli("data", "get", f"/d/{odd}")
    with pytest.raises(NotFound, match="its checksum is wrong"):
        cluster.client.read_data("/d/for-get")
    for name in ("/d/for-job", "/d/for-get"):
        until(lambda: cluster.replicas(name)["remote"]["State"] == "bad", f"{name} to be bad")  # noqa: B023
    # Every macaroon of this server starts alike.
    assert own_token[:20] not in cluster.logs(whole=True)


def test_jobs_wait_for_an_expired_token_to_be_renewed_and_spend_no_retry(cluster, storage_servers):
    server = storage_servers("webdav")
    element = server.element("remote", sites=["here"], trust_macaroons=False)
    cluster.start_server(setting("storage_elements", [element]), "sandbox_element=remote")
    cluster.put("/exp/in", "data", "remote")
    cluster.write("shipped", "sandbox")
    strict = 'Executable = "/bin/cat"; ShallowRetryCount = 0;'
    jobs = [
        cluster.submit(f'{strict} Arguments = "in"; InputData = "/exp/in";'),
        cluster.submit(f'{strict} Arguments = "shipped"; InputSandbox = "shipped";'),
        writes(cluster, "remote"),
    ]
    token_file = Path(element["token_file"])
    token_file.write_text(server.token(caveats=["before:2020-01-01T00:00:00Z"]))
    cluster.start_agent(slots=3)
    for job in jobs:
        until(lambda: "has expired" in cluster.cli("why", job).stdout, f"job {job} to wait")  # noqa: B023
    cluster.await_state(jobs[2], "Rescheduled")
    token_file.write_text(server.token())
    cluster.cli("wait", *jobs)
    assert [cluster.output(job) for job in jobs[:2]] == ["data", "sandbox"]
    assert cluster.client.read_data("/exp/remote") == b"good"
