"""Files that were registered unread, and what pilots of each level are given."""

import hashlib

import pytest

from dirac_wms.core.errors import Conflict, NotPermitted
from dirac_wms.wire.staging import CHECKING_LEVEL
from tests.services.data.test_data import READS, WRITES, replicas
from tests.support.catalogue import content, register_unread
from tests.support.services import ANA, OPERATOR, TRUE

# These have the same Adler-32.
DATA, TWIN = b"121", b"202"


def record(world):
    return world.wms.catalogue.records(OPERATOR, "/d/a")["items"][0]


@pytest.mark.parametrize("jdl", [READS, TRUE + 'InputSandbox = "LFN:/d/a";'])
def test_only_a_pilot_that_can_verify_it_gets_the_job(world, jdl):
    register_unread(world, "/d/a", DATA)
    job = world.submit(jdl)
    assert world.pilot(pilot_level=CHECKING_LEVEL - 1).take() == []
    pilot = world.pilot()
    assert pilot.take() == [job]
    assert pilot.inputs(job)[0]["sha256"] == "adler32-012b0095-3"


def test_an_older_pilot_gets_no_way_to_a_file_that_came_after_the_match(world):
    world.put("/d/a", b"first")
    job, pilot = world.submit(READS), world.pilot(pilot_level=1)
    assert pilot.take() == [job]
    world.wms.catalogue.remove(ANA, ["/d/a"])
    register_unread(world, "/d/a", DATA)
    assert pilot.inputs(job)[0]["places"] == []


def test_replication_verifies_it(world):
    file = register_unread(world, "/d/a", DATA)
    file.write_bytes(b"122")
    world.wms.catalogue.replicate(ANA, ["/d/a"], "disk-B")
    world.settle()
    assert replicas(world, "/d/a") == {"disk-A": "bad", "disk-B": "failed"}
    file.write_bytes(DATA)
    world.now += 3601
    world.settle()
    world.wms.catalogue.replicate(ANA, ["/d/a"], "disk-B")
    world.settle()
    assert content(world, "/d/a") == DATA
    assert replicas(world, "/d/a") == {"disk-A": "good", "disk-B": "good"}
    assert (record(world)["SHA256"], record(world)["Adler32"]) == ("", "012b0095")


def test_a_reader_that_finds_it_damaged_has_it_judged(world):
    register_unread(world, "/d/a", DATA).write_bytes(b"122")
    content(world, "/d/a")
    world.settle()
    assert replicas(world, "/d/a") == {"disk-A": "bad"}


def test_an_equal_adler32_does_not_stop_an_overwrite(world):
    register_unread(world, "/d/a", DATA)
    with pytest.raises(Conflict, match="another kind of checksum"):
        world.put("/d/a", TWIN)
    world.put("/d/a", TWIN, overwrite=True)
    assert (content(world, "/d/a"), replicas(world, "/d/a")) == (TWIN, {"server": "good"})


def test_another_replica_is_compared_by_the_checksum_that_the_file_has(world):
    world.put("/d/a", DATA)
    with pytest.raises(Conflict, match="other content"):
        register_unread(world, "/d/a", TWIN)
    register_unread(world, "/d/a", DATA)
    assert (record(world)["SHA256"], len(record(world)["Replicas"])) == (hashlib.sha256(DATA).hexdigest(), 2)

    register_unread(world, "/d/b", DATA)
    (other := world.folder / "disk-B/users/user/ana/b").parent.mkdir(parents=True)
    other.write_bytes(DATA)
    world.wms.catalogue.register(ANA, "/d/b", "disk-B", "users/user/ana/b", "")
    assert replicas(world, "/d/b") == {"disk-A": "good", "disk-B": "good"}


def places(pilot, job):
    new = {"name": "a", "size": len(DATA), "sha256": hashlib.sha256(DATA).hexdigest()}
    return pilot.world.wms.stage_out.places(pilot.claim(job), [new])[0]


def test_a_pilot_that_asks_for_no_check_writes_only_through_the_server(world):
    job, pilot = world.submit(WRITES), world.pilot(pilot_level=CHECKING_LEVEL - 1)
    pilot.take()
    assert [(place["element"], place["way"]) for place in places(pilot, job)] == [("disk-A", "server")]


def test_a_direct_write_is_checked_by_the_servers_view_of_the_element(world):
    job, pilot, stage_out = world.submit(WRITES), world.pilot(), world.wms.stage_out
    pilot.take()
    direct, _ = places(pilot, job)
    text = direct["ticket"].rpartition("/")[2]
    ticket, file = stage_out.redeem(pilot.claim(job), text), world.folder / direct["address"]
    damaged = {"problem": "the copy is missing or has the wrong checksum"}
    assert stage_out.check(ticket, "", "") == damaged
    file.parent.mkdir(parents=True)
    for data, check in ((TWIN, damaged), (DATA, {})):
        file.write_bytes(data)
        assert stage_out.check(ticket, "012b0095", "") == check
    (world.folder / "disk-A").rename(world.folder / "unmounted")
    assert "can't be verified: storage element disk-A" in stage_out.check(ticket, "", "")["problem"]
    with pytest.raises(NotPermitted):
        world.wms.stage_in.file_token(pilot.claim(job), text[:-2])
