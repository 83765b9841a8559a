"""Catalogue transfers against replies that the real server never gives."""

import hashlib
import os
import tracemalloc

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotFound, TimedOut, WmsError


def listing(*names, data=b"right", **states):
    replicas = [
        {"Element": element, "State": state, "Path": "", "Error": ""}
        for element, state in (states or {"a": "good"}).items()
    ]
    record = {"Size": len(data), "SHA256": hashlib.sha256(data).hexdigest(), "Replicas": replicas}
    return {"items": [{"Name": name, **record} for name in names], "next": ""}


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["/d/../../up", "/d//abs", "/other/x", "d/x", "/d/", "/d/.", "/d/nul\0"])
def test_no_name_leads_outside_the_folder(server, client, tmp_path, name):
    server.replies = [listing("/d/fine", name)]
    with pytest.raises(WmsError, match="the server named"):
        client.get_data("/d/*", tmp_path / "a/b")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("pattern", "lands"),
    [
        ("/a/b/c", "c"),
        ("LFN:/a//b", "b/c"),
        ("/a/b/", "b/c"),
        ("/a/*/c", "b/c"),
        ("/**", "a/b/c"),
        ("/", "a/b/c"),
    ],
)
def test_where_a_file_lands(server, client, tmp_path, pattern, lands):
    server.replies = [listing("/a/b/c"), b"right"]
    client.get_data(pattern, tmp_path)
    assert files(tmp_path) == {lands: b"right"}


@pytest.mark.parametrize(
    "reply",
    [
        b"wrong",
        b"rig",
        b"right and more",
        (404, {"code": "not_found", "message": "gone"}),
        (503, {"code": "unavailable", "message": "down"}),
    ],
    ids=["damaged", "short", "long", "missing", "out of reach"],
)
def test_a_bad_replica_is_passed_over_at_once(server, client, heard, tmp_path, reply):
    server.replies = [listing("/f", known="bad", doubted="suspect", first="good"), reply, b"right"]
    client.get_data("/f", tmp_path)
    assert [path.rpartition("=")[2] for path, _ in server.requests[1:]] == ["first", "doubted"]
    assert files(tmp_path) == {"f": b"right"}
    (warning,) = heard.warnings
    assert "/f on first" in warning


def test_with_no_good_replica_the_old_file_stays(server, client, tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    server.replies = [listing("/f"), b"wrong"]
    with pytest.raises(NotFound, match="on a: its checksum is wrong"):
        client.get_data("/f", tmp_path, overwrite=True)
    assert files(tmp_path) == {"f": b"old"}


def test_a_file_that_appears_during_the_download_stays(server, client, tmp_path):
    server.replies = [listing("/f"), lambda: (tmp_path / "f").write_bytes(b"mine") and b"right"]
    with pytest.raises(Conflict):
        client.get_data("/f", tmp_path)
    assert files(tmp_path) == {"f": b"mine"}


def test_two_files_cant_share_a_local_name(server, client, tmp_path):
    server.replies = [listing("/a/f"), listing("/b/f")]
    with pytest.raises(BadInput, match="both /a/f and /b/f"):
        client.get_data(["/a/f", "/b/f"], tmp_path, overwrite=True)


def test_a_download_takes_little_memory(server, client, tmp_path):
    data = os.urandom(32 << 20)
    server.replies = [listing("/f", data=data), data]
    tracemalloc.start()
    try:
        client.get_data("/f", tmp_path)
        assert tracemalloc.get_traced_memory()[1] < len(data) / 4
    finally:
        tracemalloc.stop()
    assert files(tmp_path) == {"f": data}


def test_a_listing_follows_its_pages(server, client):
    server.replies = [{**listing("/a"), "next": "/a"}, listing("/b")]
    assert [file["Name"] for file in client.list_data()] == ["/a", "/b"]
    assert [params["after"] for _, params in server.requests] == ["", "/a"]


def test_waiting_for_a_copy_ends_at_the_time_out_or_when_the_file_goes(server, client):
    copying = listing("/d/a", "/d/b", far="copying")
    server.replies = [copying, 2, copying]
    with pytest.raises(TimedOut, match="2 of 2 copies left"):
        client.replicate_data("/d", "far", timeout_seconds=0)
    server.replies = [copying, 2, copying, listing("/d/a", far="good")]
    with pytest.raises(NotFound, match="/d/b was removed"):
        client.replicate_data("/d", "far")
