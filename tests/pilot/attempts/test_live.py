"""A real pilot's side of the live view, on the oldest Python that it supports."""

import base64
import os
import sys
from functools import partial

import pytest

from dirac_wms.wire.live import WINDOW_BYTES
from tests.pilot.scripted import python39, shell, until


@pytest.fixture
def pilot(start):
    return start(python=python39())


def amend_replies(server, amend):
    def intercept(request):
        answer = partial(type(request).answer, request)  # not an earlier call's on this connection
        request.answer = lambda reply: answer({**reply, **amend()} if isinstance(reply, dict) else reply)
        return False

    server.intercept = intercept


def words(calls):
    return [word for call in list(calls) for word in call.get("live", {}).get("words", ())]


def test_a_job_that_uses_nothing_adds_nothing_to_a_call(server, pilot):
    assert server.file(server.run(shell("command -v dirac-wms-job"))).endswith(b"/dirac-wms-job\n")
    assert words(server.calls) == []
    assert not any("usage" in call for call in server.calls)


def test_a_flood_is_sent_only_as_far_as_it_is_asked_for_and_repeated_until_heard(server, pilot):
    job, heard = server.add(shell("head -c 9000000 /dev/zero; exec sleep 600")), {}
    window = {"id": 5, "stream": "stdout", "start": WINDOW_BYTES}
    orders = {"job": job, "attempt": 1, "suspended": False, "windows": [window]}
    until(lambda: server.told(job, "started"))
    server.lease_seconds = 0.6
    amend_replies(server, lambda: {"live": {"orders": [{**orders, **heard}]}})

    def tellings():
        return [word["telling"] for word in words(server.calls) if "telling" in word]

    until(lambda: len(tellings()) > 2)
    assert tellings()[0] == tellings()[2]

    def sent():
        heard["heard"] = tellings()[-1]["serial"]
        chunks = {chunk["offset"]: chunk["data"] for each in tellings() for chunk in each["chunks"]}
        return min(chunks), sum(len(base64.b64decode(data)) for data in chunks.values())

    until(lambda: sent() == (WINDOW_BYTES, WINDOW_BYTES) and "telling" not in words(server.calls)[-1])
    calls = len(server.calls)
    until(lambda: len(server.calls) > calls + 7)
    assert sent() == (WINDOW_BYTES, WINDOW_BYTES)


def test_growing_memory_breaks_a_held_call_while_usage_is_wanted(server, start, tmp_path):
    server.lease_seconds = 3000
    amend_replies(server, lambda: {"wants_usage": True})
    start(python=python39())
    os.mkfifo(gate := tmp_path / "gate")
    script = f"import time; open('{gate}'); held = b'x' * (100 << 20); time.sleep(600)"
    job = server.add({"executable": sys.executable, "arguments": ["-c", script], "memory_mb": 500})

    def grown():
        return [
            n
            for n, call in enumerate(server.calls)
            for use in call.get("usage", ())
            if use["memory_mb"] > 100
        ]

    answered = []
    amend_replies(server, lambda: answered.append(len(server.calls)) or {"wants_usage": True})
    until(lambda: server.told(job, "started") and server.calls[-1].get("wait_seconds"))
    gate.write_text("")
    first = until(grown)[0]
    assert server.calls[first - 1]["wait_seconds"] and first not in answered


def test_a_job_that_waits_for_its_credential_can_be_stopped(server, pilot):
    job = server.add(shell("true"), credential=True)
    assert until(lambda: words(server.calls))[0] == {"job": job, "attempt": 1, "credentials": ""}
    server.revoke(job)
    assert server.result(job)["outcome"] == "stopped"
