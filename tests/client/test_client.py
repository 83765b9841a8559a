import hashlib
import subprocess
import sys

import pytest

from dirac_wms.client import Client
from dirac_wms.core.errors import NotFound, TimedOut, Unavailable, WmsError
from dirac_wms.core.limits import PAGE_ROWS

BUSY = (503, {"code": "unavailable", "message": "the database is away"})
STORED = {"job": {"JobID": 7}, "warnings": ["no agent offers that site"]}


@pytest.fixture
def jdl(tmp_path):
    (tmp_path / "a").write_text("first")
    (tmp_path / "b").write_text("second")
    (tmp_path / "job.jdl").write_text('Executable = "/bin/true"; InputSandbox = {"a", "b"};')
    return tmp_path / "job.jdl"


def test_a_refusal_becomes_the_error_of_its_code(server, client):
    server.replies = [
        (404, {"code": "not_found", "message": "there is no job 3", "details": {"message": 3}}),
        (400, {"code": "from_a_later_release", "message": "no"}),
    ]
    with pytest.raises(NotFound, match="there is no job 3") as caught:
        client.status(3)
    assert caught.value.details == {"message": 3}
    with pytest.raises(WmsError, match="no"):
        client.status(3)


def test_every_page_is_read(server, client):
    server.replies = [{"items": [1, 2], "next": 2}, {"items": [], "next": 5}, {"items": [9], "next": 0}]
    assert client.history("1-9") == [1, 2, 9]
    assert [(params["ids"], params["after"]) for _, params in server.requests] == [
        (["1-9"], after) for after in (0, 2, 5)
    ]


def test_a_long_list_of_jobs_goes_on_below_the_last_id(server, client):
    server.replies = [[{"JobID": 50_000 - n} for n in range(PAGE_ROWS)], [{"JobID": 2}]]
    assert len(client.jobs(limit=PAGE_ROWS + 5)) == PAGE_ROWS + 1
    assert [(params["limit"], params["before"]) for _, params in server.requests] == [
        (PAGE_ROWS, 0),
        (5, 50_001 - PAGE_ROWS),
    ]


def test_a_submission_is_repeated_unchanged_and_uploads_only_what_is_missing(server, client, heard, jdl):
    def missing():
        wanted = [server.requests[0][1]["inputs"]["b"]]
        return 409, {"code": "missing_sandboxes", "message": "", "details": {"sha256": wanted}}

    server.replies = [None, missing, BUSY, True, None, STORED]
    assert client.submit(jdl) == {"JobID": 7}
    first, *others = [params for name, params in server.requests if name == "submit"]
    assert first["requestId"] and others == [first] * 3
    uploads = [(name, hashlib.sha256(body).hexdigest()) for name, body in server.requests if name != "submit"]
    assert uploads == [(f"sandboxes/{first['inputs']['b']}", first["inputs"]["b"])] * 2
    assert heard.warnings[-1] == "no agent offers that site"


def test_giving_up_on_a_submission_tells_its_request_id(server, jdl):
    server.replies = [None]
    with Client(server.url, "token", patience_seconds=0) as client, pytest.raises(Unavailable) as caught:
        client.submit(jdl)
    assert server.requests[0][1]["requestId"] in str(caught.value)


def test_a_server_gets_no_archive_that_isnt_in_the_submission(server, client, jdl):
    server.replies = [(409, {"code": "missing_sandboxes", "message": "", "details": {"sha256": ["../x"]}})]
    with pytest.raises(WmsError, match="isn't part of this submission"):
        client.submit(jdl)


@pytest.mark.parametrize("action", [lambda c: c.reschedule(1), lambda c: c.create_token("ana")])
def test_what_is_unsafe_to_repeat_is_sent_once(server, client, action):
    server.replies = [None, True]
    with pytest.raises(Unavailable):
        action(client)
    assert len(server.requests) == 1


def test_a_time_out_gives_the_counts(server, client):
    server.replies = [{"final": False, "counts": {"Waiting": 3}}]
    with pytest.raises(TimedOut, match="3 Waiting"):
        client.wait(1, timeout_seconds=0)


def test_importing_the_api_loads_no_library_from_outside():
    code = "import sys; old = set(sys.modules); import dirac_wms.client; print(*set(sys.modules) - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {"dirac_wms"}
