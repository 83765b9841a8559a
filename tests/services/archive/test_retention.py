"""How long sandboxes are kept, how much of them, and that none is taken from under a job."""

import msgspec
import pytest

from dirac_wms.core.errors import MissingSandboxes, NotFound, NotPermitted, TooLarge, Unavailable
from dirac_wms.core.limits import MB
from dirac_wms.db import tables
from dirac_wms.db.tables import archive_tables
from dirac_wms.services.control.service import Kill, Reschedule
from tests.services.data.test_data import READS, WRITES, on_disk, stage_out
from tests.support.archive import DAY, delete, fetch, jump, live_ids, stored_files
from tests.support.services import ANA, BOB, OPERATOR, TRUE, inline, select

SHIPS = 'InputSandbox = "in";'


def submit(world, data, jdl=TRUE, caller=ANA):
    return world.submit(jdl + SHIPS, caller, inputs={"in": world.sandbox(data, caller)})


def finish(world, job, output):
    pilot = world.pilot()
    assert pilot.take() == [job]
    claim = pilot.claim(job)
    sha256 = world.upload(output, lambda upload: world.wms.transfers.keep_upload(claim, "output", upload))
    pilot.end(job, files={"output": {"sha256": sha256}, "stdout": inline(b"log")})


def usage(world):
    return {q["Owner"]: (q["Files"], q["Bytes"]) for q in world.wms.sandboxes.quotas(OPERATOR) if q["Files"]}


def test_sandboxes_go_after_the_retention_time_unless_another_job_holds_them(world):
    job = submit(world, b"shared")
    finish(world, job, b"result")
    fetch(world, job)
    other = submit(world, b"shared", caller=BOB)
    assert usage(world) == {"ana": (2, 12), "bob": (1, 6)}
    jump(world, 30 * DAY - 1)
    assert live_ids(world) == [other]
    with world.wms.outputs.open(ANA, job, "output")[0] as file:
        assert (file.read(), world.files(job)["stdout"]) == (b"result", b"log")
    jump(world, 1)
    assert (stored_files(world), usage(world)) == ([b"shared"], {"bob": (1, 6)})
    for ask in (lambda: world.files(job), lambda: world.wms.outputs.log(ANA, job, "stdout")):
        with pytest.raises(NotFound, match="no longer kept"):
            ask()
    assert [item["Files"] for item in world.wms.outputs.records(select(job, other)).items] == [[], []]
    assert "no longer kept" in world.command(Reschedule, job)["refused"][0]["Reason"]
    assert world.state(job) == "Outputready"


def test_a_copy_holds_the_input_anew(world):
    job = submit(world, b"input")
    world.command(Kill, job)
    delete(world, job)
    world.command(Reschedule, job)
    jump(world, 100 * DAY)
    assert stored_files(world) == [b"input"]


def test_output_that_was_left_at_a_site_goes_too(world):
    parent = world.submit(TRUE + 'Parameters = 1; Site = "A"; MergeExecutable = "/bin/cat";')
    pilot = world.pilot()
    (job,) = pilot.take()
    pilot.end(job, stored=stage_out(pilot, job, b"part", name=""))
    pilot.run_all()
    delete(world, parent)
    world.settle()
    assert len(on_disk(world, "disk-A")) == 1
    delete(world, parent, sandboxes=True)
    world.settle()
    assert on_disk(world, "disk-A") == []


def test_inputs_stay_while_a_catalogue_file_could_need_them_to_be_made_again(world):
    pilot = world.pilot()
    for data, jdl, name in ((b"maker", WRITES, "a"), (b"reader", READS + 'OutputData = "LFN:/d/b";', "b")):
        job = submit(world, data, jdl + ('OutputSE = "disk-A";' if name == "b" else ""))
        pilot.take()
        pilot.inputs(job)
        pilot.end(job, stored=stage_out(pilot, job, b"made " + data, name))
    world.wms.catalogue.remove(ANA, ["/d/a"])
    jump(world, 40 * DAY)
    assert (live_ids(world), stored_files(world)) == ([], [b"maker", b"reader"])
    assert [file["Name"] for file in world.wms.monitoring.data(select(job)).items] == ["/d/b"]
    world.wms.catalogue.remove(ANA, ["/d/b"])
    jump(world, DAY)
    assert stored_files(world) == []


def test_a_quota_refuses_uploads_and_then_submissions_but_never_output(world):
    world.settings = msgspec.structs.replace(world.settings, sandbox_quota_mb=1, sandbox_quotas_mb={"bob": 0})
    world.restart()
    most = bytes(MB - 10)
    job = submit(world, most)
    world.sandbox(most)
    with pytest.raises(TooLarge, match=r"sandboxes of ana take 1\.0 MB of a quota of 1 MB"):
        world.sandbox(b"eleven more")
    world.sandbox(bytes(2 * MB), BOB)
    finish(world, job, b"x" * 100)
    assert (world.state(job), len(stored_files(world))) == ("Outputready", 3)
    assert world.wms.sandboxes.quotas(ANA) == [
        {"Owner": "ana", "Files": 2, "Bytes": MB + 90, "QuotaBytes": MB}
    ]
    with pytest.raises(NotPermitted):
        world.wms.sandboxes.quotas(BOB, "ana")
    with pytest.raises(TooLarge, match="delete --sandboxes"):
        world.submit()
    delete(world, job, sandboxes=True)
    assert usage(world)["ana"] == (1, MB - 10)  # the second upload still awaits its job
    world.submit()


def test_an_unused_upload_is_collected_and_a_submission_that_comes_too_late_is_told(world, monkeypatch):
    inputs = {"in": world.sandbox(b"unused")}
    jump(world, DAY - 1)
    has = world.wms.store.has

    def collect_meanwhile(sha256):
        found = has(sha256)
        jump(world, 1)
        return found

    monkeypatch.setattr(world.wms.store, "has", collect_meanwhile)
    with pytest.raises(MissingSandboxes):
        world.submit(TRUE + SHIPS, inputs=inputs)
    assert stored_files(world) == live_ids(world) == world.rows(tables.sandboxes) == []
    assert world.rows(archive_tables.stored) == []


def test_an_upload_is_never_acknowledged_while_its_file_is_being_deleted(world, monkeypatch):
    world.sandbox(b"again")
    store, tried = world.wms.store, []
    remove = store.delete

    def upload_meanwhile(sha256):
        with pytest.raises(Unavailable, match="upload it again"):
            world.sandbox(b"again")
        tried.append(remove(sha256))

    monkeypatch.setattr(store, "delete", upload_meanwhile)
    jump(world, DAY)
    assert (len(tried), usage(world)) == (1, {})
    submit(world, b"again")
    jump(world, 2 * DAY)
    assert stored_files(world) == [b"again"]


@pytest.mark.parametrize("lands_first", [True, False])
def test_an_upload_that_the_collector_overtakes_is_refused_and_leaves_no_file(
    world, monkeypatch, lands_first
):
    job = submit(world, b"same", caller=BOB)
    world.command(Kill, job, caller=BOB)
    keep = world.wms.store.keep

    def collect():
        delete(world, job, caller=BOB, sandboxes=True)
        world.settle()

    def overtaken(upload):
        for step in [lambda: keep(upload), collect][:: 1 if lands_first else -1]:
            step()

    monkeypatch.setattr(world.wms.store, "keep", overtaken)
    with pytest.raises(Unavailable):
        world.sandbox(b"same")
    jump(world, DAY)
    assert (stored_files(world), usage(world)) == ([], {})
