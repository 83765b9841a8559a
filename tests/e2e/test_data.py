"""The `data` commands, and jobs that read and write the catalogue."""

import hashlib
import json
import os

import pytest

from dirac_wms.client import Conflict, Listener
from dirac_wms.client.transfer import uploads
from tests.support.cluster import until

pytestmark = pytest.mark.e2e


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stored(grid, name, element):
    return grid.folder / element / grid.replicas(name)[element]["Path"]


@pytest.fixture
def ana(grid):
    return {"DIRAC_WMS_TOKEN": grid.client.create_token("ana", group="atlas")}


def test_files_and_folders_go_in_and_come_back_the_same(grid):
    content = {"big": os.urandom(3 << 20), "empty": b"", "deep/é & 100%+#.txt": b"odd"}
    for name, data in content.items():
        grid.write(f"set/{name}", "").write_bytes(data)
    assert grid.cli("data", "put", "set/empty", "/trip/one").stdout == "Stored /trip/one (0 bytes)\n"
    records = grid.json("data", "put", "set", "set/big", "LFN:/trip/", "--se", "north-disk")
    assert {file["Name"]: file["SHA256"] for file in records}["/trip/big"] == hashlib.sha256(
        content["big"]
    ).hexdigest()

    names = sorted(["/trip/big", "/trip/one", *(f"/trip/set/{name}" for name in content)])
    assert grid.cli("data", "ls", "/trip").stdout.splitlines() == names
    assert [file["Name"] for file in grid.json("data", "ls", "/trip/*", "/trip/big")] == names[:2]
    assert set(names) <= set(grid.cli("data", "ls").stdout.splitlines())
    heading, row = (
        line.split("\t") for line in grid.cli("data", "ls", "-l", "/trip/big").stdout.splitlines()
    )
    assert (
        dict(zip(heading, row, strict=True)).items()
        >= {"Size": str(3 << 20), "Elements": "north-disk"}.items()
    )

    assert "/trip/set/big is in back/set/big\n" in grid.cli("data", "get", "/trip/set", "-D", "back").stdout
    assert tree(grid.work / "back/set") == content
    assert [file["Path"] for file in grid.json("data", "get", "/trip/**/big")] == ["big", "set/big"]


def test_nothing_is_overwritten_silently(grid):
    grid.put("/keep/a", "first")
    grid.put("/keep/b", "first")
    local = grid.write("b", "second")
    assert "--overwrite" in grid.cli("data", "put", "b", "/keep/", code=2).stderr
    assert "b exists already" in grid.cli("data", "get", "/keep/*", code=2).stderr
    assert local.read_text() == "second" and not (grid.work / "a").exists()
    grid.cli("data", "put", "b", "/keep/a", "--overwrite")
    grid.cli("data", "put", "b", "/keep/a")
    grid.cli("data", "get", "/keep/*", "--overwrite")
    grid.cli("data", "get", "/keep/*")
    assert ((grid.work / "a").read_text(), local.read_text()) == ("second", "first")

    writes = 'OutputData = "b"; OutputPath = "/keep";'
    refusal = grid.cli("submit", grid.script_job("echo third > b", writes), code=2).stderr
    assert "/keep/b exists already" in refusal
    grid.cli("wait", grid.submit(grid.script_job("echo third > b", writes + "ReplaceOutput = true;")))
    assert grid.client.read_data("/keep/b") == b"third\n"


class Interfering(Listener):
    """Calls `act` once, when the upload of the last file is under way."""

    def __init__(self, act):
        self.acts = [act]

    def progressed(self, label, done, total):
        if label == "Uploading" and done == total and self.acts:
            self.acts.pop()()


def test_a_job_that_is_submitted_during_a_put_reads_all_of_it(grid):
    for number in range(20):
        grid.write(f"raw/{number}.txt", "1\n")
    jdl, jobs = grid.script_job("cat *.txt | wc -l", 'InputData = "/whole/raw/*.txt";'), []
    assert "--hold" in grid.cli("submit", jdl, code=2).stderr

    def submit():
        jobs.append(grid.submit(jdl))
        grid.await_reason(jobs[0], "upload to /whole/raw/")

    session = grid.client.session.heard_by(Interfering(submit))
    assert len(uploads.put(session, [grid.work / "raw"], "/whole/", "", False, {})) == 20
    grid.cli("wait", *jobs)
    assert grid.output(*jobs) == "20\n"


@pytest.mark.parametrize("words", [("/gap/{}/b",), ("-r", "/gap/{}")], ids=["name", "folder"])
def test_rm_gives_up_a_file_that_a_failed_job_never_wrote(grid, words):
    folder = f"/gap/{len(words)}"
    grid.put(f"{folder}/a", "a")
    grid.cli(
        "wait", grid.submit(grid.script_job("false", f'OutputData = "b"; OutputPath = "{folder}";')), code=1
    )
    job = grid.submit(grid.script_job("true", f'InputData = "{folder}/*";'))
    assert f"without writing {folder}/b" in grid.cli("wait", job, code=1).stdout
    assert "forgot 1" in grid.cli("data", "rm", *(word.format(len(words)) for word in words)).stderr
    grid.put(f"{folder}/a", "a")
    grid.cli("reschedule", job)
    grid.cli("wait", job)


def test_an_old_result_that_a_job_failed_to_replace_comes_only_when_asked_for(grid):
    output = 'OutputData = "o"; OutputPath = "/redo"; ReplaceOutput = true;'
    grid.put("/redo/o", "old")
    grid.cli("wait", job := grid.submit(grid.script_job("false", output)), code=1)
    refusal = grid.cli("data", "get", "/redo", code=2).stderr
    assert f"job {job} was to replace" in refusal and "--outdated" in refusal
    # The query leaves the old file out, where it would have taken the new one.
    grid.client.put_data(b"new", "/redo/beside", metadata={"Version": 2})
    get_new = ("data", "get", "/redo", "--where", "Version == 2", "-D", "new")
    assert grid.cli(*get_new, code=2).stderr == refusal
    assert "join them with &&" in grid.cli(*get_new, "--outdated", "--where", "Version > 0", code=2).stderr
    grid.cli(*get_new, "--outdated")
    assert tree(grid.work / "new") == {"redo/beside": b"new"}
    grid.client.remove_data("/redo/beside")
    assert f"outdated by job {job}" in grid.cli("data", "ls", "-l", "/redo").stdout
    for read in (grid.client.read_data, lambda name: grid.client.session.call("getData", name=name)):
        with pytest.raises(Conflict, match="is an old result"):
            read("/redo/o")
    grid.cli("data", "get", "/redo", "--outdated")
    assert tree(grid.work / "redo") == {"o": b"old"}
    grid.cli("data", "rm", "--gaps", "/redo")
    assert grid.client.read_data("/redo/o") == b"old"


def test_a_put_that_is_interrupted_stores_nothing(grid):
    paths = [grid.write(name, name) for name in "abc"]

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        uploads.put(grid.client.session.heard_by(Interfering(interrupt)), paths, "/cut/", "", False, {})
    grid.cli("data", "ls", "/cut", code=2)
    assert (
        "no file matches"
        in grid.cli("submit", grid.script_job("true", 'InputData = "/cut/*";'), code=2).stderr
    )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("put f relative", "'relative' must start with /"),
        ("put f /a/../b", "`..`"),
        (f"put f /a/{'x' * 300}", "a part of 300 bytes"),
        ("put f /a/*", "must name one file"),
        ("put f absent /bad/", "absent: No such file"),
        ("put f g /bad/one", "end it with /"),
        ("put f other/f /bad/", "would be /bad/f"),
        ("put /dev/null /bad/null", "a pipe or a device"),
        ("put f /bad/f --se nort-disk", "the nearest is 'north-disk'"),
        ("get /absent", "/absent"),
        ("get /there -D f", "f: "),
        ("ls /absent/*", "/absent/*"),
        ("rm /there /absent", "/absent"),
        ("rm -r /", "whole catalogue"),
        ("rm /there --se nowhere", "unknown storage element 'nowhere'"),
        ("rm /there --se north-disk", "no replica on north-disk"),
        ("rm /there --se server", "last good replica"),
        ("replicas there", "must start with /"),
        ("replicate /there --to nowhere", "unknown storage element 'nowhere'"),
        ("register /bad/f --se north-disk --path absent", "absent"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(grid, words, cause):
    grid.put("/there", "x")
    for name in ("f", "g", "other/f"):
        grid.write(name, name)
    before = list(grid.client.list_data())
    result = grid.cli("data", *words.split(), code=2)
    assert cause in result.stderr and result.stdout == ""
    assert list(grid.client.list_data()) == before


def test_replicas_are_made_listed_and_removed(grid):
    elements = {element["Name"]: element for element in grid.json("data", "elements")}
    assert list(elements) == ["server", "north-disk", "south-disk"]
    assert "north-disk\tfolder\tnorth\n" in grid.cli("data", "elements").stdout
    for name in ("a", "b", "sub/c"):
        grid.put(f"/copy/{name}", name)
    assert grid.cli("data", "replicate", "/copy", "--to", "north-disk").stdout == "3 files on north-disk\n"
    copy = stored(grid, "/copy/a", "north-disk")
    assert copy.read_text() == "a"
    (asked,) = grid.json("data", "replicate", "/copy/b", "--to", "south-disk", "--no-wait")
    assert "south-disk" in [replica["Element"] for replica in asked["Replicas"]]
    until(lambda: grid.replicas("/copy/b")["south-disk"]["State"] == "good", "the copy")
    assert "/copy/b\tsouth-disk\tgood\t" in grid.cli("data", "replicas", "/copy/b").stdout

    assert (
        grid.cli("data", "rm", "/copy/*", "--se", "south-disk").stdout
        == "Removed 1 replica from south-disk\n"
    )
    assert [replica["Element"] for replica in grid.json("data", "replicas", "/copy/b")] == [
        "north-disk",
        "server",
    ]
    assert "needs -r" in grid.cli("data", "rm", "/copy/a", "/copy/sub", code=2).stderr
    assert grid.json("data", "rm", "-r", "/copy") == ["/copy/a", "/copy/b", "/copy/sub/c"]
    grid.cli("data", "ls", "/copy", code=2)
    until(lambda: not copy.exists(), "the replica to be deleted")


def test_a_user_registers_their_own_files_and_only_their_group_reads_them(grid, ana):
    for owner in ("ana", "bob"):
        grid.write(grid.folder / f"north-disk/atlas/user/{owner}/raw", "raw")
    register = ("data", "register", "/atlas/raw", "--se", "north-disk", "--path")
    digest = hashlib.sha256(b"raw").hexdigest()
    assert "only paths under" in grid.cli(*register, "atlas/user/bob/raw", env=ana, code=2).stderr
    assert digest in grid.cli(*register, "atlas/user/ana/raw", "--sha256", "0" * 64, env=ana, code=2).stderr
    (file,) = grid.json(*register, "atlas/user/ana/raw", "--sha256", digest.upper(), env=ana)
    assert (file["Owner"], file["Size"], file["SHA256"]) == ("ana", 3, digest)

    bob, eve = (
        {"DIRAC_WMS_TOKEN": grid.client.create_token(owner, group=group)}
        for owner, group in (("bob", "atlas"), ("eve", "cms"))
    )
    assert "another group" in grid.cli("data", "get", "/atlas/raw", env=eve, code=2).stderr
    grid.cli("data", "get", "/atlas/raw", env=bob)
    assert "another user" in grid.cli("data", "rm", "/atlas/raw", env=bob, code=2).stderr
    grid.cli("data", "rm", "/atlas/raw", env=ana)
    assert (grid.folder / "north-disk/atlas/user/ana/raw").exists()


@pytest.mark.parametrize("harm", ["damaged", "deleted"])
def test_get_and_a_job_pass_over_a_bad_replica(grid, harm):
    fetched, staged = (f"/{harm}/{name}" for name in ("fetched", "staged"))
    for name in (fetched, staged):
        grid.put(name, "right", "north-disk")
        grid.put(name, "right", "south-disk")
        path = stored(grid, name, "north-disk")
        path.unlink()
        if harm == "damaged":
            path.write_text("wrong")
    assert f"passed over the replica of {fetched} on north-disk" in grid.cli("data", "get", fetched).stderr
    assert (grid.work / "fetched").read_text() == "right"

    job = grid.submit(grid.script_job("cat staged", f'InputData = "{staged}"; Site = "north";'))
    assert grid.json("wait", job)[0]["Attempts"] == 1
    assert grid.output(job) == "right"
    for name in (fetched, staged):
        until(lambda name=name: grid.replicas(name)["north-disk"]["State"] == "bad", "the server's verdict")
    grid.cli("data", "replicate", f"/{harm}", "--to", "north-disk")
    assert stored(grid, staged, "north-disk").read_text() == "right"


def test_a_file_whose_only_replica_is_damaged_is_neither_fetched_nor_copied(grid):
    for name in ("a", "b"):
        grid.put(f"/lost/{name}", "right", "north-disk")
        path = stored(grid, f"/lost/{name}", "north-disk")
        path.unlink()
        path.write_text("wrong")
    assert "checksum is wrong" in grid.cli("data", "get", "/lost/a", "-D", "out", code=2).stderr
    assert tree(grid.work / "out") == {}
    error = grid.cli("data", "replicate", "/lost/b", "--to", "south-disk", code=2).stderr
    assert "copying /lost/b to south-disk failed: /lost/b can't be read" in error


def test_a_job_waits_for_data_that_a_user_and_another_job_make_later(grid, ana):
    reader = grid.script_job(
        'xargs cat < "$DIRAC_WMS_INPUT_LIST"', 'InputData = {"/late/put", "/late/made"};'
    )
    job = grid.submit(reader, env=ana)
    assert grid.await_reason(job, "/late/put")["Status"] == "Ready"
    grid.cli("data", "put", grid.write("put", "1\n"), "/late/", env=ana)
    assert grid.await_reason(job, "/late/made")["Status"] == "Ready"
    attributes = 'OutputData = "made"; OutputPath = "/late"; OutputSE = "south-disk";'
    maker = grid.submit(grid.script_job("echo 2 > made", attributes), env=ana)
    assert grid.json("wait", job)[0]["Site"] == "south/local"
    assert grid.output(job) == "1\n2\n"
    assert grid.json("data", "ls", "/late/made")[0]["JobID"] == maker


def test_a_split_by_files_runs_each_group_beside_its_data(grid):
    for number in range(6):
        grid.put(f"/spread/{number}", f"{number}\n", ("north-disk", "south-disk")[number // 3])
    script = 'echo $DIRAC_WMS_SITE $(xargs cat < "$DIRAC_WMS_INPUT_LIST")'
    parent = grid.submit(grid.script_job(script, 'InputData = "/spread/*"; FilesPerJob = 2; Merge = true;'))
    grid.cli("wait", parent)
    assert grid.output(parent).splitlines() == ["north 0 1", "north 2", "south 3 4", "south 5"]


def test_metadata_is_typed_chooses_files_and_passes_to_a_job_s_output(grid):
    grid.write("a.txt", "a\n")
    grid.cli(
        "data", "put", "a.txt", "/meta/raw/", "--meta", "Run=1003", "--meta", "Tag=007", "--meta", 'N="12"'
    )
    grid.client.put_data(b"b\n", "/meta/raw/b.txt", metadata={"Run": 2**63 - 1, "Old": 1.0})
    grid.cli("data", "meta", "/meta/raw", "--where", "Run > 1003", "--set", "Good=true", "--unset", "old")
    assert grid.cli("data", "meta", "/meta/raw/*").stdout.splitlines() == [
        '/meta/raw/a.txt  N="12"  Run=1003  Tag="007"',
        f"/meta/raw/b.txt  Good=true  Run={2**63 - 1}",
    ]
    mistyped = grid.cli("data", "ls", "/meta", "--where", "God", code=2).stderr
    assert "the metadata key God (did you mean Good?)" in mistyped and "matches the query God" in mistyped
    assert [file["Name"] for file in grid.client.get_data("/meta", grid.work, where="Good")] == [
        "/meta/raw/b.txt"
    ]

    chosen = 'InputData = "/meta/raw/"; InputDataQuery = Run == 1003; InheritMetadata = {"Run"};'
    made = 'OutputData = "o"; OutputPath = "/meta/made"; OutputMetadata = [Step = 2];'
    grid.client.wait(grid.submit(grid.script_job("cat *.txt > o", chosen + made)))
    (file,) = grid.client.list_data("/meta", where="Step == 2")
    assert (grid.client.read_data(file["Name"]), file["Metadata"]) == (b"a\n", {"Run": 1003, "Step": 2})


def test_a_redo_brings_two_stages_to_the_data_as_it_now_is(grid):
    for number in range(1, 5):
        grid.client.put_data(f"{number}\n".encode(), f"/redo/raw/{number}", metadata={"Good": True})
    reads = 'xargs cat < "$DIRAC_WMS_INPUT_LIST"'
    first = 'InputData = "/redo/raw/"; InputDataQuery = Good; OutputData = "n.txt"; OutputPath = "/redo/sel";'
    second = 'InputData = "/redo/sel/**"; OutputSandbox = "all.txt"; Merge = true; MergeFanIn = 2;'
    ids = [
        grid.submit(grid.script_job(f"{reads} > {name}", f"{text} FilesPerJob = 1;"))
        for name, text in (("n.txt", first), ("all.txt", second))
    ]
    grid.client.wait(ids)
    assert "stale:" not in grid.cli("data", "derived", "/redo/raw/3").stdout
    # The first of the lower merges is left with nothing.
    grid.client.remove_data("/redo/raw/1")
    grid.client.set_metadata("/redo/raw/2", {"Good": False})
    grid.client.put_data(b"30\n", "/redo/raw/3", overwrite=True, metadata={"Good": True})
    said = grid.cli("redo", "/redo/raw/*", "--withdraw").stdout
    for change in ("1 was removed", "2 no longer matches its query", "3 was replaced"):
        assert f"stale: /redo/raw/{change}" in said
    assert said.endswith(f"Redoing 9 jobs. To follow them: dirac-wms wait {ids[0]} {ids[1]}\n")
    assert [job["Status"] for job in grid.client.wait(ids)] == ["Outputready"] * 2
    grid.client.output(ids[1], grid.work)
    fetched = grid.work / str(ids[1])
    assert (fetched / "all.txt").read_text() == "30\n4\n"
    withdrawn = json.loads((fetched / "receipt.json").read_text())["Withdrawn"]
    assert withdrawn == ["/redo/sel/1/n.txt", "/redo/sel/2/n.txt"]
    assert not any(job["Stale"] for job in grid.client.redo("/redo/raw")["Jobs"])
