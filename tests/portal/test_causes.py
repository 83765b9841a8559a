"""A campaign's causes of failure, as the portal, the command and the Python client show them."""

import json

import pytest

from dirac_wms.cli.main import main
from dirac_wms.client import Client
from dirac_wms.core.errors import JobFailed
from tests.support.archive import delete
from tests.support.services import TRUE, inline

HOSTILE = "OSError: <img src=x onerror=alert(1)> \x1b[2J\u202e"
LINES = ["ValueError: event 7", "KeyError: 'pt'", "ValueError: event 81", HOSTILE]


def fail(world, lines, stream="stderr", jdl=""):
    parent = world.submit(TRUE + f"Parameters = {len(lines)}; {jdl}")
    pilot = world.pilot(cores=len(lines))
    for job, line in zip(sorted(pilot.take()), lines, strict=True):
        files = {"stdout": inline(b"begun\n"), stream: inline(f"Traceback\n{line}\n".encode())}
        pilot.end(job, "failed", message="Exited with code 1", error_line=line, files=files)
    return parent


@pytest.fixture
def cli(site, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("DIRAC_WMS_URL", site.url)
    monkeypatch.setenv("DIRAC_WMS_TOKEN", site.token("ana"))

    def run(*words, code=0):
        assert main([str(word) for word in words]) == code
        return capsys.readouterr()

    return run


def test_the_portal_shows_each_cause_as_text_and_reschedules_only_its_subjobs(world, ana):
    parent = fail(world, LINES)
    page = ana.get(f"/jobs/{parent}")
    assert all(text in page.text for text in (LINES[1], LINES[2], "<img src=x onerror=alert(1)>", r"\u202e"))
    assert not any("Error" in href for _, href in page.links)  # addresses reach proxies' logs
    listed = ana.get(page.link("2 jobs")).text
    assert LINES[0] in listed and LINES[2] in listed and LINES[1] not in listed
    assert ana.press(page, "Reschedule these").messages == ["Rescheduled 2 jobs."]
    assert [world.state(parent + n) == "Failed" for n in range(1, 5)] == [False, True, False, True]


@pytest.mark.parametrize("is_archived", [False, True])
def test_every_command_names_the_causes_and_logs_shows_the_commonest(world, cli, is_archived):
    parent = fail(world, LINES)
    if is_archived:
        delete(world, parent)
        world.settle()
    causes = [
        f"2 subjobs failed, such as {parent + 3}: Exited with code 1: ValueError: event 81\n",
        f"Subjob {parent + 2} failed: Exited with code 1: KeyError: 'pt'\n",
        r"OSError: <img src=x onerror=alert(1)> \x1b[2J\u202e",
    ]
    logs = cli("logs", parent)
    for said in (
        cli("status", parent).out,
        cli("wait", parent, code=1).err,
        cli("why", parent).out,
        logs.err,
    ):
        assert all(cause in said for cause in causes), said
    assert logs.out == "Traceback\nValueError: event 81\n" == cli("logs", parent, "--follow").out
    assert f"standard error of its failed subjob {parent + 3}" in logs.err
    assert f"logs {parent + 2} --stderr" in logs.err
    assert json.loads(cli("logs", parent, "--json").out)["JobID"] == parent + 3
    assert cli("logs", parent + 2).out == "begun\n"
    for words in (["status", parent + 2], ["why", parent + 2], ["jobs", "--parent", parent]):
        assert "KeyError: 'pt'" in cli(*words).out


def test_logs_of_a_parent_finds_a_log_that_exists_or_says_why_there_is_none(world, cli):
    printed = cli("logs", fail(world, ["KeyError: 'pt'"], "stdout"))
    assert "KeyError" in printed.out and "standard output of its failed subjob" in printed.err
    parent = world.submit(TRUE + "Parameters = 3; ShallowRetryCount = 0;")
    assert "none of its subjobs has failed" in cli("logs", parent, code=2).err
    pilot = world.pilot(cores=3)
    *lost, last = sorted(pilot.take())
    for job in lost:
        pilot.end(job, "lost", message="No input")
    assert "failed before they ran" in cli("logs", parent, code=2).err
    pilot.end(last, "failed", files={"stderr": inline(b"broken\n")})
    assert cli("logs", parent).out == "broken\n"


def test_the_python_client_raises_the_causes_and_selects_by_them(world, site):
    parent = fail(world, LINES)
    with Client(site.url, site.token("ana")) as client:
        with pytest.raises(
            JobFailed, match=r"(?s)2 failed.*event 81\n1 failed.*'pt'.*\\x1b.*Traceback"
        ) as raised:
            client.job(parent).wait(progress=False)
        cause = raised.value.details["job"]["FailureCauses"][0]
        found = client.jobs(parent=parent, cause=cause["Cause"], error_id=cause["ErrorID"])
        assert [job["ErrorLine"] for job in found] == [LINES[2], LINES[0]]
        assert client.log(parent, "stderr") == b"Traceback\nValueError: event 81\n"
