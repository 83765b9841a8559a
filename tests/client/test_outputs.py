import base64
import hashlib
import io
import json
import tarfile

import pytest

from dirac_wms.core.errors import Conflict, WmsError


def file(kind, name, data, inline=True):
    encoded = base64.b64encode(data).decode() if inline else None
    digest = hashlib.sha256(data).hexdigest()
    return {"kind": kind, "name": name, "size": len(data), "sha256": digest, "data": encoded}


def archive(name, data):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        member = tarfile.TarInfo(name)
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def page(*files, folder="7", attempt=1, receipt=0):
    item = {"JobID": 7, "Status": "Outputready", "Attempt": attempt, "Folder": folder, "Files": list(files)}
    return {"items": [{**item, "Receipt": receipt}], "next": 0}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "folder", ["..", "7/../../8", "/7", "", "7/8/9/10", "7/..", "7/../8", "7/a/..", "7\n"]
)
def test_a_folder_that_isnt_a_job_id_is_refused(server, client, tmp_path, folder):
    server.replies = [page(file("stdout", "std.out", b"x"), folder=folder)]
    with pytest.raises(WmsError, match="as a job's folder"):
        client.output(7, tmp_path / "a/b")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "lands"),
    [
        ("logs/out", "logs/out"),
        ("../../up", "up"),
        ("{tmp_path}/absolute", "absolute"),
        *((name, "std.out") for name in ("..", "", "/", "nul\0", "x" * 300)),
    ],
)
def test_a_log_stays_in_its_jobs_folder(server, client, tmp_path, name, lands):
    server.replies = [page(file("stdout", name.format(tmp_path=tmp_path), b"x"))]
    client.output(7, tmp_path / "out")
    assert contents(tmp_path) == {f"out/7/{lands}": b"x"}


@pytest.mark.parametrize(
    ("data", "served", "cause"),
    [(archive("a", b"1"), b"other bytes", "damaged"), (archive("../a", b"1"), None, "outside")],
    ids=["wrong hash", "escaping member"],
)
def test_a_bad_download_leaves_the_earlier_output_alone(server, client, tmp_path, data, served, cause):
    server.replies = [
        page(file("stdout", "std.out", b"first")),
        page(file("stdout", "std.out", b"second"), file("output", "", data, inline=False), attempt=2),
        served or data,
    ]
    client.output(7, tmp_path)
    with pytest.raises(WmsError, match=cause):
        client.output(7, tmp_path)
    assert server.requests[-1][0] == "jobs/7/files/output?attempt=2&mark=0"
    assert contents(tmp_path) == {"7/std.out": b"first"} and len(list(tmp_path.iterdir())) == 1


def test_two_attempts_never_mix_and_nothing_is_deleted(server, client, heard, tmp_path):
    first = page(file("output", "", archive("old", b"1")))
    second = page(file("output", "", archive("new", b"2")), attempt=2)
    server.replies = [first, first, second]
    client.output(7, tmp_path)
    client.output(7, tmp_path)
    assert contents(tmp_path) == {"7/old": b"1"} and not heard.warnings
    client.output(7, tmp_path)
    assert contents(tmp_path) == {"7.~1~/old": b"1", "7/new": b"2"}
    assert "7.~1~" in heard.warnings[0]


def test_a_download_that_breaks_off_is_repeated(server, client, tmp_path):
    server.replies = [page(file("stderr", "std.err", b"whole", inline=False)), None, b"whole"]
    client.output(7, tmp_path)
    assert contents(tmp_path) == {"7/std.err": b"whole"}


def receipt_page(*merged, first=0, attempt=1, following=0):
    items = [{"JobID": first + n, "Merged": flag, "Events": 10} for n, flag in enumerate(merged)]
    return {"mergeJobID": 7, "mergeAttempt": attempt, "mergeVersion": 1, "items": items, "next": following}


def test_a_receipt_spans_pages_and_sums_up_the_gaps(server, client, heard, tmp_path):
    merged = page(file("stdout", "std.out", b"x"), folder="1", receipt=1)
    server.replies = [merged, receipt_page(True, False, first=2, following=3), receipt_page(False, first=4)]
    (output,) = client.output(1, tmp_path)
    assert (output["ParentID"], output["Receipt"]) == (1, f"{tmp_path}/1/receipt.json")
    receipt = json.loads((tmp_path / "1/receipt.json").read_text())
    assert [line["JobID"] for line in receipt["Subjobs"]] == [2, 3, 4]
    assert receipt["Gaps"] == {"Subjobs": 2, "Events": 20, "Files": 0, "JobIDs": [3, 4]}
    assert "lacks 2 of 3 subjobs (3, 4), with 20 events" in heard.warnings[0]


def test_an_output_never_gets_the_receipt_of_another_merge(server, client, tmp_path):
    server.replies = [
        page(file("stdout", "std.out", b"x"), folder="1", receipt=1),
        receipt_page(True, attempt=2),
    ]
    with pytest.raises(Conflict, match="redone"):
        client.output(1, tmp_path)
    assert list(tmp_path.iterdir()) == []
