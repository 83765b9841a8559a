import io
import tarfile
import xmlrpc.client
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import until

pytestmark = pytest.mark.e2e


def archive(name, content):
    sink, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size = len(content)
    with tarfile.open(fileobj=sink, mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(content))
    return sink.getvalue()


def test_a_job_with_files_runs_through_the_stock_client(server):
    wms = server.proxy(server.token("ana"))
    jdl = 'Executable = "/bin/cp"; Arguments = "-v in out"; InputSandbox = "in"; OutputSandbox = "out";'
    inputs = {"in": wms.putSandbox(archive("in", b"\0\xff"))}
    job = wms.submitJob(jdl, "request", inputs)
    assert wms.submitJob(jdl, "request", inputs) == job
    assert wms.waitJobs([job], "", 60) == {"final": True, "counts": {"Outputready": 1}, "parents": []}
    record = wms.getJobStatus(job)
    assert (record["Owner"], record["ExitCode"], record["Site"]) == ("ana", 0, "here/local")
    assert b"out" in wms.getJobLog(job)["data"]
    with tarfile.open(fileobj=io.BytesIO(wms.getJobFile(job, "output"))) as tar:
        assert tar.extractfile("out").read() == b"\0\xff"


def test_kill_and_text_that_xml_cannot_hold(server):
    wms = server.proxy(server.token("ana"))
    jdl = 'Executable = "/bin/true";\r\nSite = "nowhere"; JobName = "<a&b>"; // \x1b\r\n'
    job = server.call(server.token("ana"), "submitJob", jdl=jdl)
    assert wms.killJob(job) is True
    record = wms.getJobStatus(job)
    assert (record["Status"], record["JobName"], record["ExitCode"]) == ("Killed", "<a&b>", None)
    assert wms.getJobJDL(job) == jdl.replace("\x1b", "\N{REPLACEMENT CHARACTER}")


@pytest.mark.parametrize(
    ("call", "code", "words"),
    [
        (lambda wms: wms.submitJob("Executable = ;"), 400, "job.jdl:1:13"),
        (lambda wms: wms.getJobStatus(999999), 404, "no job 999999"),
        (lambda wms: wms.getJobStatus([1]), 400, "Expected `int`"),
        (lambda wms: wms.killJob(1, 2), 400, "at most 1"),
        (lambda wms: wms.submitJobs(""), 404, "nearest is 'submitJob'"),
        (lambda wms: wms.createToken("me"), 403, "operator"),
    ],
)
def test_a_refusal_is_a_fault_that_names_the_cause(server, call, code, words):
    with pytest.raises(xmlrpc.client.Fault, match=words) as fault:
        call(server.proxy(server.token("ana")))
    assert fault.value.faultCode == code


@pytest.mark.parametrize(
    "body",
    [
        b"not xml",
        b'<!DOCTYPE m [<!ENTITY a "whoAmI">]><methodCall><methodName>&a;</methodName><params/></methodCall>',
        b"<methodCall><methodName>killJob</methodName><params><value><int>x</int></value></params></methodCall>",
    ],
)
def test_a_broken_call_and_entities_are_refused(server, body):
    with pytest.raises(xmlrpc.client.Fault, match="can't be read"):
        xmlrpc.client.loads(server.request("POST", "/RPC2", body, server.operator)[1])


def test_revoking_a_token_ends_its_held_call(server):
    def is_held():
        """Beside this request."""
        return b'dirac_wms_requests_open{callers="users"} 2' in server.request("GET", "/metrics")[1]

    token = server.token("eve")
    job = server.call(token, "submitJob", jdl='Executable = "/bin/true"; Site = "nowhere";')
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(server.proxy(token).waitJobs, [job], "", 50)
        until(is_held, "the call to be held")
        server.call(server.operator, "revokeToken", id=server.call(token, "whoAmI")["tokenId"])
        with pytest.raises(xmlrpc.client.Fault, match="revoked"):
            held.result()
