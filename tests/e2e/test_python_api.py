"""The Python API against real servers, used as an analyst would."""

import os
import pty
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import dirac_wms as wms
from dirac_wms import Job, placeholder
from tests.support.cluster import until

pytestmark = pytest.mark.e2e


def shell(script, *words, **keywords):
    return Job(executable="/bin/sh", arguments=["-c", script, "sh", *words], **keywords)


def gated(gate, script="", **keywords):
    """It runs `script` once the file `gate` is there."""
    return shell(f'until [ -e "$1" ]; do sleep 0.02; done; {script}', gate, **keywords)


@pytest.fixture
def client(site):
    until(site.client.sites, "the agent to register")
    return site.client


def test_a_handle_stands_for_its_id(client):
    first, second = (client.submit(shell("true"), hold=True) for _ in range(2))
    assert client.job(str(first.id)) == client.job(first) == first
    assert client.kill(first)["changed"] == client.release([second])["changed"] == 1
    records = client.wait(handle for handle in (first, second))
    assert [record["Status"] for record in records] == ["Killed", "Outputready"]
    for wrong in (
        lambda: client.kill(True),
        lambda: client.job("x"),
        lambda: client.submit_many([shell("")]),
    ):
        with pytest.raises(wms.BadInput):
            wrong()


def test_output_is_read_and_downloaded(client, tmp_path):
    (tmp_path / "in.txt").write_text("é")
    script = "mkdir d; cp in.txt d/a; head -c 2000000 /dev/urandom | tee big; echo oh >&2"
    job = shell(script, folder=tmp_path, input_sandbox="in.txt", output_sandbox=["d", "b*"], job_name="n")
    handle = client.submit(job, request_id="once").wait()
    assert handle == client.submit(job, request_id="once") == client.job(handle.id)
    assert (handle.succeeded, handle.status(), handle.record["ExitCode"]) == (True, "Outputready", 0)
    assert repr(handle).startswith(f"<JobHandle {handle.id} 'n' Outputready")
    assert (handle.files(), handle.read("./d/a"), handle.stderr()) == (["big", "d/a"], "é".encode(), "oh\n")
    assert handle.read("std.out") == handle.read("big") == (handle.download(tmp_path) / "big").read_bytes()
    assert len(handle.read("std.out")) == 2_000_000
    with pytest.raises(wms.NotFound, match="no output file 'd': it has big, d/a"):
        handle.read("d")
    assert list(handle.as_completed()) == [handle]
    states = [event["Status"] for event in handle.events()]
    assert (states[0], "Running" in states, states[-1]) == ("Ready", True, "Outputready")
    with pytest.raises(wms.NotFound):
        client.job(10**9)


def test_a_failure_says_why_and_can_be_repaired(client, tmp_path):
    first = client.submit(shell('cat "$1"', tmp_path / "late"))
    second = client.submit(shell("echo two", depends_on=first))
    with pytest.raises(wms.JobFailed, match=r"(?s)is Failed: .*standard error .*No such file") as caught:
        first.wait()
    assert caught.value.details["job"]["ExitCode"] == 1
    assert not second.wait(check=False).succeeded
    with pytest.raises(wms.NotFound, match="ended with no output"):
        second.stdout()
    (tmp_path / "late").write_text("one")
    assert first.reschedule().wait().stdout() == "one"
    until(lambda: second.status() == "Outputready", "the dependant to come back")
    client.delete(second.id)
    until(lambda: client.job(second.id).record.get("Archived"), "the archive")
    copy = second.reschedule()
    assert copy != second and copy.wait().stdout() == "two\n"


def test_a_job_is_steered(client, tmp_path):
    with pytest.warns(UserWarning, match="cores") as caught:
        handle = client.submit(gated(tmp_path / "go", number_of_processors=99, memory=50))
    assert caught[0].filename == __file__
    until(lambda: "NumberOfProcessors=2" in handle.why(), "`why` to give advice")
    for waiting in (handle.wait, lambda **limit: list(handle.events(**limit))):
        with pytest.raises(wms.TimedOut):
            waiting(timeout_seconds=0.05)
    for early in (handle.stdout, lambda: handle.download(tmp_path)):
        with pytest.raises(wms.Conflict, match="has no output"):
            early()
    handle.hold("tea")
    assert "Held" in repr(handle) and "tea" in repr(handle)
    with pytest.raises(wms.BadInput, match="arguments can't be changed"):
        handle.modify(arguments="x")
    handle.modify(number_of_processors=1, memory=None, site=["here"], requirements='other.Site != "a = b"')
    handle.release()
    until(lambda: handle.status() == "Running", "the job to run")
    with pytest.raises(wms.Conflict, match="Running"):
        handle.hold()
    handle.suspend()
    until(lambda: handle.status() == "Suspended", "the job to stop")
    handle.resume()
    until(lambda: handle.status() == "Running", "the job to go on")
    handle.kill()
    with pytest.raises(wms.JobFailed, match="is Killed"):
        handle.wait()


def test_the_log_is_followed(client, tmp_path):
    script = r"""printf 'a\303'; until [ -e "$1" ]; do sleep 0.02; done; printf '\251'"""
    pieces = client.submit(shell(script, tmp_path / "go")).follow_log()
    assert next(pieces) == "a"
    (tmp_path / "go").touch()
    assert list(pieces) == ["é"]


def test_subjobs_come_as_they_end_and_again_when_rescheduled(client, tmp_path):
    script = """[ $2 != 2 ] || until [ -e "$1/go" ]; do sleep 0.02; done
                [ $2 != 1 ] || [ -e "$1/ok" ] && echo $2"""
    handle = client.submit(shell(script, tmp_path, placeholder(), parameters=range(3), merge=True))
    seen = []
    with pytest.raises(wms.TimedOut, match=f"with job {handle.id} "):
        list(handle.as_completed(timeout_seconds=0))
    for subjob in handle.as_completed():
        seen.append((subjob.index, subjob.succeeded))
        if not subjob.succeeded:
            (tmp_path / "ok").touch()
            subjob.reschedule()
        if len(seen) == 3:
            (tmp_path / "go").touch()
    assert (sorted(seen[:3]), seen[3:]) == ([(0, True), (1, False), (1, True)], [(2, True)])
    assert handle.succeeded and handle.stdout() == "0\n1\n2\n"
    client.delete(handle.id)
    until(lambda: client.job(handle.id).record.get("Archived"), "the archive")
    assert [subjob.stdout() for subjob in handle.as_completed()] == ["0\n", "1\n", "2\n"]
    assert handle.subjobs() == list(handle.as_completed())


def test_a_campaign_that_fails_everywhere_ends_the_wait(client):
    handle = client.submit(shell("echo broken >&2; exit 3", parameters=range(3000), max_running=2))
    with pytest.raises(wms.JobFailed, match=r"(?s)is Held.*failed, such as job.*release\(\).*broken"):
        handle.wait()
    with pytest.raises(wms.JobFailed, match="is Held"):
        list(handle.as_completed())

    # A kill in mid-split would leave the rest unmade.
    until(lambda: len(handle.subjobs()) == 3000, "the split to end")

    # A listing costs a call for each thousand subjobs, and so do their events.
    calls, call = [], client.session.connection.call
    subjobs = handle.as_completed()
    first = next(subjobs)
    handle.kill()
    until(lambda: handle.status() == "Killed", "the kill to reach every subjob")
    client.session.connection.call = lambda name, *rest: calls.append(name) or call(name, *rest)
    try:
        assert sorted(subjob.index for subjob in (first, *subjobs)) == list(range(3000))
    finally:
        del client.session.connection.call
    assert len(calls) < 40
    with pytest.raises(wms.BadInput, match="read that of its subjobs"):
        handle.stdout()


def test_subjobs_come_once_across_a_restart(cluster, tmp_path):
    cluster.start_server()
    handle = cluster.client.submit(shell("", parameters=range(4)))
    subjobs = until(lambda: len(found := handle.subjobs()) == 4 and found, "the subjobs")
    subjobs[2].kill()
    ended = handle.as_completed()
    assert next(ended).index == 2
    subjobs[0].kill()
    cluster.stop_server(signal.SIGKILL)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(list, ended)
        cluster.start_server()
        handle.kill()
        assert sorted(subjob.index for subjob in rest.result()) == [0, 1, 3]


def test_the_catalogue_takes_bytes(client):
    for n in (1, 2):
        client.put_data(bytes([n, 0, 255]), f"/users/api/{n}")
    job = shell(
        'cp "$1" out',
        placeholder("input_file"),
        input_data="/users/api/*",
        files_per_job=1,
        output_data="out",
    )
    made = client.submit(job).wait().output_data()
    assert sorted(client.read_data(file["Name"]) for file in made) == [b"\1\0\xff", b"\2\0\xff"]
    with pytest.raises(wms.Conflict):
        client.put_data(b"", "/users/api/1")
    client.put_data(b"", "/users/api/1", overwrite=True)
    assert client.read_data("/users/api/1") == b""
    with pytest.raises(wms.BadInput, match="only one file"):
        client.read_data("/users/api")
    with pytest.raises(wms.NotFound):
        client.read_data("/users/api/3")


def test_threads_share_a_client(client):
    def echo(number):
        return client.submit(shell("echo $1", number)).wait().stdout()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(echo, range(18))) == [f"{n}\n" for n in range(18)]


def test_a_bar_is_shown_only_on_a_terminal_or_when_asked_for(client, capsys, monkeypatch):
    handle = client.submit(shell("", parameters=range(2))).wait()
    assert capsys.readouterr().err == ""
    line = f"Job {handle.id} [{'#' * 20}] 2/2 Outputready: 2 Outputready"
    handle.wait(progress=True)
    assert capsys.readouterr().err == line + "\n"
    reader, writer = pty.openpty()
    with open(writer, "w") as terminal, open(reader, "rb", buffering=0) as screen, monkeypatch.context() as m:
        m.setattr(sys, "stderr", terminal)
        m.setenv("TERM", "xterm")
        handle.wait(progress=False).wait()
        assert screen.readline().decode() == f"\r\x1b[K\x1b[?7l{line}\x1b[?7h\r\n"


def test_a_local_server_keeps_its_state_and_works_in_a_thread(tmp_path):
    def work():
        with suppress(ZeroDivisionError), wms.local_server(slots=1, state=tmp_path / "state") as client:
            handles.append(client.submit(shell("echo kept", site="far")).wait())
            with pytest.raises(wms.BadInput, match="it needs 2 cores, and there are 1"):
                client.submit(shell("", parameters=[1, 2], number_of_processors=placeholder()))
            with pytest.raises(wms.Conflict, match="is using"):
                wms.local_server(state=tmp_path / "state")
            raise ZeroDivisionError

    handles = []
    with ThreadPoolExecutor() as pool:
        pool.submit(work).result()
    with pytest.raises(wms.Unavailable, match="has been stopped"):
        handles[0].stdout()
    with wms.local_server(state=tmp_path / "state") as client:
        assert client.job(handles[0].id).stdout() == "kept\n"
    with pytest.raises(wms.BadInput, match="positive number"):
        wms.local_server(slots=0)


_ANALYST = """
import os, sys, time
import dirac_wms as wms
with wms.local_server(slots=1) as client:
    job = client.submit(wms.Job(executable="/bin/sleep", arguments=[600]))
    while job.status() != "Running":
        time.sleep(0.02)
    # It has the server's pipe open too, and lasts until the test closes standard input.
    if not os.fork():
        os.read(0, 1), os._exit(0)
    print(job.why() and {"twisted", "sqlalchemy"} & set(sys.modules), flush=True)
    job.wait()
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_local_server_goes_with_its_program_which_loads_no_server_code(cluster, how):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", _ANALYST], env=cluster.env, **pipes) as analyst:
        try:
            assert analyst.stdout.readline() == b"set()\n"
            assert os.listdir(cluster.tmp)
            analyst.send_signal(how)
            assert analyst.wait() == -how
            until(lambda: len(cluster.processes()) == 1, "all but the fork to stop")
            assert not os.listdir(cluster.tmp)
        finally:
            analyst.kill()
