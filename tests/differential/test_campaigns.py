"""Random campaigns on a real server and two agents, against the same work done by one local process.

Each must give the same result, or the refusal or failure that its plan calls for.
DIRAC_WMS_TEST_SEEDS=100-999 tries others.
"""

import csv
import gzip
import io
import json
import os
import struct
import subprocess
import sys
import tarfile
from itertools import chain
from pathlib import PurePosixPath
from xml.etree import ElementTree

import pytest

from dirac_wms.client import Client
from dirac_wms.core.errors import Conflict
from tests.differential.campaigns import OTHER_EVENT, WORK, draw
from tests.differential.work import WRITERS
from tests.support.cluster import Cluster, until

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("differential")]

FIRST, LAST = map(int, os.environ.get("DIRAC_WMS_TEST_SEEDS", "0-49").split("-"))


def table(data, delimiter=","):
    return list(csv.DictReader(io.StringIO(data.decode(), newline=""), delimiter=delimiter))


# Each gives a list with an item for each event.
READERS = {
    "txt": lambda data: data.decode().splitlines(),
    "csv": table,
    "tsv": lambda data: table(data, "\t"),
    "csv.gz": lambda data: table(gzip.decompress(data)),
    "json": json.loads,
    "jsonl": lambda data: list(map(json.loads, data.splitlines())),
    "lhe": lambda data: [event.text for event in ElementTree.fromstring(data)],
    "bin": lambda data: list(struct.iter_unpack("<q", data)),
}
UNMERGEABLE = ("lhe", "bin")


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("differential")) as cluster:
        cluster.start_two_sites("max_sandbox_mb=1", "poll_seconds=0.2", trust=None)
        # An ordinary user, whose subjobs and merges are all confined.
        with Client.from_login(cluster.cli("token", "create", "ana", "--login").stdout) as cluster.user:
            yield cluster


def one_local_run(campaign, folder):
    """By output name, what the format's reader finds after one process has done all that can be done."""
    local = folder / "local"
    local.mkdir()
    events = map(str, chain(*campaign.surviving))
    subprocess.run(
        [sys.executable, WORK, "../plan.json", "list", *events], cwd=local, check=True, capture_output=True
    )
    return {
        name: READERS[kind]((local / name).read_bytes()) if (local / name).exists() else []
        for name, kind in campaign.outputs.items()
    }


def must_fail(campaign, expected):
    """A part of the cause that is to be given, or None."""
    share = len(campaign.surviving) / len(campaign.shares)
    if share < (1 if campaign.merge == "none" else campaign.min_success):
        return "Exited with code 1"
    if campaign.merge == "built-in" and campaign.merged_to_catalogue and not any(expected.values()):
        return "Missing output data"
    return None


def in_catalogue(client, folder, name):
    """The content of each file below that folder that was made as `name`, packed or not."""
    base = PurePosixPath(name).name
    files = [file["Name"] for file in client.list_data(f"{folder}/**")] if has_files(client, folder) else []
    return {
        path: client.read_data(path) for path in files if PurePosixPath(path).name in (base, f"{base}.tar")
    }


def has_files(client, folder):
    return bool(client.session.call("listData", pattern=f"{folder}/")["items"])


def items_in(files, kind):
    """`files` has content by path, in order."""
    items = []
    for path, data in files.items():
        if str(path).endswith(".tar"):
            with tarfile.open(fileobj=io.BytesIO(data)) as archive:
                items += chain(*(READERS[kind](archive.extractfile(part).read()) for part in archive))
        else:
            items += READERS[kind](data)
    return items


def unordered(items):
    return sorted(map(repr, items))


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_a_campaign_gives_what_one_local_run_gives(grid, seed, tmp_path):
    campaign, client = draw(seed), grid.user
    print(campaign)
    jdl, raw = campaign.write(tmp_path)
    expected = one_local_run(campaign, tmp_path)
    raw, late = (raw[: len(raw) // 2], raw[len(raw) // 2 :]) if campaign.is_open else (raw, [])
    # Neighbours lie on different storage elements, and the merge must see them in order all the same.
    for number, element in enumerate(["", "north-disk"]):
        if files := raw[number::2] if seed % 2 and not campaign.fatal else raw * (not number):
            client.put_data(files, f"{campaign.home}/raw/", element=element)
    if raw and campaign.block == "value":
        (tmp_path / "other.in").write_text(f"{OTHER_EVENT}\n")
        client.put_data([tmp_path / "other.in"], f"{campaign.other_home}/raw/")

    # Some start from a wrong file, and must end as if they had never seen it.
    wrong = f"{campaign.home}/raw/{raw[-1].name}" if raw and seed % 3 == 1 and not campaign.fatal else ""
    if wrong:
        client.put_data(b"987654\n", wrong, overwrite=True)

    # Once for each kind of split, the first version gives wrong numbers.
    plan, is_mended = tmp_path / "plan.json", seed % 11 == 0
    right = plan.read_text()
    plan.write_text(json.dumps(json.loads(right) | {"bug": 5000 * is_mended}))
    parent = client.submit(jdl, hold=True)["JobID"]
    if campaign.catalogue:
        with pytest.raises(Conflict, match=rf"job {parent}\b"):
            client.submit(jdl)
    held = parent
    if campaign.added_events:
        parent = client.extend(held, campaign.added_events)["JobID"]
    texts = [name for name in campaign.catalogue if campaign.outputs[name] == "txt"]
    next_stage = texts and submit_next_stage(client, campaign, tmp_path)
    client.release(held)
    for file in late:
        client.put_data([file], f"{campaign.home}/raw/")
    if campaign.is_open:
        client.close_campaign(parent)
    if is_mended:
        client.wait(parent)
        plan.write_text(right)
        assert client.mend(held, jdl, "all")["Changed"] == ["plan.json"]
    client.wait(parent)
    if wrong:
        client.put_data(raw[-1], wrong, overwrite=True)
        assert client.redo(wrong)["Stages"][0]["Redone"]
        client.wait(parent)
    (ended,) = client.status(parent)
    print(ended)

    if campaign.block == "value" and campaign.merge != "none":
        check_other_value(client, campaign, parent, tmp_path / "both")
    if next_stage:
        check_next_stage(client, campaign, next_stage, expected[texts[0]], tmp_path)
    if cause := must_fail(campaign, expected):
        assert ended["Status"] == "Failed" and any(cause in one["Cause"] for one in ended["Failures"])
        return
    assert ended["Status"] == "Outputready"
    if campaign.catalogue and any(expected.values()):
        with pytest.raises(Conflict):
            client.submit(jdl)
    for name in campaign.catalogue:
        parts = in_catalogue(client, f"{campaign.home}/made", name)
        assert unordered(items_in(parts, campaign.outputs[name])) == unordered(expected[name])
    client.output(parent, tmp_path / "out")
    fetched = campaign.fetched(tmp_path / "out" / str(parent))
    if campaign.is_measured:
        lines = json.loads((fetched / "receipt.json").read_text())["Subjobs"]
        shares = [list(range(line["FirstEvent"], line["FirstEvent"] + line["Events"])) for line in lines]
        assert list(chain(*shares)) == list(chain(*campaign.shares))
        campaign.shares = shares
    {"none": check_subjobs, "program": check_program, "built-in": check_built_in}[campaign.merge](
        client, campaign, fetched, expected, ended["MinorStatus"]
    )


def check_other_value(client, campaign, parent, folder):
    """It is merged by itself, whatever becomes of the first."""
    client.output(parent, folder)
    (fetched,) = folder.glob("*/*other")
    assert [line["Merged"] for line in json.loads((fetched / "receipt.json").read_text())["Subjobs"]] == [
        True
    ]
    for name in campaign.sandbox if campaign.merge == "built-in" and not campaign.merged_to_catalogue else ():
        kind = campaign.outputs[name]
        assert READERS[kind]((fetched / name).read_bytes()) == READERS[kind](WRITERS[kind]([OTHER_EVENT]))


def test_a_subjob_that_hangs_is_overtaken_and_is_in_the_merge_once(grid, tmp_path):
    client, shell = grid.user, 'Executable = "/bin/sh"; Arguments = {"-c", "%s"};'
    # No pilot is sent for a second attempt, so each site is given one first.
    for site in ("north", "south"):
        (tmp_path / "job.jdl").write_text(f'Executable = "/bin/true"; Site = "{site}";')
        client.wait(client.submit(tmp_path / "job.jdl")["JobID"])
    script = (
        "seq $DIRAC_WMS_FIRST_EVENT $((DIRAC_WMS_FIRST_EVENT + 4)) > n.txt; "
        "if [ $DIRAC_WMS_INDEX.$DIRAC_WMS_ATTEMPT = 2.1 ]; then echo wrong | tee n.txt; sleep 600; fi"
    )
    split = 'Splittable = true; NbEvents = 20; EventsPerJob = 5; OutputSandbox = "n.txt"; Speculate = true;'
    (tmp_path / "job.jdl").write_text(shell % script + split)
    parent = client.submit(tmp_path / "job.jdl")["JobID"]
    client.wait(parent)
    client.output(parent, tmp_path)
    assert (tmp_path / str(parent) / "n.txt").read_text().split() == list(map(str, range(20)))
    late = next(job["JobID"] for job in client.jobs(parent=parent) if job["Index"] == 2)
    assert client.session.call("getJobAttempts", id=late)[0]["Outcome"] == "overtaken"
    until(lambda: client.log(late, attempt=1) == b"wrong\n", "the loser's pilot to stop it and send its log")
    assert client.log(late) == b""


def submit_next_stage(client, campaign, folder):
    """It is sent before any of its input exists."""
    script = 'while read -r path; do cat \\"$path\\"; echo; done < $DIRAC_WMS_INPUT_LIST'
    (folder / "next.jdl").write_text(
        f'Executable = "/bin/sh"; Arguments = {{"-c", "{script}"}};'
        f'InputData = "{campaign.home}/made/**/*.txt";'
    )
    return client.submit(folder / "next.jdl")["JobID"]


def check_next_stage(client, campaign, job, expected, folder):
    client.wait(job)
    (ended,) = client.status(job)
    print(ended)
    if campaign.surviving == campaign.shares and expected:
        assert ended["Status"] == "Outputready"
        assert sorted(client.log(job).decode().split()) == sorted(expected)
    else:
        assert ended["Status"] == "Failed"


def check_subjobs(client, campaign, fetched, expected, status):
    for name in campaign.sandbox:
        paths = (subjob / name for subjob in sorted(fetched.iterdir(), key=lambda path: int(path.name)))
        parts = {path: path.read_bytes() for path in paths if path.exists()}
        assert unordered(items_in(parts, campaign.outputs[name])) == unordered(expected[name])


def check_program(client, campaign, fetched, expected, status):
    if campaign.merged_to_catalogue:
        total = client.read_data(f"{campaign.home}/merged/total.txt")
    else:
        total = (fetched / "total.txt").read_bytes()
    assert int(total) == sum(map(int, chain(*expected.values())))
    check_receipt(campaign, fetched)


def check_built_in(client, campaign, fetched, expected, status):
    givers = check_receipt(campaign, fetched)
    is_in_parts = False
    for name, kind in campaign.outputs.items():
        if name in campaign.catalogue and campaign.merged_to_catalogue:
            found = in_catalogue(client, f"{campaign.home}/merged", name)
        else:
            paths = (fetched / name, fetched / f"{name}.tar")
            found = {path: path.read_bytes() for path in paths if path.exists()}
            is_in_parts |= name in campaign.catalogue
        if name in campaign.sandbox or campaign.merged_to_catalogue:
            assert items_in(found, kind) == expected[name]
            is_packed = kind in UNMERGEABLE and givers > 1
            assert [str(path).endswith(".tar") for path in found] == [is_packed] * bool(givers)
            is_in_parts |= is_packed
    assert ("in parts" in status) == is_in_parts
    assert not (is_in_parts and status.startswith("Merged"))
    subjobs = len(json.loads((fetched / "receipt.json").read_text())["Subjobs"])
    succeeded = subjobs - len(campaign.shares) + len(campaign.surviving)
    assert (fetched / "std.out").read_text() == "1000\n" * succeeded
    assert (fetched / "std.err").read_text().count(".") == campaign.log_bytes * succeeded


def check_receipt(campaign, fetched):
    """Returns how many subjobs gave files."""
    receipt = json.loads((fetched / "receipt.json").read_text())
    shares = campaign.shares
    if campaign.split == "files":
        shares = [[int(PurePosixPath(n).stem) for n in line["InputData"]] for line in receipt["Subjobs"]]
        assert list(chain(*shares)) == list(chain(*campaign.shares))
    givers = 0
    for line, share in zip(receipt["Subjobs"], shares, strict=True):
        assert line["Merged"] == set(share).isdisjoint(campaign.fatal)
        assert (line["JobID"] in receipt["Empty"]) == (
            line["Merged"] and set(share) <= set(campaign.rejected)
        )
        givers += line["Merged"] and line["JobID"] not in receipt["Empty"]
    return givers
