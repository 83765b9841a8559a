"""`/GROUP/` in the catalogue is that group's, and no refusal tells of another group's files or jobs."""

import hashlib

import pytest

from dirac_wms.core.errors import Conflict, NotFound, NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.services.auth.near_names import membership_warnings
from dirac_wms.services.common.settings import IssuerSettings
from dirac_wms.services.control.service import Kill, Reschedule
from tests.support.catalogue import listed, store
from tests.support.services import OPERATOR, TRUE, World
from tests.support.sharing import sqlite_only

AL, LEA, LEO = Caller(Role.USER, "al", "atlas"), *(Caller(Role.USER, name, "lhcb") for name in ("lea", "leo"))
FINAL = "/lhcb/results/final.txt"
WRITES = TRUE + 'OutputData = "final.txt"; OutputPath = "/lhcb/results";'
REFUSAL = "in the folder of the group lhcb, and you are in atlas"


def found(world, group):
    world.wms.tokens.create(f"first-of-{group}", Role.USER, group)


def run(world, job, files):
    pilot = world.pilot()
    assert pilot.take() == [job]
    pilot.end(job, stored=store(pilot, job, files))


def content(world, name):
    return b"".join(world.wms.catalogue.read(OPERATOR, name))


def refusal(action):
    with pytest.raises((NotPermitted, NotFound, Conflict)) as caught:
        action()
    return type(caught.value), caught.value.message, caught.value.details


def test_a_folder_is_the_groups_before_it_has_a_file(world):
    found(world, "lhcb")
    with pytest.raises(NotPermitted, match=REFUSAL):
        world.put(FINAL, caller=AL)
    job = world.submit(WRITES, LEA)
    run(world, job, {"final.txt": b"ours"})
    assert world.state(job) == "Outputready"
    (record,) = world.wms.catalogue.records(LEO, "/lhcb")["items"]
    assert record["Readers"] == ["lea", "group lhcb", "operators"]


@sqlite_only
def test_no_way_of_storing_a_file_gets_into_it(world):
    found(world, "lhcb")
    catalogue, upload_id = world.wms.catalogue, "u" * 16
    (there := world.folder / "disk-A/atlas/user/al").mkdir(parents=True)
    (there / "f").write_bytes(b"x")
    catalogue.begin_upload(AL, upload_id, "/lhcb/", overwrite=True)
    world.upload(b"x", lambda upload: catalogue.add_to_upload(AL, upload_id, FINAL, "", upload))
    for action in (
        lambda: catalogue.check_put(AL, FINAL, "", hashlib.sha256(b"x").hexdigest(), overwrite=True),
        lambda: catalogue.register(AL, FINAL, "disk-A", "atlas/user/al/f", ""),
        lambda: catalogue.finish_upload(AL, upload_id, 1),
        lambda: world.put("/lhcb", caller=AL),
        lambda: world.put("LFN://lhcb//user/al/f", caller=AL),
    ):
        with pytest.raises(NotPermitted, match=REFUSAL):
            action()
    assert not listed(world)


@sqlite_only
@pytest.mark.parametrize(
    "attributes",
    [
        'OutputData = "a"; OutputPath = "/lhcb/results";',
        'OutputData = "LFN:/lhcb/results/a";',
        'OutputData = "*"; OutputPath = "/lhcb";',
        'OutputData = "lhcb"; OutputPath = "/";',
        'OutputData = "a"; OutputPath = "/lhcb"; ReplaceOutput = true;',
        'OutputData = "a"; OutputPath = "/%s"; Parameters = {"atlas", "lhcb", "free"};',
        'OutputData = "a"; OutputPath = "/lhcb"; InputData = "/later/*"; FilesPerJob = 1;',
        'OutputSandbox = "a.txt"; Parameters = 2; Merge = true; MergeOutputData = "LFN:/lhcb/a.txt";',
    ],
)
def test_a_job_that_would_write_there_is_refused(world, attributes):
    found(world, "lhcb")
    with pytest.raises(NotPermitted, match=REFUSAL):
        world.submit(TRUE + attributes, AL, hold=True)


@sqlite_only
def test_a_job_from_before_the_group_keeps_its_output_aside_and_cannot_take_the_name_again(world):
    job = world.submit(WRITES, AL)
    found(world, "lhcb")
    run(world, job, {"final.txt": b"theirs"})
    assert world.state(job) == "Failed" and REFUSAL in world.status(job)["MinorStatus"]
    assert content(world, f"/atlas/user/al/clashes/{job}/final.txt") == b"theirs"
    world.command(Reschedule, job, caller=AL)
    world.settle()
    assert world.states(job)[-2:] == ["Ready", "Failed"] and REFUSAL in world.status(job)["MinorStatus"]
    own = world.submit(WRITES, LEA)
    run(world, own, {"final.txt": b"ours"})
    assert content(world, FINAL) == b"ours"


@sqlite_only
@pytest.mark.parametrize("name", ["/lhcb", "/lhcb/user"])
def test_a_member_cannot_put_a_file_in_the_way_of_everybodys_home(world, name):
    with pytest.raises(NotPermitted, match="can't be a file"):
        world.put(name, caller=LEA)


@sqlite_only
def test_every_answer_is_the_same_whether_or_not_the_file_exists(world):
    found(world, "lhcb")
    catalogue = world.wms.catalogue

    def answers(name):
        job = world.submit(TRUE + f'InputData = "{name}";', AL)
        return [
            (world.state(job), world.status(job)["MinorStatus"]),
            refusal(lambda: catalogue.records(AL, name)),
            refusal(lambda: catalogue.find(AL, name)),
            refusal(lambda: catalogue.remove(AL, [name])),
            refusal(lambda: catalogue.replicate(AL, [name], "disk-A")),
            refusal(lambda: world.wms.provenance.trace(AL, name, 0)),
            refusal(lambda: world.put(name, caller=AL)),
            refusal(lambda: world.submit(TRUE + f'OutputData = "LFN:{name}";', AL)),
        ]

    names = (FINAL, "/lhcb/results", f"{FINAL}/below")
    before = [answers(name) for name in names]
    world.put(FINAL, caller=LEA)
    assert [answers(name) for name in names] == before
    assert before[0][0] == ("Failed", f"The input file {FINAL} is in the folder of another group")


@sqlite_only
def test_files_from_before_the_group_stay_with_their_readers_and_the_operator_is_told(world):
    world.put(FINAL, b"old", caller=AL)
    (warning,) = membership_warnings(world.wms.db, OPERATOR, "lea", "lhcb")
    assert "have 1 of its names" in warning and FINAL in warning
    found(world, "lhcb")
    assert b"".join(world.wms.catalogue.read(Caller(Role.USER, "ada", "atlas"), FINAL)) == b"old"
    assert world.state(world.submit(TRUE + f'InputData = "{FINAL}";', AL)) == "Waiting"
    assert not world.wms.catalogue.records(LEA, "/lhcb/")["items"]
    for action in (lambda: world.submit(WRITES, LEA), lambda: world.put(FINAL, caller=LEA)):
        assert "before /lhcb/ was your group's: ask an operator" in refusal(action)[1]
    with pytest.raises(NotPermitted, match=REFUSAL):
        world.put(FINAL, b"new", caller=AL, overwrite=True)
    world.wms.catalogue.remove(AL, [FINAL])
    world.submit(WRITES, LEA)


@sqlite_only
def test_what_an_operator_puts_there_is_the_groups_to_read(world):
    found(world, "lhcb")
    world.put(FINAL, caller=OPERATOR)
    assert world.wms.catalogue.find(LEA, FINAL).readers == ["root", "group lhcb", "operators"]


def test_a_group_of_an_issuer_has_its_folder_before_anybody_signs_on(database_url, tmp_path):
    issuer = IssuerSettings(name="iam", url="https://iam.invalid/", audiences=("a",), groups={"/b": "lhcb"})
    world = World(database_url, tmp_path, issuers=(issuer,))
    with pytest.raises(NotPermitted, match=REFUSAL):
        world.put(FINAL, caller=AL)
    world.database.close()


@sqlite_only
def test_outside_the_groups_folders_a_clash_names_no_job_owner_or_file_of_the_other(world):
    secret, glob = (TRUE + f'OutputData = "{name}"; OutputPath = "/free";' for name in ("secret", "*"))
    job = world.submit(secret, LEA)
    while_claimed = refusal(lambda: world.submit(glob, AL))
    run(world, job, {"secret": b"x"})
    assert refusal(lambda: world.submit(glob, AL)) == while_claimed
    assert while_claimed[1:] == (
        "the output /free/* is taken by another group. Names in /atlas/ are for your group alone",
        {"name": "/free/*"},
    )


@sqlite_only
def test_another_group_does_not_take_the_place_of_an_ended_job(world):
    free = WRITES.replace("/lhcb/", "/free/")
    job = world.submit(free, LEA)
    pilot = world.pilot()
    pilot.take()
    pilot.end(job, "failed")
    other = world.submit(free, AL)
    reader = world.submit(TRUE + 'InputData = "/free/**";', LEA)
    assert world.state(reader) == "Failed" and f"job {job}" in world.status(reader)["MinorStatus"].lower()
    world.command(Kill, other, caller=AL)
    assert not world.command(Reschedule, job, caller=LEA)["refused"]
