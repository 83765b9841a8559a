"""What GRAM, ARC and another server are sent, and which settings they refuse. No server is needed."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from dirac_wms import jdl
from dirac_wms.agents.batch import delivery
from dirac_wms.agents.batch.arc.rest import listed
from dirac_wms.agents.batch.base import BatchJob, State
from dirac_wms.agents.batch.gram import client as gram_client
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.settings import AgentSettings, CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.core.settings import parse_settings
from tests.support.needs import ROOT

OPTIONS = {
    "gram": {"contact": "localhost:1/jobmanager", "stage_host": "localhost"},
    "arc": {"url": "https://localhost:1/arex"},
    "grid": {"login_file": "login"},
}
JOB = BatchJob(
    name="dwjob",
    folder=Path("/job"),
    body="true",
    files=(Path('/job/a")(b'),),
    cores=4,
    memory_mb=4001,
    disk_mb=500,
    gpus=2,
    seconds=3601,
)


def preview(kind, options=None, **settings):
    return open_system(CeSettings(type=kind, options=OPTIONS[kind] | (options or {}), **settings)).preview(
        JOB
    )


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        (
            "gram",
            {"account": "physics", "directives": ["(min_memory = 5)"]},
            '(count = 4)|(max_memory = 4001)|(max_wall_time = 61)|(queue = "long")|(project = "physics")'
            "|(min_memory = 5)",
        ),
        (
            "arc",
            {"directives": ['(runtimeenvironment >= "GPU-1")']},
            '(count = 4)|(countpernode = 4)|(memory = 1001)|(disk = 500)|(walltime = 3601)|(queue = "long")'
            '|(runtimeenvironment >= "GPU-1")',
        ),
        (
            "grid",
            {"directives": ['requirements = other.A == "x;y" && other.B / 2 >= 1;']},
            'NumberOfProcessors = 4;|Memory = 4001;|Disk = 500;|GPUs = 2;|WallTime = 3601;|Site = {"long"};'
            '|Requirements = other.A == "x;y" && other.B / 2 >= 1;',
        ),
    ],
)
def test_resources_are_described(kind, settings, expected):
    text = preview(kind, queue="long", **settings)
    assert set(expected.split("|")) <= {line.strip() for line in text.splitlines()}
    assert ")(b" not in text


def test_a_directive_replaces_our_attribute_however_it_is_spelt():
    text = preview("gram", directives=["(maxWallTime = 5)"])
    assert "(maxWallTime = 5)" in text
    assert "max_wall_time" not in text


@pytest.mark.parametrize("kind", ["gram", "arc"])
@pytest.mark.parametrize(
    "directive",
    [
        "queue = a",
        "(queue = a)(count = 2)",
        '(queue = "a)',
        "(queue = 'a)')",
        "(queue = ^*a*^)",
        "(queue = a (* b *))",
        "(queue = (a)",
        '(Executable = "/bin/true")',
        "(STD_OUT = a)",
    ],
)
def test_an_rsl_directive_is_one_relation_of_its_own(kind, directive):
    with pytest.raises(BadInput, match="a directive"):
        preview(kind, directives=[directive])


@pytest.mark.parametrize(
    "directive",
    [
        'Executable = "x"',
        "Parameters = 5",
        "Rank = 1; Parameters = 5",
        "Rank = 1 Parameters = 5",
        "Rank = 1 // x",
        "Rank = 1 /* x",
        'Platform = "a\\"',
        'Platform = "a\u201d; Parameters = 5; JobTag = \u201cb"',
        "Rank =",
    ],
)
def test_a_jdl_directive_is_one_attribute_of_its_own(directive):
    with pytest.raises(BadInput, match=r"a directive|ASCII"):
        preview("grid", directives=[directive])


@pytest.mark.parametrize("queue", ['a"}; Parameters = 5; Tags = {"b', "a\\"])
def test_a_queue_stays_one_jdl_string(queue, tmp_path):
    (tmp_path / "a.jdl").write_text(preview("grid", queue=queue))
    assert jdl.load(str(tmp_path / "a.jdl"), "dirac", ()).needs(0).sites == (queue,)


@pytest.mark.parametrize(
    ("kind", "options", "settings", "message"),
    [
        ("gram", {"contact": "https://localhost"}, {}, "options.contact"),
        ("gram", {"stage_host": 'a")(b'}, {}, "stage_host"),
        ("gram", {"stage_ports": [2, 1]}, {}, "stage_ports"),
        ("gram", {}, {"work_folder": "/a;b"}, "work_folder"),
        ("gram", {}, {"ssh": "localhost"}, "no use for `ssh`"),
        ("arc", {"url": "http://localhost/arex"}, {}, "options.url"),
        ("arc", {"url": "https://localhost:99999"}, {}, "options.url"),
        ("arc", {"proxy": "a", "token_file": "b"}, {}, "not both"),
        ("arc", {}, {"account": "a"}, "no use for `account`"),
        ("grid", {"job_group": "%j"}, {}, "job_group"),
    ],
)
def test_a_wrong_setting_is_named(kind, options, settings, message):
    with pytest.raises(BadInput, match=message):
        preview(kind, options, **settings)


@pytest.mark.parametrize("kind", OPTIONS)
def test_the_example_opens(kind):
    settings = parse_settings(AgentSettings, (ROOT / f"config/agent-{kind}.yaml").read_bytes(), "example")
    open_system(settings.ces[0]).close()


def test_arc_lists_are_read_whatever_their_length():
    assert listed({}, "job", "id") == listed("", "job") == []
    assert listed({"job": {"id": "a"}}, "job", "id") == ["a"]
    assert listed({"job": [{"id": "a"}, {"id": "b"}]}, "job", "id") == ["a", "b"]


@pytest.mark.parametrize("kind", ["gram", "arc"])
def test_gpus_that_nothing_asks_for_are_not_offered(kind):
    with pytest.raises(BadInput, match="can't ask for `gpus`"):
        preview(kind, gpus=1)
    assert '"gpu"' in preview(kind, gpus=1, queue="gpu")


@pytest.mark.parametrize(("manager", "count"), [("condor", 1), ("sge", 1), ("pbs", 4), ("lsf", 4)])
def test_gram_asks_for_no_copies_and_offers_no_cores_that_are_not_granted(manager, count):
    options = {"contact": f"localhost:1/jobmanager-{manager}"}
    with pytest.raises(BadInput, match="doesn't grant `slots` cores on one node"):
        preview("gram", options, slots=4)
    text = preview("gram", options, slots=4, directives=["(xcount = 4)"])
    assert f"(count = {count})" in text
    assert ("(min_memory = 4001)" in text) == (manager == "condor")


def sent(folder, contact):
    folder.mkdir(exist_ok=True)
    delivery.keep_receipt(job := replace(JOB, folder=folder), contact)
    return job.ref(contact)


def test_a_job_that_gram_calls_suspended_is_stuck(monkeypatch, tmp_path):
    reply = gram_client.Reply(0, gram_client.SUSPENDED, 0, "", "")
    monkeypatch.setattr(gram_client.GramClient, "send", lambda *_: [reply])
    system = open_system(CeSettings(type="gram", options=OPTIONS["gram"]))
    (status,) = system.status([sent(tmp_path, "https://localhost:1/1/1/")])
    assert (status.state, status.stuck, system.count_queued()) == (State.QUEUED, True, 0)


def test_a_job_whose_state_file_gram_cannot_read_does_not_close_the_ce(monkeypatch, tmp_path):
    # What a real job manager answers after its restart, if the file is empty.
    reply = gram_client.Reply(122, 0, 0, "", "could not read the job state file")
    monkeypatch.setattr(gram_client.GramClient, "send", lambda _, verb, contacts: [reply] * len(contacts))
    system = open_system(CeSettings(type="gram", options=OPTIONS["gram"]))
    job = sent(tmp_path, "https://localhost:1/1/1/")
    (status,) = system.status([job])
    assert (status.state, status.reason) == (State.MISSING, reply.words)
    system.cancel([job])


def test_gram_asks_about_a_fixed_number_of_jobs_in_turn(monkeypatch, tmp_path):
    asked, system = [], open_system(CeSettings(type="gram", options=OPTIONS["gram"]))

    def send(_, verb, contacts):
        asked.append(len(contacts))
        return [gram_client.Reply(0, gram_client.PENDING, 0, "", "")] * len(contacts)

    monkeypatch.setattr(gram_client.GramClient, "send", send)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    refs = [sent(tmp_path / str(number), f"https://localhost:1/{number}/1/") for number in range(500)]
    queued = [sum(each.state is State.QUEUED for each in system.status(refs)) for _ in range(3)]
    assert (queued, asked, system.count_queued()) == ([200, 400, 500], [200] * 3, 500)
