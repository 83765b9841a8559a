"""The agent, with real pilots, against a scripted server."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from dirac_wms.agents.main import load_settings, run_agent
from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.wire.endpoint import Endpoint
from dirac_wms.wire.errors import Refused
from tests.pilot.scripted import TOKEN, ScriptedServer, is_alive, shell, until, written_pids


class SiteServer(ScriptedServer):
    """It asks for pilots whenever a job waits, even from a CE that says it has no room."""

    def __init__(self):
        super().__init__()
        self.polls, self.pilots = [], []
        self.down = False
        self.intercept = self._operate

    def pid(self, number):
        return int(until(lambda: len(self.pilots) >= number and self.pilots[number - 1].get("batchId")))

    def _operate(self, request):
        operation = request.path.rpartition("/")[2]
        if operation not in ("startAgent", "pollDemand", "createPilot", "updatePilots", "putPilotLog"):
            return False
        params = json.loads(request.data)
        if self.down:
            request.refuse(503, "unavailable")
        elif request.headers["Authorization"] != "Bearer agent":
            request.refuse(401, "not_authenticated", "unknown token")
        elif operation == "startAgent":
            request.answer({"exchanged": False, "person": ""})
        elif operation == "pollDemand":
            self.polls.append(params)
            deadline = time.monotonic() + min(params["waitSeconds"], 0.5)
            while not self.waiting and time.monotonic() < deadline:
                time.sleep(0.01)
            request.answer({ce["name"]: 5 * len(self.waiting) for ce in params["ces"]})
        elif operation == "putPilotLog":
            self.pilots[params["id"] - 1]["log"] = params["text"]
            request.answer(True)
        elif operation == "createPilot":
            self.pilots.append({})
            request.answer({"id": len(self.pilots), "token": TOKEN, "sets": {"url": "", "manifests": []}})
        else:
            for update in params["updates"]:
                self.pilots[update["id"] - 1] |= update
                if update["ended"]:
                    self.open.clear()
            request.answer([True for _ in params["updates"]])
        return True


@pytest.fixture
def server():
    with SiteServer() as server:
        yield server


@pytest.fixture
def start(server, tmp_path):
    """Runs an agent in a thread, and returns its future, which has the `stop` event."""
    agents = []

    def start(*overrides, endpoint=None):
        given = [f"ces.0.scratch={tmp_path}/scratch", "ces.0.kill_grace_seconds=0.1", *overrides]
        settings, stop = load_settings(None, given, "lab", None, 1, ["*"]), threading.Event()
        endpoint = endpoint or Endpoint(server.url, "agent")
        agents.append(threads.submit(run_agent, endpoint, settings, tmp_path / "state", stop))
        agents[-1].stop = stop
        return agents[-1]

    with ThreadPoolExecutor(4) as threads:
        yield start
        for agent in agents:
            agent.stop.set()


def sleeper(server, tmp_path):
    job = server.add(shell(f"echo $$ > {tmp_path}/pid; exec sleep 600"))
    return job, written_pids(tmp_path / "pid", 1)[0]


@pytest.fixture
def orphan(server, tmp_path):
    """A busy pilot whose agent was killed."""
    code = (
        "import pathlib, sys, threading; from dirac_wms.agents.main import *;"
        "run_agent(Endpoint(sys.argv[1], 'agent'), load_settings(None, sys.argv[3:], 'lab', None, 1, '*'),"
        "pathlib.Path(sys.argv[2]), threading.Event())"
    )
    words = [server.url, tmp_path / "state", f"ces.0.scratch={tmp_path}/scratch"]
    with subprocess.Popen([sys.executable, "-c", code, *words]) as agent:
        try:
            sleeper(server, tmp_path)
            pid = server.pid(1)
        finally:
            agent.kill()
    yield pid
    if is_alive(pid):
        os.kill(pid, signal.SIGTERM)


def test_one_pilot_is_started_and_only_on_demand(server, start):
    start("ces.0.tags=a,b", "ces.0.memory_mb=100", "ces.0.attributes.Floor=2")
    until(lambda: len(server.polls) >= 2)
    (ce,) = server.polls[0]["ces"]
    expected = {
        "available": True,
        "cores": 1,
        "memory_mb": 100,
        "tags": ["a", "b"],
        "attributes": {"Floor": 2},
    }
    assert (expected.items() <= ce.items(), server.pilots) == (True, [])
    jobs = [server.add(shell("echo $PPID $DIRAC_WMS_SITE; sleep 0.1")) for _ in range(3)]
    assert {server.file(server.result(job)) for job in jobs} == {f"{server.pid(1)} lab\n".encode()}
    until(lambda: not server.polls[-1]["ces"][0]["available"])
    assert len(server.pilots) == 1
    for part in ("cmdline", "environ"):
        assert TOKEN.encode() not in Path(f"/proc/{server.pid(1)}/{part}").read_bytes()


def test_stopping_ends_the_pilot_cleanly(server, start, tmp_path):
    agent = start()
    job, payload = sleeper(server, tmp_path)
    pilot = server.pid(1)
    agent.stop.set()
    agent.result()
    assert (is_alive(payload), is_alive(pilot), server.told(job)[0]["outcome"]) == (False, False, "evicted")
    assert server.pilots[0]["ended"] == "The pilot received SIGTERM"
    assert os.listdir(tmp_path / "scratch") == os.listdir(tmp_path / "state/pilots") == []
    assert len(os.listdir(tmp_path / "state/logs")) == 1


def test_a_pilot_killed_with_its_guardian_is_swept_reported_and_replaced(server, start, tmp_path):
    start()
    _, payload = sleeper(server, tmp_path)
    guardian = Path(f"/proc/{server.pid(1)}/task/{server.pid(1)}/children").read_text().split()[0]
    os.kill(int(guardian), signal.SIGKILL)
    os.kill(server.pid(1), signal.SIGKILL)
    assert "signal 9" in until(lambda: server.pilots[0]["ended"])
    assert (is_alive(payload), os.listdir(tmp_path / "scratch")) == (False, [])
    assert server.run(shell("true"))["outcome"] == "succeeded"


def test_pilots_that_die_at_start_are_reported_until_the_site_heals(server, start, tmp_path):
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\n[ -e {tmp_path}/ok ] && exec {sys.executable} "$@"\necho no module; exit 1\n'
    )
    python.chmod(0o755)
    job = server.add(shell("true"))
    start(f"ces.0.python={python}")
    assert until(lambda: server.pilots and server.pilots[0].get("ended")) == "no module"
    assert server.pilots[0]["log"] == "no module\n"
    (tmp_path / "ok").touch()
    assert server.result(job)["outcome"] == "succeeded"


def test_an_outage_delays_news_and_loses_none(server, start, tmp_path, caplog):
    server.down = True
    start()
    until(lambda: "Retrying" in caplog.text)
    server.down = False
    sleeper(server, tmp_path)
    pilot = server.pid(1)
    server.down = True
    os.kill(pilot, signal.SIGTERM)
    until(lambda: any(b"SIGTERM" in getattr(r, "data", b"") and "putPilotLog" in r.path for r in server.seen))
    assert not server.pilots[0]["ended"]
    server.down = False
    until(lambda: server.pilots[0]["ended"])


def test_the_first_call_after_an_outage_is_not_held(server, start, caplog):
    start()
    until(lambda: server.polls and server.polls[-1]["waitSeconds"])
    server.down = True
    until(lambda: "Retrying" in caplog.text)
    before, server.down = len(server.polls), False
    until(lambda: len(server.polls) >= before + 2)
    assert [poll["waitSeconds"] for poll in server.polls[before : before + 2]] == [0, 30]


def test_a_restarted_agent_adopts_its_pilot_even_with_no_batch_id(server, start, orphan, tmp_path):
    (record,) = tmp_path.glob("state/pilots/*/record.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"batch_id": ""}))
    waiting, polls = server.add(shell("true")), len(server.polls)
    agent = start()
    until(lambda: len(server.polls) >= polls + 3)
    server.revoke(1)
    assert server.result(waiting)["outcome"] == "succeeded"
    assert len(server.pilots) == 1
    agent.stop.set()
    agent.result()
    assert not is_alive(orphan)
    assert server.pilots[0]["ended"]


def test_a_pilot_of_a_renamed_ce_goes_before_another_comes(server, start, orphan):
    job = server.add(shell(f"! grep -qs '^State:.[RSD]' /proc/{orphan}/status"))
    start("ces.0.name=renamed")
    assert server.result(job)["outcome"] == "succeeded"
    assert server.pilots[0]["ended"]


def test_a_pilot_that_calls_an_old_address_is_ended(server, start, orphan):
    start(endpoint=Endpoint(f"http://localhost:{server.port}", "agent"))
    until(lambda: server.pilots[0]["ended"])
    assert not is_alive(orphan)


def test_what_cannot_mend_itself_is_raised(server, start, tmp_path):
    with pytest.raises(Refused, match="unknown token"):
        start(endpoint=Endpoint(server.url, "wrong")).result()
    with pytest.raises(BadInput, match="is not a program"):
        start("ces.0.python=no-such-python").result()
    (tmp_path / "file").touch()
    with pytest.raises(BadInput, match="can't write in its scratch"):
        start(f"ces.0.scratch={tmp_path}/file").result()
    start()
    until(lambda: server.polls)
    with pytest.raises(Conflict, match="another agent"):
        start().result()
