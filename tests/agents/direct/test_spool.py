"""Direct mode's guards: its settings, the account map, and what it takes from the spool."""

import base64
import json
import os
import pwd
import subprocess
import sys

import pytest

from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.direct import live
from dirac_wms.agents.direct.accounts import Accounts
from dirac_wms.agents.direct.attempts import DirectAttempts, Entry
from dirac_wms.agents.direct.ce import DirectCe
from dirac_wms.agents.direct.folder import Folder, Tampered
from dirac_wms.agents.direct.reports import read_report
from dirac_wms.agents.direct.state import JobRecord, Records, warn_of_abandoned
from dirac_wms.agents.direct.transfers import Transfers
from dirac_wms.agents.isolation import IsolationSettings, read_map
from dirac_wms.agents.main import load_settings
from dirac_wms.agents.settings import CeSettings
from dirac_wms.agents.zipapp import build_zipapp
from dirac_wms.core.errors import BadInput
from dirac_wms.pilot.spool_transport import SpoolServer, SpoolTransport
from dirac_wms.wire.endpoint import Endpoint
from tests.support.needs import ROOT

JOB = {"job": 7, "attempt": 2, "key": "secret", "executable": "/bin/true", "cores": 1}
ENDED = {"job": 7, "attempt": 2, "key": "", "event": "ended", "outcome": "succeeded"}


@pytest.fixture
def folder(tmp_path):
    made = Folder(tmp_path / "attempt")
    made.create("")
    return made


def direct(**settings):
    return CeSettings(**{"type": "slurm", "mode": "direct", **settings})


def test_the_example_is_in_direct_mode():
    (ce,) = load_settings(ROOT / "config/agent-direct.yaml", [], None, None, None).ces
    assert open_system(ce).settings.mode == "direct"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"ssh": "head"}, "no `ssh`"),
        ({"run_as": "nobody"}, "`run_as`"),
        ({"account_map": "map"}, "needs a `spool`"),
        ({"account_map": "absent", "spool": "new"}, "can't read the account map absent"),
        ({"spool": "open"}, "other accounts can write"),
        ({"spool": "pilot.pyz"}, "can't make the spool"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, monkeypatch, settings, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    system, endpoint = open_system(direct(**settings)), Endpoint("http://127.0.0.1:1", "token")
    with pytest.raises(BadInput, match=words):
        DirectCe(system, endpoint, "here", tmp_path, build_zipapp(tmp_path), print)


def test_a_map_is_not_ignored_in_pilot_mode():
    with pytest.raises(BadInput, match="need `mode: direct`"):
        load_settings(None, ["ces.0.account_map=map"], "here", "slurm", None)


def test_an_untidy_map_reads_like_a_clean_one(tmp_path):
    path = tmp_path / "map"
    path.write_bytes('\ufeffana nobody\r\n\r\n  # a b\r\n"René B"\tdaemon # on leave\r\nana nobody'.encode())
    assert read_map(path) == {"ana": pwd.getpwnam("nobody"), "René B": pwd.getpwnam("daemon")}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"bob", "line 2: expected an owner"),
        (b"bob no-such-account", "line 2: there is no Unix account"),
        (b"bob root", "line 2: jobs may not run as root"),
        (b"ana daemon", "line 2: 'ana' already has another account"),
        (b"\xff nobody", "not UTF-8"),
    ],
)
def test_a_wrong_map_is_refused(tmp_path, line, words):
    (tmp_path / "map").write_bytes(b"ana nobody\n" + line)
    with pytest.raises(BadInput, match=words):
        read_map(tmp_path / "map")


def test_with_no_sudo_the_mapped_run_as_the_agent(tmp_path, monkeypatch):
    (tmp_path / "map").write_text("ana daemon\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    accounts = Accounts(direct(account_map=str(tmp_path / "map")))
    assert (accounts.owners, accounts.account_of("ana"), accounts.account_of("bob")) == (["ana"], "", None)


@pytest.mark.parametrize(
    "make",
    [
        lambda path, other: path.symlink_to(other),
        lambda path, other: path.hardlink_to(other),
        lambda path, other: os.mkfifo(path),
        lambda path, other: path.mkdir(),
        lambda path, other: path.write_text("x" * 101),
        lambda path, other: path.parent.rmdir() or path.parent.symlink_to(other.parent),
    ],
    ids=["link", "hard link", "pipe", "folder", "too large", "linked folder"],
)
def test_only_small_plain_files_are_taken_from_the_spool(folder, tmp_path, make):
    other = tmp_path / "file"
    other.write_text("the agent's own")
    make(folder.out / "file", other)
    for use in (folder.read, folder.take):
        with pytest.raises(Tampered):
            use("file", 100)
    folder.remove()
    assert (folder.path.exists(), other.read_text()) == (False, "the agent's own")


@pytest.mark.parametrize(
    "change",
    [
        {"event": "submitted"},
        {"outcome": "splendid"},
        {"wall_seconds": 1e300},
        {"exit_code": "0"},
        {"files": {"stdout": {"data": "not base64"}}},
        {"files": {"stdout": {"data": base64.b64encode(bytes(40_000)).decode()}}},
        {"files": {"../other": {"sha256": ""}}},
    ],
)
def test_a_report_that_the_server_would_refuse_is_not_passed_on(folder, change):
    (folder.out / "report.json").write_text(json.dumps(ENDED | change))
    with pytest.raises(Tampered, match="not a pilot's report"):
        read_report(folder, "report.json", JOB)


def test_a_report_speaks_only_of_its_own_attempt(folder):
    claims = {"job": 8, "attempt": 1, "batch_id": "1", "faults": [{"source": "job:3", "element": "disk"}]}
    (folder.out / "report.json").write_text(json.dumps(ENDED | claims))
    assert read_report(folder, "report.json", JOB) == ENDED | {"key": "secret"}


def test_a_batch_job_runs_once_and_node_groups_see_their_allocation(folder, tmp_path):
    job = {**JOB, "executable": "/usr/bin/env", "node_groups": [{"type": "", "nodes": 1, "processes": 1}]}
    entry = Entry(JobRecord("name", job, str(folder.path), "", 100_000))
    zipapp = build_zipapp(tmp_path)
    Transfers(direct(scratch=str(tmp_path)), "here", zipapp.read_bytes()).fill(entry, None)
    words = [sys.executable, zipapp, "--spool", folder.path]
    variables = {**os.environ, "SLURM_NODELIST": "n[1-2]", "UNRELATED": "1"}
    first, second = (subprocess.run(words, env=variables, capture_output=True, text=True) for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 2)
    assert "has run this job before" in second.stderr
    printed = base64.b64decode(read_report(folder, "report.json", job)["files"]["stdout"]["data"]).decode()
    assert "SLURM_NODELIST=n[1-2]\n" in printed and "UNRELATED" not in printed


def test_the_pilot_has_a_heartbeat_until_its_last_report(folder, monkeypatch):
    monkeypatch.setattr("dirac_wms.pilot.spool_transport._BEAT_SECONDS", 0)
    Transfers(direct(), "here", b"").fill(Entry(JobRecord("name", JOB, str(folder.path), "", 1)), None)
    line, beats = SpoolTransport(SpoolServer(str(folder.path))), []
    for reports in ([], [], [ENDED]):
        line.call("sync", {"holding": [(7, 2)], "reports": reports}, 1)
        beats.append(folder.read("beat", 64))
    assert beats[0] and beats[1] and beats[0] != beats[1] and beats[2] is None


def test_a_ce_that_has_left_direct_mode_is_named_in_a_warning(tmp_path, caplog):
    for name in ("old", "kept"):
        (tmp_path / f"direct/{name}.slurm").mkdir(parents=True)
        (tmp_path / f"direct/{name}.slurm/one.job").touch()
    warn_of_abandoned(tmp_path, [direct(name="kept")])
    (warning,) = caplog.messages
    assert warning.startswith("CE old is no longer") and "its 1 jobs" in warning
    caplog.clear()
    warn_of_abandoned(tmp_path, [direct(name="kept", mode="pilot")])
    assert [message.split()[1] for message in caplog.messages] == ["kept", "old"]


@pytest.mark.parametrize(
    ("method", "advertised", "switches"),
    [("none", "sudo", False), ("auto", "sudo", False), ("bubblewrap", "bubblewrap", True)],
)
def test_a_map_is_isolation_with_no_second_switch(
    tmp_path, folder, monkeypatch, method, advertised, switches
):
    monkeypatch.setattr("shutil.which", lambda name: name)
    (tmp_path / "map").write_text("ana nobody\n")
    isolation = IsolationSettings(method=method)
    settings = direct(account_map=str(tmp_path / "map"), spool=str(tmp_path / "spool"), isolation=isolation)
    endpoint = Endpoint("http://127.0.0.1:1", "token")
    told = DirectCe(
        open_system(settings), endpoint, "here", tmp_path, tmp_path / "map", print
    ).advertisement()
    assert (told["isolation"], told["owners"]) == (advertised, ["ana"])
    entry = Entry(JobRecord("name", JOB | {"isolate": True}, str(folder.path), "nobody", 1))
    monkeypatch.setattr(Folder, "create", lambda self, account, create=Folder.create: create(self, ""))
    Transfers(settings, "here", b"").fill(entry, None)
    assert json.loads((folder.path / "order.json").read_text())["job"].get("isolate", False) == switches


@pytest.mark.parametrize(
    "word",
    [
        {"suspended": "yes"},
        {"windows": [2**70]},
        {"windows": [1] * 100_000},
        {"telling": {"serial": 1, "chunks": [{"window": 1, "offset": 0, "data": "not base64"}]}},
        {"telling": {"serial": 1, "chunks": [{"window": 1, "offset": -1, "data": ""}]}},
    ],
)
def test_a_wrong_word_or_usage_is_ignored_and_a_right_one_is_about_its_own_attempt(tmp_path, folder, word):
    board, theirs = DirectAttempts(Records(tmp_path, direct())), {"job": 8, "attempt": 1}
    entry = board.add(JobRecord("name", JOB, str(folder.path), "", 1))
    board.wants_usage, entry.progress = True, "started"
    usage = {"memory_mb": 5, "cpu_seconds": 1, "wall_seconds": 1}
    (folder.out / "word.json").write_text(json.dumps(theirs | word))
    (folder.out / "usage.json").write_text(json.dumps(theirs | usage | {"memory_mb": 1e300}))
    live.gather(board, entry)
    assert (entry.word, entry.usage, board.has_tidings) == (None, None, False)
    (folder.out / "word.json").write_text(json.dumps(theirs | {"suspended": True}))
    (folder.out / "usage.json").write_text(json.dumps(theirs | usage))
    live.gather(board, entry)
    ours = {"job": 7, "attempt": 2}
    assert (live.words([entry], ()), entry.usage) == ([ours | {"suspended": True}], ours | usage)


def test_a_report_keeps_its_limit_and_loses_the_nodes_expressions(folder):
    node = {
        "host": "a",
        "total": dict.fromkeys(("cores", "memory_mb", "disk_mb", "gpus"), 1),
        "attributes": {},
    }
    failed = ENDED | {"outcome": "failed", "limit": "memory"}
    (folder.out / "report.json").write_text(
        json.dumps(failed | {"node": node | {"expressions": {"A": ")("}}})
    )
    assert read_report(folder, "report.json", JOB) == failed | {"key": "secret", "node": node}
