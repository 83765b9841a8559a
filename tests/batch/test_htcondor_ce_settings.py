"""What the HTCondor-CE adapter decides with no CE."""

import os

import pytest

from dirac_wms.agents.batch.base import BatchJob, JobRef, State
from dirac_wms.agents.batch.errors import Rejected
from dirac_wms.agents.batch.htcondor_ce.client import Client
from dirac_wms.agents.batch.largest_node import LargestNode
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.settings import AgentSettings, CeSettings
from dirac_wms.core import bearer_token
from dirac_wms.core.errors import BadInput
from dirac_wms.core.pilot_sizes import Size, sizes_for
from tests.batch.remote import dead_port


def system(options=(), **settings):
    return open_system(
        CeSettings(type="htcondor-ce", options={"host": "ce.test", **dict(options)}, **settings)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"options": {"host": "https://ce.test"}},
        {"options": {"host": "ce.test:96190"}},
        {"options": {"host": "one.test, two.test"}},
        {"queue": 'a" || "b'},
        {"account": "physics"},
        {"ssh": "login"},
        {"directives": ["queue 100"]},
        {"directives": ["GetEnv = true"]},
        {"directives": ["use_scitokens = true"]},
        {"directives": ["environment = A=$ENV(BEARER_TOKEN)"]},
        {"directives": ['+JobBatchName = "other"']},
        {"directives": ["leave_in_queue = false"]},
    ],
)
def test_a_setting_that_would_lose_the_job_or_send_the_token_is_refused(settings):
    with pytest.raises(BadInput):
        system(**settings)


def test_memory_grows_with_the_cores_unless_it_is_given(tmp_path):
    preview = system().preview(BatchJob(name="a", folder=tmp_path, body="true", cores=8))
    assert "+maxMemory = 16000\n" in preview and "maxWallTime" not in preview


def test_a_token_that_cannot_work_is_named(tmp_path, monkeypatch):
    for name in ("BEARER_TOKEN", "BEARER_TOKEN_FILE", "XDG_RUNTIME_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(bearer_token, "_LAST_RESORT", str(tmp_path))
    for name, mode in (("open", 0o644), ("odd", 0o600)):
        (tmp_path / name).write_text("hunter2")
        (tmp_path / name).chmod(mode)
    causes = {
        "": "or put one in BEARER_TOKEN",
        "absent": "No such file",
        "open": "0600",
        "odd": "neither a SciToken",
    }
    for name, words in causes.items():
        with dead_port() as port, pytest.raises(Rejected, match=words) as refusal:
            system({"host": f"localhost:{port}", "token_file": name and str(tmp_path / name)}).check_access()
        assert "hunter2" not in refusal.value.message
        assert "options.token_file" in system().advice(refusal.value.message)


def test_a_pilots_trouble_is_not_taken_for_the_agents():
    assert system().advice("the pilot ended\ncan't connect: certificate verify failed") == ""
    assert "options.host" in system().advice("the call to ce.test:9619 gave no answer in 60 s")


def test_a_strangers_job_is_never_taken_for_ours(tmp_path, monkeypatch):
    listing = [
        {"ClusterId": 9, "ProcId": 0, "JobBatchName": "ours", "JobStatus": 4, "ExitCode": "odd"},
        {"ClusterId": 5, "ProcId": 0, "JobBatchName": "ours", "JobStatus": 2},
        {"ClusterId": 7, "ProcId": 0, "JobBatchName": "theirs", "JobStatus": 2},
    ]
    calls = []
    monkeypatch.setattr(Client, "call", lambda _, *call: calls.append(call) or listing)
    by_name, reused = (
        JobRef(name="ours", folder=tmp_path),
        JobRef(name="old", folder=tmp_path, batch_id="7.0"),
    )
    found = system().status([by_name, reused])
    assert [(it.state, it.batch_id) for it in found] == [(State.RUNNING, "5.0"), (State.MISSING, "")]
    system().clean([by_name, reused])
    assert calls[-1] == ("remove", ["5.0"])


def test_the_token_is_hidden_from_jobs():
    ce = CeSettings(type="htcondor-ce", options={"token_file": "/srv/pilot.token"})
    assert "/srv/pilot.token" in AgentSettings(ces=[ce]).private_paths()
    ce.options["token_file"] = "pilot.token"
    assert AgentSettings(ces=[ce]).private_paths() == [os.path.abspath("pilot.token")]


@pytest.mark.parametrize(("settings", "needed", "asked"), [({}, 5, 6), ({}, 64, 8), ({"slots": 64}, 64, 64)])
def test_a_pilot_has_the_jobs_cores_up_to_eight_unless_the_site_says(settings, needed, asked):
    node = LargestNode(system(**settings), lambda: 0)
    node.refresh()
    assert sizes_for(node.sizing, Size(needed)).usual == Size(asked)
