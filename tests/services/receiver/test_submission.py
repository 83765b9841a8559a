import io
import random
import tarfile
import threading

import pytest

from dirac_wms.core.errors import BadInput, Conflict, JdlError, MissingSandboxes, TooLarge
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db import tables
from dirac_wms.services.control.service import Hold, Kill, Modify, Release
from dirac_wms.services.monitoring.search import Filters
from dirac_wms.services.optimizer import splitter
from tests.support.services import ANA, BOB, TRUE, World

WITH_INPUT = TRUE + 'InputSandbox = {"data.txt"};'


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(splitter, "CHUNK", 4)


def test_a_job_goes_through_every_state(world):
    job = world.submit(TRUE + 'JobName = "näme 🙂"; JobType = "Test";')
    assert world.pilot().run_all() == [job]
    assert world.states(job) == ["Ready", "Waiting", "Queued", "Running", "Done", "Outputready"]
    assert (
        world.status(job).items()
        >= {
            "Owner": "ana",
            "Site": "A/ce",
            "Type": "Test",
            "JobName": "näme 🙂",
            "SubmissionDate": "2027-01-15",
            "SubmissionTime": "08:00:00",
            "ExitCode": 0,
            "Attempts": 1,
        }.items()
    )


def test_a_repeated_request_gives_the_same_job(world):
    job = world.submit(request_id="r")
    world.restart()
    assert world.submit(request_id="r") == job
    assert world.submit(request_id="r", caller=BOB) != job
    with pytest.raises(Conflict, match=f"'r' was used for job {job}"):
        world.submit(TRUE + "Priority = 3;", request_id="r")
    assert len(world.rows(tables.jobs)) == 2


def test_requests_that_race_make_one_job(world):
    ids = []
    threads = [
        threading.Thread(target=lambda: ids.append(world.submit(request_id="r", settle=False)))
        for _ in range(8)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert ids == [job.id for job in world.rows(tables.jobs)] * 8


def test_the_token_decides_the_owner(world):
    assert world.status(world.submit(TRUE + 'Owner = "bob";'))["Owner"] == "ana"


@pytest.mark.parametrize("other", ["Rene", "rené", "rene "])
def test_owners_that_look_alike_are_different(world, other):
    world.submit(caller=Caller(Role.USER, "rene", "users"))
    assert world.wms.monitoring.search(Caller(Role.USER, other, "users"), Filters(), 10) == []


@pytest.mark.parametrize(
    ("jdl", "error", "words"),
    [
        ('Executable = "a', JdlError, "job.jdl:1:"),
        (WITH_INPUT, BadInput, "data.txt"),
        (TRUE + "Parameters = 2000000;", BadInput, "1,?000,?000"),
    ],
)
def test_bad_input_stores_nothing(world, jdl, error, words):
    with pytest.raises(error, match=words):
        world.submit(jdl, request_id="r")
    assert world.rows(tables.jobs) == world.rows(tables.requests) == world.rows(tables.descriptions) == []


def test_knowing_a_hash_gives_no_right_to_the_file(world):
    sha256 = world.sandbox(b"secret", ANA)
    with pytest.raises(MissingSandboxes) as refusal:
        world.submit(WITH_INPUT, caller=BOB, inputs={"data.txt": sha256})
    assert refusal.value.details == {"sha256": [sha256]}
    assert world.state(world.submit(WITH_INPUT, inputs={"data.txt": sha256})) == "Waiting"


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ('Executable = "bin/a.sh";', "bin/a.sh"),
        ('Executable = "a.sh"; InputSandbox = "bin/*.sh";', "bin/*.sh"),
        ('Executable = "/bin/sh"; Arguments = "a.sh"; InputSandbox = "a.sh";', "a.sh"),
    ],
)
def test_a_job_array_in_one_job_is_refused_whichever_client_sent_it(world, text, key):
    script, header = b"#!/bin/sh\n#SBATCH --array=1-10\n", tarfile.TarInfo("a.sh")
    header.size = len(script)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("0.sh"))
        archive.addfile(header, io.BytesIO(script))
    inputs = {key: world.sandbox(packed.getvalue())}
    with pytest.raises(BadInput, match=r"asks for a job array.*Parameters = 10;"):
        world.submit(text, inputs=inputs)
    assert world.state(world.submit(text + "Parameters = 10;", inputs=inputs)) == "Waiting"


def test_an_archive_that_the_store_lost_is_asked_for_again(world):
    sha256 = world.sandbox(b"data")
    next(world.folder.rglob(sha256)).unlink()
    with pytest.raises(MissingSandboxes):
        world.submit(WITH_INPUT, inputs={"data.txt": sha256})


def test_the_sandbox_limit_covers_all_of_a_jobs_inputs(database_url, tmp_path):
    world = World(database_url, tmp_path, max_sandbox_mb=1)
    inputs = {name: world.sandbox(name.encode() * 600_000) for name in "ab"}
    with pytest.raises(TooLarge, match="limit is 1 MB"):
        world.submit(TRUE + 'InputSandbox = {"a", "b"};', inputs=inputs)


def test_a_jdl_larger_than_a_mysql_packet_is_kept_whole(world):
    text = f"{TRUE}\n// {random.Random(1).randbytes(8_000_000).hex()}\n"
    job = world.submit(text)
    world.restart()
    assert world.wms.outputs.jdl(ANA, job) == text


def test_parametric_jobs_share_one_queue_and_one_description(world):
    parent = world.submit(TRUE + 'Parameters = 600; ParameterStep = 1; Seed = "%s"; Arguments = "%s %j";')
    assert world.status(parent)["Subjobs"] == {"Waiting": 600}
    assert len(world.rows(tables.queues)) == len(world.rows(tables.descriptions)) == 1
    world.restart()
    second = world.pilot(2).sync()["jobs"][1]
    assert second["arguments"] == ["2", str(parent + 2)]
    assert second["environment"]["DIRAC_WMS_INDEX"] == "1"


def test_a_parent_follows_its_subjobs(world):
    parent = world.submit(TRUE + "Parameters = 3;", settle=False)
    assert world.status(parent)["Subjobs"] == {"Ready": 3}
    world.settle()
    world.pilot().run_all(lambda job: "failed" if job["job"] == parent + 2 else "succeeded")
    assert world.states(parent) == ["Ready", "Waiting", "Running", "Failed"]
    assert world.status(parent)["Subjobs"] == {"Outputready": 2, "Failed": 1}
    assert f"Failed: {parent + 2}." in world.status(parent)["MinorStatus"]


def test_splitting_resumes_after_a_restart(world, small_chunks):
    count = 25
    parent = world.submit(TRUE + f"Parameters = {count};", settle=False)
    world.wms.splitter.run_once()
    assert world.state(parent) == "Ready"
    world.restart()
    world.settle()
    assert [job.position for job in world.rows(tables.jobs)[1:]] == list(range(count))
    assert world.submit() == parent + count + 1


@pytest.mark.parametrize(("command", "state"), [(Kill, "Killed"), (Hold, "Held")])
def test_a_command_reaches_subjobs_that_are_not_made_yet(world, small_chunks, command, state):
    parent = world.submit(TRUE + "Parameters = 25;", settle=False)
    world.wms.splitter.run_once()
    world.command(command, parent)
    world.settle()
    assert (world.state(parent), world.status(parent)["Subjobs"]) == (state, {state: 25})


def test_modify_reaches_subjobs_that_are_not_made_yet(world, small_chunks):
    parent = world.submit(TRUE + "Parameters = 25;", settle=False)
    world.wms.splitter.run_once()
    world.command(Modify, parent, changes={"Memory": "2GB"})
    world.settle()
    (queue,) = world.wms.overview.queues(ANA)
    assert (queue["Waiting"], queue["Needs"]["memory_mb"]) == (25, 2048)


@pytest.mark.parametrize("extra", ["", "Parameters = 2;"])
def test_a_job_submitted_on_hold_waits_for_its_release(world, extra):
    job, pilot = world.submit(TRUE + extra, hold=True), world.pilot()
    assert (world.state(job), pilot.take()) == ("Held", [])
    world.command(Release, job)
    world.settle()
    pilot.run_all()
    assert world.state(job) == "Outputready"


def test_users_text_stays_text_in_the_database(world):
    job, pilot = world.submit(TRUE + r"""JobName = "'),(\\ %s :a ?";"""), world.pilot()
    pilot.end(*pilot.take(), "failed", message="'); -- %d \\ \0")
    assert (world.status(job)["JobName"], world.status(job)["MinorStatus"]) == (
        "'),(\\ %s :a ?",
        "'); -- %d \\ \0",
    )
