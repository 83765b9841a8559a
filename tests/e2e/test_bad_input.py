"""Bad input gets exit code 2 and a message that names the cause, and stores nothing."""

import os

import pytest

from tests.support.needs import free_port

pytestmark = pytest.mark.e2e

TRUE = 'Executable = "/bin/true";\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TRUE + 'Arguments = "unclosed;\n', "bad.jdl:2:"),
        ('Arguments = "1";', "Executable"),
        (TRUE + 'InputSandbox = {"absent.dat"};', "absent.dat"),
        (TRUE + 'InputSandbox = {"a/same", "b/same"};', "would both be"),
        (TRUE + 'InputSandbox = {"huge"};', "limit is 8 MB"),
        (TRUE + 'InputSandbox = {"pipe"};', "neither a file nor a folder"),
        (TRUE + "Parameters = 1000001;", "bad.jdl:2:"),
        (TRUE + "X = " + "{" * 200 + "}" * 200, "bad.jdl:2:"),
    ],
    ids=["syntax", "no executable", "missing", "clash", "too large", "pipe", "too many", "too deep"],
)
def test_one_bad_file_stops_the_whole_submission(site, text, cause):
    site.write("a/same", "1")
    site.write("b/same", "2")
    os.truncate(site.write("huge", ""), 1 << 40)
    os.mkfifo(site.work / "pipe")
    before = site.client.jobs()
    result = site.cli("submit", site.script_job("true"), site.write("bad.jdl", text), "-f", "ids", code=2)
    assert cause in result.stderr and result.stdout == ""
    assert site.client.jobs() == before
    assert not (site.work / "ids").exists()
    assert not list(site.tmp.glob("tmp*"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["submit", "absent.jdl"], "absent.jdl"),
        (["submit", "."], "."),
        (["submit", "/dev/zero"], "16 MB"),
        (["submit", "ok.jdl", "-f", "no/such/ids"], "no/such/ids"),
        (["submit", "ok.jdl", "--request-id", "x" * 300], "255"),
        *(([command, "987654"], "987654") for command in ("status", "wait", "output", "logs", "kill")),
        (["history", "987654-987660"], "987654"),
        (["status", "9" * 18], "9" * 18),
        (["parameters", "-g", "no such group"], "no such group"),
        (["token", "create", "gate", "--role", "agent"], "site"),
        (["token", "revoke", "987654"], "987654"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_refusals_name_their_cause(site, words, cause):
    site.write("ok.jdl", TRUE)
    before = site.client.jobs()
    result = site.cli(*words, code=2)
    assert cause in result.stderr and result.stdout == ""
    assert site.client.jobs() == before


def test_a_server_refuses_bad_settings_a_taken_port_and_a_folder_in_use(site):
    free = ["--listen", "127.0.0.1:0"]
    assert "lease_seconds" in site.cli("serve", "--state", "s", *free, "--set", "lease=5", code=2).stderr
    taken = f"127.0.0.1:{site.endpoint.port}"
    assert "in use" in site.cli("serve", "--state", "s", "--listen", taken, code=2).stderr
    assert str(site.state) in site.cli("serve", "--state", site.state, *free, code=2).stderr
    assert (site.state / "url").exists()


def test_an_agent_refuses_bad_settings_and_a_bad_token(site):
    assert "local" in site.cli("agent", "--ce", "locale", "--state", "a", code=2).stderr
    assert "token" in site.cli("agent", "--state", "a", env={"DIRAC_WMS_TOKEN": "wrong"}, code=2).stderr


def test_exit_code_3_when_nothing_listens(cluster):
    url = f"http://127.0.0.1:{free_port()}"
    cluster.env |= {"DIRAC_WMS_URL": url, "DIRAC_WMS_TOKEN": "any"}
    others = [cluster.spawn("status", 1), cluster.spawn("wait", 1)]
    result = cluster.cli("submit", cluster.write("ok.jdl", TRUE), code=3)
    assert url in result.stderr and result.stdout == ""
    assert [child.wait() for child in others] == [3, 3]
