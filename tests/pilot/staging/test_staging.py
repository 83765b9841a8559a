import hashlib
import os
import threading

import pytest

from tests.pilot.items import item, parts, place, tar, untar
from tests.pilot.scripted import PATIENT, is_alive, python39, shell, until, written_pids
from tests.wire.servers import Server

CAT = shell("xargs cat < $DIRAC_WMS_INPUT_LIST")
# A storage element whose URLs are root://PATH.
COPY = {"root": ["sh", "-c", 'cp "${1#root://}" "${2#root://}"', "-", "{source}", "{target}"]}


@pytest.fixture
def bucket():
    """An S3 of sorts. Its `script` of statuses comes before its own answers."""

    def behave(request):
        name, body = request.path.partition("?")[0].rpartition("/")[2], request.body()
        if bucket.script:
            return request.answer(b"", bucket.script.pop(0))
        if name == "stuck":
            return release.wait()
        if request.command == "PUT":
            bucket.files[name] = body
        return request.answer(bucket.files.get(name, b""), 200 if name in bucket.files else 404)

    release = threading.Event()
    with Server(behave) as bucket:
        bucket.files, bucket.script = {}, []
        bucket.place = lambda name: place("url", f"{bucket.url}/{name}?Signature=SECRET")
        yield bucket
        release.set()


def test_every_way_gives_a_copy_and_the_list_keeps_the_order(server, start, bucket, tmp_path):
    start(copy_commands=COPY)
    bucket.files["u"] = b"u"
    (tmp_path / "f").write_text("f")
    items = [
        item("z", b"s", server.place("s", b"s")),
        item("deep/y", b"u", bucket.place("u")),
        item("x", b"f", place("folder", tmp_path / "f")),
        item("tool", b"#!/bin/sh\nxargs cat < $DIRAC_WMS_INPUT_LIST; echo >> x", role="sandbox"),
        item("w", b"f", place("command", f"root://{tmp_path}/f")),
    ]
    report = server.run({"executable": "tool"}, items=items)
    assert (server.file(report), "faults" in report, (tmp_path / "f").read_text()) == (b"suff", False, "f")
    assert "Authorization" not in bucket.seen[0].headers


def test_a_damaged_replica_is_passed_over_and_reported(server, pilot, bucket, tmp_path):
    (tmp_path / "bad").write_text("rot!")
    places = [place("folder", tmp_path / "bad"), bucket.place("gone")]
    report = server.run(CAT, items=[item("a", b"good", *places, server.place("a", b"good"))])
    assert (report["outcome"], server.file(report)) == ("succeeded", b"good")
    assert report["faults"] == [{"source": "file:1", "element": name} for name in ("folder", "url")]
    report = server.run(CAT, items=[item("a", b"good", *places)])
    assert (report["outcome"], len(report["faults"])) == ("lost", 2)
    assert report["message"] == "Can't fetch /lfn/a: checksum mismatch (at folder); it is not there (at url)"


def test_an_unmounted_folder_is_no_fault_of_its_element(server, pilot, tmp_path):
    places = [place("folder", tmp_path / "unmounted", "disk"), server.place("a", b"1", "disk")]
    report = server.run(CAT, items=[item("a", b"1", *places)])
    assert (report["outcome"], "faults" in report) == ("succeeded", False)


def test_hiccups_are_retried_a_little_and_the_url_stays_secret(server, pilot, bucket):
    bucket.files["a"], bucket.script = b"1", [503]
    items = [item("a", b"1", bucket.place("a"))]
    assert server.file(server.run(CAT, items=items)) == b"1"
    bucket.script = [503] * 9
    report = server.run(CAT, items=items)
    assert (report["outcome"], "faults" in report, len(bucket.script)) == ("lost", False, 6)
    malformed = server.run(CAT, items=[item("a", b"1", bucket.place("a b"))])
    assert "SECRET" not in f"{report}{malformed}{pilot.log.read_text()}"


def test_urls_go_through_the_proxy(server, start, bucket):
    start(environment={"http_proxy": bucket.url})
    bucket.files["a"] = b"1"
    with Server(lambda request: request.answer(b"", 403)) as far:
        assert server.file(server.run(CAT, items=[item("a", b"1", place("url", f"{far.url}/a"))])) == b"1"


def test_an_outage_of_the_server_is_waited_out(server, pilot):
    refusals = []

    def go_down_at_the_first_download(request):
        begun = refusals or request.path.startswith("/data/")
        if begun and len(refusals) < 7 and not request.path.endswith("/sync"):
            refusals.append(request.refuse(503, "unavailable"))
            return True
        return False

    server.lease_seconds, server.intercept = 0.8, go_down_at_the_first_download
    assert server.file(server.run(CAT, items=[item("a", b"1", server.place("a", b"1"))])) == b"1"


@pytest.mark.parametrize("kind", [{"merge": {}}, {}], ids=["merge", "node"])
def test_lost_outputs_are_reported_together_and_only_if_certain(kind, server, pilot, bucket):
    gone, bucket.script = server.place("gone"), [403]
    ways = [[gone], [gone, server.place("ok", b"1", "other")], [gone, bucket.place("a")], [gone], [gone]]
    items = [item(f"in/{n}/a", b"1", *places, source=f"job:{n}") for n, places in enumerate(ways)]
    report = server.run(CAT | kind, items=items)
    assert (report["outcome"], "/lfn/in/0/a" in report["message"]) == ("lost", True)
    assert [fault["source"] for fault in report["faults"]] == ["job:0", "job:3", "job:4"]


def test_members_come_under_their_base_names(server, pilot):
    archive = tar({"big": bytes(999_999), "a/x.txt": b"", "a/b/y.txt": b"", "c/d/e": b"", "z": b""})
    job = shell("find . -type f ! -name 'std.*' | sort")
    report = server.run(job, items=[item("", archive, archive=True, members=["a/*.txt", "c/d/", "*.no"])])
    assert server.file(report).split() == [b"./d/e", b"./x.txt"]
    report = server.run(job, items=[item("", archive, archive=True, members=["z", "absent"])])
    assert (report["outcome"], report["message"].endswith("it holds no absent")) == ("failed", True)


def test_nothing_is_written_outside_the_folder(server, pilot, tmp_path):
    archive = item("", tar({"../../../out": b"1"}), archive=True)
    for bad in (item("../../../out", b"1"), item(f"{tmp_path}/out", b"1"), archive):
        assert "leads outside" in server.run(CAT, items=[bad])["message"]
    assert not (tmp_path / "out").exists()


def test_a_stop_ends_a_download(server, pilot, bucket):
    job = server.add(CAT, items=[item("a", b"1", server.place("gone"), server.place("a", b"1", "other"))])
    server.result(job)
    job = server.add(CAT, items=[*server.staged[job], item("b", b"1", bucket.place("stuck"))])
    until(lambda: bucket.seen)
    server.revoke(job)
    report = server.result(job)
    assert (report["outcome"], len(report["faults"]), len(bucket.seen)) == ("stopped", 1, 1)


def test_a_stop_ends_a_copy_command(server, start, tmp_path):
    script = "trap '' TERM; sleep 600 & echo $$ $! > $PIDS; wait"
    commands = {"root": ["sh", "-c", script, "{source}", "{target}"]}
    start(copy_commands=commands, environment={"PIDS": str(tmp_path / "pids")})
    server.places = lambda *_: [place("command", "root://x")]
    job = server.add(shell("touch a"), output_data=["a"])
    pids = written_pids(tmp_path / "pids", 2)
    until(lambda: server.told(job, "exited"))
    server.revoke(job)
    assert (server.result(job)["outcome"], any(map(is_alive, pids))) == ("stopped", False)


def test_the_usual_copy_commands(server, start, tmp_path):
    for name, said in (("xrdcp", "[3011] No such file"), ("globus-url-copy", "No such file: proxy")):
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >> $0.words; echo "{said}" >&2; exit 54')
        (tmp_path / name).chmod(0o755)
    start(environment={"PATH": str(tmp_path)})
    places = [place("command", f"{scheme}://host/a", scheme) for scheme in ("roots", "gsiftp", "odd")]
    report = server.run(CAT, items=[item("a", b"1", *places)])
    assert report["faults"] == [{"source": "file:1", "element": "roots"}]
    assert (
        "code 54: No such file: proxy (at gsiftp); this CE has no copy command for odd" in report["message"]
    )
    assert (tmp_path / "xrdcp.words").read_text().startswith("-f -s -p roots://host/a /")
    assert (tmp_path / "globus-url-copy.words").read_text().startswith("-cd gsiftp://host/a file:///")


def test_output_data_goes_to_the_first_place_that_works(server, start, bucket, tmp_path):
    start(copy_commands=COPY)
    (tmp_path / "file").touch()
    working = {
        "1.dat": place("folder", tmp_path / "se/new/1"),
        "2.dat": bucket.place("2"),
        "d/3": place("command", f"root://{tmp_path}/3"),
        "4": server.place("4"),
    }
    server.places = lambda _, file: [place("folder", tmp_path / "file/x", "broken"), working[file["name"]]]
    job = shell("mkdir d; for n in 1.dat 2.dat d/3 4; do printf $n > $n; done")
    report = server.run(job, output_data=["*.dat", "d/3", "LFN:/a/b/4", "*.no"], items=[item("in.dat", b"")])
    assert report["stored"] == [{"name": name, "element": way["element"]} for name, way in working.items()]
    assert server.offered[1][3] == {"name": "4", "size": 1, "sha256": hashlib.sha256(b"4").hexdigest()}
    assert [path.read_text() for path in (*(tmp_path / "se/new").iterdir(), tmp_path / "3")] == [
        "1.dat",
        "d/3",
    ]
    assert (bucket.files, server.store["4"]) == ({"2": b"2.dat"}, b"4")


def test_inputs_are_output_only_if_named_or_changed(server, pilot):
    items = [item(name, b"1") for name in ("a.in", "b.in", "c.in", "d/e.in")]
    report = server.run(shell("printf 2 > b.in"), items=items, outputs=["*", "c.in"])
    assert untar(server.file(report, "output")) == {"b.in": b"2", "c.in": b"1"}


def test_failures_of_stage_out(server, pilot, tmp_path):
    def ending(script):
        report = server.run(shell(script), output_data=["a"])
        assert "stored" not in report
        return report["outcome"], report["message"]

    assert ending("true") == ("failed", "Missing output data: a")
    assert ending("mkdir a") == ("failed", "Output data must be files, unlike a")
    assert ending("touch a; exit 1") == ("failed", "Exited with code 1")
    assert not server.offered
    (tmp_path / "file").touch()
    server.places = lambda *_: [place("folder", tmp_path / "file/x/a")]
    assert ending("touch a") == ("lost", "Can't store a: Not a directory (at folder)")
    code = "conflict"
    server.intercept = lambda request: "/stage-" in request.path and not request.refuse(409, code, "taken")
    assert ending("touch a") == ("failed", "taken")
    code = "stale_attempt"
    assert ending("touch a")[0] == "stopped"


def test_a_kept_archive_is_not_bound_by_the_sandbox_limit(server, pilot):
    server.max_sandbox_bytes = 10_000
    report = server.run(shell("head -c 50000 /dev/urandom > a"), outputs=["a"], keep_output=True)
    assert (report["stored"], "files" in report) == ([{"name": "", "element": "server"}], False)
    assert len(untar(server.store[f"1-{server.offered[1][0]['sha256']}"])["a"]) == 50_000
    report = server.run(shell("touch a; exit 1"), outputs=["a"], keep_output=True)
    assert (untar(server.file(report, "output")), "stored" in report) == ({"a": b""}, False)


def test_a_retired_pilot_finishes_what_runs_and_leaves(server, start, tmp_path):
    os.mkfifo(tmp_path / "gate")
    server.ahead = 1
    running, ahead = server.add(shell(f"cat {tmp_path}/gate")), server.add(shell("true"))
    pilot = start(cores=1, constants=PATIENT)
    until(lambda: server.told(running, "started"))
    server.retire = "The site is draining"
    assert [server.result(ahead)[key] for key in ("outcome", "message")] == ["returned", server.retire]
    server.add(shell("true"))
    (tmp_path / "gate").write_text("")
    assert (pilot.wait(), server.result(running)["outcome"]) == (0, "succeeded")
    assert (server.calls[-1]["leaving"], len(server.waiting)) == (server.retire, 1)


def test_staging_and_merging_on_python_39(server, start, bucket):
    start(python=python39())
    bucket.files["in"] = b"2"
    server.places = lambda *_: [bucket.place("out")]
    items = [*parts({"a": b"1", "b": b"\0"}), item("inputs/1/a", b"2", bucket.place("in"), part=1)]
    report = server.run({"executable": "", "merge": {"collect": True}}, items=items, output_data=["a"])
    assert (bucket.files["out"], list(untar(server.file(report, "output")))) == (b"1\n2\n", ["b"])
