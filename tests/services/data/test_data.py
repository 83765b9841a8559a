import hashlib
import threading
from pathlib import Path

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotFound, NotPermitted, StaleAttempt
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db import tables
from dirac_wms.services.control.service import Kill, Reschedule
from dirac_wms.services.data.copier import MAX_TRIES
from dirac_wms.services.matching.sites import SiteState
from tests.support.services import ANA, BOB, LEASE, OPERATOR, TRUE

STRANGER = Caller(Role.USER, "sam", "others")
READS = TRUE + 'InputData = "/d/a";'
WRITES = TRUE + 'OutputData = "a"; OutputPath = "/d"; OutputSE = "disk-A";'


def on_disk(world, element):
    return [path for path in (world.folder / element).rglob("*") if path.is_file()]


def replicas(world, name):
    (record,) = world.wms.catalogue.records(OPERATOR, name)["items"]
    return {replica["Element"]: replica["State"] for replica in record["Replicas"]}


def get(world, name, caller=ANA):
    return b"".join(world.wms.catalogue.read(caller, name))


def stage_out(pilot, job, data, name="a"):
    new = {"name": name, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    ((place, *_),) = pilot.world.wms.stage_out.places(pilot.claim(job), [new])
    Path(place["address"]).parent.mkdir(parents=True, exist_ok=True)
    Path(place["address"]).write_bytes(data)
    return [{"name": name, "element": place["element"]}]


def ban(world, site, state=SiteState.BANNED, evict=False):
    world.wms.sites.set_state(OPERATOR, site, state, "repairs", evict)


def test_a_file_is_never_overwritten_silently(world):
    world.put("LFN:/d//a", b"one")
    world.put("/d/a", b"one")
    with pytest.raises(Conflict, match="/d/a exists"):
        world.put("/d/a", b"two")
    with pytest.raises(NotPermitted):
        world.put("/d/a", b"two", caller=BOB, overwrite=True)
    assert get(world, "/d/a", BOB) == b"one"
    world.put("/d/a", b"two", overwrite=True)
    world.now += 2 * 24 * 3600
    world.settle()
    assert [path.read_bytes() for path in on_disk(world, "data")] == [get(world, "/d/a")] == [b"two"]


def test_only_ones_own_paths_are_registered_and_they_are_not_deleted(world):
    path = world.folder / "disk-A/users/user/ana/raw"
    path.parent.mkdir(parents=True)
    path.write_bytes(b"raw")
    catalogue = world.wms.catalogue
    for caller, given in ((BOB, "users/user/ana/raw"), (BOB, "users/user/bob/../ana/raw")):
        with pytest.raises((NotPermitted, BadInput)):
            catalogue.register(caller, "/d/raw", "disk-A", given, "")
    with pytest.raises(BadInput, match="checksum"):
        catalogue.register(ANA, "/d/raw", "disk-A", "users/user/ana/raw", "0" * 64)
    assert catalogue.register(ANA, "/d/raw", "disk-A", "/users/user/ana/raw", "")["Size"] == 3
    with pytest.raises(Conflict, match="last good replica"):
        catalogue.remove(ANA, ["/d/raw"], "disk-A")
    catalogue.remove(ANA, ["/d/raw"])
    world.settle()
    assert (catalogue.records(ANA, "/d")["items"], path.exists()) == ([], True)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ('InputData = "relative";', "'relative' must start with /"),
        ('OutputData = "a"; OutputSE = "disk-C";', "unknown storage element 'disk-C'"),
        ('OutputData = "a"; OutputPath = "/users/user/bob/x";', "another user, bob"),
        ('InputSandbox = "ftp://host/x";', "ftp://host/x"),
    ],
)
def test_wrong_data_attributes_are_refused(world, extra, words):
    with pytest.raises((BadInput, NotPermitted), match=words):
        world.submit(TRUE + extra)


def test_a_job_waits_for_input_that_another_job_makes(world):
    reader = world.submit(READS)
    assert world.state(reader) == "Ready"
    assert "/d/a" in world.status(reader)["MinorStatus"]
    writer, pilot = world.submit(WRITES), world.pilot(2)
    assert pilot.take() == [writer]
    pilot.end(writer, stored=stage_out(pilot, writer, b"made"))
    assert world.pilot(site="B").take() == []
    assert pilot.take() == [reader]
    (item,) = pilot.inputs(reader)
    assert (item["path"], [place["way"] for place in item["places"]]) == ("a", ["folder", "server"])
    assert Path(item["places"][0]["address"]).read_bytes() == b"made"


def test_no_file_is_missed_by_a_job_that_is_submitted_at_the_same_moment(world):
    def put_all():
        for number in range(30):
            world.put(f"/d/{number}")

    writer = threading.Thread(target=put_all)
    writer.start()
    jobs = [world.submit(TRUE + f'InputData = "/d/{number}";') for number in range(30)]
    writer.join()
    world.settle()
    assert {world.state(job) for job in jobs} == {"Waiting"}


def test_a_waiting_job_goes_back_to_ready_when_its_data_is_removed(world):
    world.put("/d/a")
    job = world.submit(READS)
    world.wms.catalogue.remove(ANA, ["/d/a"])
    world.settle()
    assert world.states(job)[:3] == ["Ready", "Waiting", "Ready"]
    assert world.pilot().take() == []


def test_another_groups_file_is_not_input(world):
    world.put("/d/a", caller=STRANGER)
    assert "another group" in world.status(world.submit(READS))["MinorStatus"]
    with pytest.raises(BadInput, match="no file matches"):
        world.submit(TRUE + 'InputData = "/d/*";')


def test_only_the_accepted_attempt_registers_its_output(world):
    job, frozen = world.submit(WRITES), world.pilot()
    frozen.take()
    stale = stage_out(frozen, job, b"first")
    world.pass_time(LEASE + 1)
    other = world.pilot()
    other.take()
    stored = stage_out(other, job, b"second")
    frozen.end(job, stored=stale)
    with pytest.raises(NotFound):
        get(world, "/d/a")
    other.end(job, stored=stored)
    world.pass_time(3 * LEASE)
    assert [path.read_bytes() for path in on_disk(world, "disk-A")] == [get(world, "/d/a")] == [b"second"]


def test_output_data_never_replaces_a_file(world):
    job, pilot = world.submit(WRITES), world.pilot()
    pilot.take()
    stored = stage_out(pilot, job, b"theirs")
    world.put("/d/a", b"mine")
    pilot.end(job, stored=stored)
    assert (world.state(job), get(world, "/d/a")) == ("Failed", b"mine")
    assert "/d/a exists" in world.status(job)["MinorStatus"]


def test_a_ticket_serves_one_attempt_while_it_is_open(world):
    world.put("/d/a", b"data")
    job, other, pilot = world.submit(READS), world.submit(), world.pilot(2)
    pilot.take()
    ticket = pilot.inputs(job)[0]["places"][0]["address"].rpartition("/")[2]
    with world.wms.stage_in.open(pilot.claim(job), ticket) as file:
        assert file.read() == b"data"
    for claim, text in (
        (pilot.claim(other), ticket),
        (pilot.claim(job), ticket[:-2]),
        (pilot.claim(job), "A"),
    ):
        with pytest.raises(NotPermitted):
            world.wms.stage_in.open(claim, text)
    with pytest.raises(NotPermitted):
        world.wms.stage_out.redeem(pilot.claim(job), ticket)
    world.command(Kill, job)
    with pytest.raises(StaleAttempt):
        world.wms.stage_in.open(pilot.claim(job), ticket)


def test_a_complaint_is_checked_and_a_bad_replica_can_be_mended(world):
    for element in ("disk-A", "disk-B"):
        world.put("/d/a", b"good", element)
    on_disk(world, "disk-A")[0].write_bytes(b"evil")
    job, pilot = world.submit(READS), world.pilot()
    pilot.take()
    source = pilot.inputs(job)[0]["source"]
    pilot.end(job, faults=[{"source": source, "element": element} for element in ("disk-A", "disk-B")])
    assert replicas(world, "/d/a") == {"disk-A": "bad", "disk-B": "good"}
    assert get(world, "/d/a") == b"good"
    assert world.wms.catalogue.replicate(ANA, ["/d/a"], "disk-A") == 1
    world.settle()
    assert replicas(world, "/d/a") == {"disk-A": "good", "disk-B": "good"}
    assert [path.read_bytes() for path in on_disk(world, "disk-A")] == [b"good"]


def test_files_are_grouped_by_where_they_are(world):
    for number in range(7):
        world.put(f"/d/{number}", element="disk-B" if number % 2 else "disk-A")
    parent = world.submit(TRUE + 'InputData = "/d/*"; FilesPerJob = 3;')
    assert world.status(parent)["Subjobs"] == {"Waiting": 3}
    world.restart()
    groups = {}
    for site in "AB":
        pilot = world.pilot(9, site=site)
        groups[site] = [[item["path"] for item in pilot.inputs(job)] for job in pilot.take()]
    assert groups == {"A": [["0", "2", "4"], ["6"]], "B": [["1", "3", "5"]]}


def test_a_merge_gets_files_of_several_elements_in_their_given_order(world):
    names = [f"/d/{number}" for number in range(7)]
    for name, site in zip(names, "AABABBB", strict=True):
        world.put(name, element=f"disk-{site}")
    parent = world.submit(TRUE + 'InputData = "/d/*"; FilesPerJob = 3; Merge = true;')
    for site in "ABA":
        world.pilot(9, site=site).run_all()
    groups = [list(line["InputData"]) for line in world.wms.receipts.page(ANA, parent)["items"]]
    assert groups == [names[:2], names[2:3], names[3:4], names[4:]]


def test_a_campaign_finishes_when_its_last_file_appears(world):
    names = [f"/d/{number}" for number in range(23)]
    for name in names[:11] + names[12:]:
        world.put(name)
    listed = ", ".join(f'"{name}"' for name in names)
    parent, pilot = (
        world.submit(TRUE + f"InputData = {{{listed}}}; FilesPerJob = 10; Merge = true;"),
        world.pilot(),
    )
    assert len(pilot.run_all()) == 2
    world.put(names[11])
    world.settle()
    assert len(pilot.run_all()) == 2
    assert [
        name for line in world.wms.receipts.page(ANA, parent)["items"] for name in line["InputData"]
    ] == names


def test_a_split_by_pattern_waits_for_its_dependency(world):
    first = world.submit()
    parent = world.submit(TRUE + f'InputData = "/d/*"; BytesPerJob = 10; DependsOn = {first};')
    for number in range(3):
        world.put(f"/d/{number}", b"12345")
        world.settle()
    pilot = world.pilot()
    pilot.end(*pilot.take())
    assert world.status(parent)["Subjobs"] == {"Waiting": 2}


@pytest.mark.parametrize("obstacle", ["absent", "banned", "saturated"])
def test_data_is_copied_to_a_ce_that_has_room(world, obstacle):
    world.put("/d/a", b"data", "disk-A")
    if obstacle != "absent":
        busy = world.pilot(site="A", available=False)
        world.submit()
        busy.take()
    if obstacle == "banned":
        ban(world, "A")
    pilot, job = world.pilot(site="B"), world.submit(READS)
    if obstacle == "saturated":
        world.pass_time(59)
        assert replicas(world, "/d/a") == {"disk-A": "good"}
        world.pass_time(1)
    assert replicas(world, "/d/a") == {"disk-A": "good", "disk-B": "good"}
    assert pilot.take() == [job]


def test_data_stays_where_a_ce_has_room_for_its_job(world):
    world.put("/d/a", b"data", "disk-A")
    world.pilot(site="A"), world.pilot(site="B")
    world.submit(READS)
    world.pass_time(100)
    assert replicas(world, "/d/a") == {"disk-A": "good"}


def test_a_copy_is_retried_and_its_failure_is_the_jobs_reason(world):
    world.put("/d/a", b"data", "disk-A")
    (world.folder / "disk-B").rmdir()
    world.pilot(site="B")
    job = world.submit(READS)
    assert world.rows(tables.copies)[0].tries == MAX_TRIES
    assert replicas(world, "/d/a")["disk-B"] == "failed"
    assert "Copying its input data to disk-B failed" in world.status(job)["MinorStatus"]
    (cause,) = world.wms.why.job(ANA, job)["Causes"]
    assert cause["Reason"].endswith(world.status(job)["MinorStatus"])
    (world.folder / "disk-B").mkdir()
    world.now += 100
    pilot = world.pilot(site="B")
    world.settle()
    assert pilot.take() == [job]


def test_ban_drain_and_allow(world):
    running, waiting = world.submit(TRUE + "ShallowRetryCount = 0;"), world.submit()
    pilot = world.pilot()
    pilot.take()
    pilot.start(running)
    ban(world, "A")
    assert (world.pilot().take(), world.wms.pilots.demand("A", [pilot.shape])) == ([], {"ce": 0})
    assert (world.state(running), "retire" in pilot.sync()) == ("Running", False)
    ban(world, "A", SiteState.DRAINING, evict=True)
    reply = pilot.sync()
    assert (reply["stop"], reply["retire"]) == ([(running, 1)], "the site is draining (by root: repairs)")
    ban(world, "A", SiteState.ACTIVE)
    world.settle()
    assert world.pilot(2).take() == [running, waiting]
    assert world.wms.sites.records()[0]["CEs"][0]["StorageElements"] == ["disk-A"]
    with pytest.raises(NotFound, match="unknown site 'a'"):
        ban(world, "a")


def campaign_with_output_data(world):
    """Its two subjobs have succeeded, and the pilot holds its merge."""
    parent = world.submit(
        TRUE + 'Parameters = 2; OutputData = "*"; OutputSE = "disk-A"; MergeExecutable = "/bin/cat";'
    )
    pilot = world.pilot(2)
    for job in pilot.take():
        pilot.end(job, stored=stage_out(pilot, job, b"part"))
    assert pilot.take() == [parent + 3]
    return parent, pilot, f"/users/user/ana/{parent}/000001/a"


@pytest.mark.parametrize("harm", ["removed", "damaged"])
def test_a_subjob_whose_output_data_is_gone_runs_again_before_the_merge(world, harm):
    parent, pilot, name = campaign_with_output_data(world)
    if harm == "removed":
        world.wms.catalogue.remove(ANA, [name])
    else:
        item = next(item for item in pilot.inputs(parent + 3) if item["name"] == name)
        Path(item["places"][0]["address"]).write_bytes(b"junk")
        pilot.end(parent + 3, "lost", faults=[{"source": item["source"], "element": "disk-A"}])
        pilot.take()
    with pytest.raises(StaleAttempt):
        pilot.inputs(parent + 3)
    pilot.end(parent + 3, "stopped")
    assert pilot.take() == [parent + 2]
    pilot.end(parent + 2, stored=stage_out(pilot, parent + 2, b"again", name="b"))
    pilot.take()
    merged = [item["name"] for item in pilot.inputs(parent + 3) if item["role"] == "data"]
    assert merged == [f"/users/user/ana/{parent}/000000/a", f"/users/user/ana/{parent}/000001/b"]
    assert [file["Name"] for file in world.wms.catalogue.records(ANA, "/")["items"]] == merged


def test_a_merge_never_takes_a_file_that_replaced_a_subjobs(world):
    parent, pilot, name = campaign_with_output_data(world)
    world.put(name, b"other", overwrite=True)
    with pytest.raises(StaleAttempt):
        pilot.inputs(parent + 3)


def test_lost_output_with_no_retry_left_fails_its_subjob_until_it_is_rescheduled(world):
    parent, pilot = world.submit(TRUE + "Parameters = 1; Merge = true; ShallowRetryCount = 0;"), world.pilot()
    pilot.end(*pilot.take())
    pilot.end(*pilot.take(), "lost", faults=[{"source": f"job:{parent + 1}", "element": "disk-A"}])
    assert (world.state(parent), world.state(parent + 1)) == ("Failed", "Failed")
    world.command(Reschedule, parent)
    world.settle()
    assert pilot.run_all() == [parent + 1, parent + 2]


def test_the_receipt_has_the_checksums_that_were_read_and_no_others(world):
    world.put("/d/a", b"old")
    world.put("/d/secret", caller=STRANGER)
    parent = world.submit(
        TRUE + 'InputData = {"/d/a", "/d/secret"}; FilesPerJob = 1; Merge = true; MinSuccessFraction = 0.5;'
    )
    pilot = world.pilot()
    pilot.run_all(lambda job: pilot.inputs(job["job"]) and "succeeded")
    world.put("/d/a", b"new", overwrite=True)
    inputs = [line["InputData"] for line in world.wms.receipts.page(ANA, parent)["items"]]
    assert inputs == [{"/d/a": hashlib.sha256(b"old").hexdigest()}, {"/d/secret": None}]


def test_a_split_that_proves_wrong_fails_alone(world):
    for number in range(12):
        world.put(f"/d/{number}")
    wrong = world.submit(TRUE + 'InputData = "/d/*"; FilesPerJob = 1; Priority = "%n";')
    assert (world.state(wrong), "Priority" in world.status(wrong)["MinorStatus"]) == ("Failed", True)
    assert world.state(world.submit(TRUE + "Parameters = 2;", caller=BOB)) == "Waiting"


def test_a_saturated_sites_data_is_copied_only_for_the_room_elsewhere(world):
    for number in range(6):
        world.put(f"/d/{number}", element="disk-A")
    world.submit(TRUE + 'InputData = "/d/*"; FilesPerJob = 1;')
    busy = world.pilot(available=False)
    busy.take()
    world.pilot(2, site="B")
    world.pass_time(100, calling=[busy])
    assert len(on_disk(world, "disk-B")) == 2


def test_a_replica_that_comes_back_is_used_again(world):
    world.put("/d/a", b"data", "disk-A")
    (path,) = on_disk(world, "disk-A")
    path.unlink()
    with pytest.raises(NotFound):
        get(world, "/d/a")
    job = world.submit(READS)
    assert world.status(job)["MinorStatus"] == "Waiting for a good replica of /d/a"
    path.write_bytes(b"data")
    world.now += 4000
    world.settle()
    assert world.state(job) == "Waiting"


def test_a_home_folder_is_its_owners(world):
    assert world.state(world.submit(TRUE + 'OutputData = "a"; OutputPath = "user/run1";')) == "Waiting"
    with pytest.raises(NotPermitted):
        world.put("/users/user/ana", caller=STRANGER)


def test_a_name_is_never_both_a_file_and_a_folder(world):
    world.put("/d/a/b")
    for name, words in (("/d", "is a folder"), ("/d/a/b/c", "/d/a/b is a file")):
        with pytest.raises(Conflict, match=words):
            world.put(name)
    with pytest.raises(Conflict, match="/d/a is a folder"):
        world.submit(WRITES)


def test_a_pc_is_available_while_it_has_a_free_slot(world):
    pilot = world.pilot(available=False)
    for available in (True, False):
        pilot.take()
        assert world.wms.sites.records()[0]["CEs"][0]["Available"] is available
        world.submit()
