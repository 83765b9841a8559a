"""What every driver does, against its real server."""

import os
import random
import shutil
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from dirac_wms.core.errors import BadInput, NotFound, Unavailable
from tests.storage.drivers import REMOTE_KINDS, get, opened, pilot_download, pilot_upload, put
from tests.support.storage import SERVERS

ODD_NAME = """-a b%41%?x=1&y#'"é雪;$z*[c]\\+:@ """


@pytest.fixture(params=["folder", *REMOTE_KINDS])
def kind(request):
    return request.param


@pytest.fixture
def element(kind, storage_servers, tmp_path):
    if kind != "folder":
        return opened(storage_servers(kind).element("near"), tmp_path)
    (tmp_path / "root").mkdir()
    return opened({"name": "near", "url": f"{tmp_path}/root"}, tmp_path)


@pytest.fixture
def environment(kind, storage_servers):
    return {} if kind == "folder" else storage_servers(kind).environment


def assert_absent(element, path):
    for call in (element.open, element.size):
        with pytest.raises(NotFound, match="near"):
            call(path)


def assert_unavailable(element, path, source):
    for call in (element.open, element.size, element.delete, lambda path: element.write(path, source)):
        with pytest.raises(Unavailable, match="storage element near"):
            call(path)


def test_a_file_is_written_replaced_and_deleted(element, tmp_path):
    put(element, "a/b/c", b"the first content", tmp_path)
    put(element, "a/b/c", b"\0second\r\n", tmp_path)
    assert (get(element, "a/b/c"), element.size("a/b/c")) == (b"\0second\r\n", 9)
    element.delete("a/b/c")
    assert_absent(element, "a/b/c")


@pytest.mark.server
def test_an_xrootd_client_that_is_stopped_and_continued_loses_nothing(storage_servers, tmp_path):
    settings = storage_servers("xrootd").element("near", environment={"PYTHONUNBUFFERED": "1"})
    element, content = opened(settings, tmp_path), os.urandom(1_000_000)
    put(element, "a", content, tmp_path)
    with element.open("a") as file:
        client = file.raw._process
        client.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, client.pid, os.WSTOPPED)
        client.send_signal(signal.SIGCONT)
        assert file.read() == content


def test_an_empty_file(element, tmp_path):
    put(element, "empty", b"", tmp_path)
    assert (get(element, "empty"), element.size("empty")) == (b"", 0)


@pytest.mark.parametrize("path", ["a/none", "none/none", "a", "a/file/below"])
def test_a_missing_file(element, tmp_path, path):
    put(element, "a/file", b"x", tmp_path)
    assert_absent(element, path)
    element.delete(path)
    assert get(element, "a/file") == b"x"


@pytest.mark.parametrize(
    ("path", "data"),
    [("g/user/o/f.txt", b"x" * 70_000), ("empty", b""), (f"{ODD_NAME}/{ODD_NAME}", b"odd")],
    ids=["plain", "empty", "odd"],
)
def test_pilots_and_the_server_see_the_same_file(element, environment, tmp_path, path, data):
    local = tmp_path / "local"
    local.write_bytes(data)
    assert element.place(path, True)["element"] == "near"
    pilot_upload(element, path, local, environment)
    assert (get(element, path), element.size(path)) == (data, len(data))
    element.delete(path)
    assert_absent(element, path)

    put(element, path, data * 2, tmp_path)
    pilot_download(element, path, tmp_path / "fetched", environment)
    assert (tmp_path / "fetched").read_bytes() == data * 2


def test_a_damaged_upload_is_found_and_a_sound_one_is_not_read_back(
    kind, element, environment, tmp_path, monkeypatch
):
    local = tmp_path / "local"
    local.write_bytes(b"\1\2")  # its Adler-32 starts with zeros
    expected = element.measure("a", local)
    assert not element.holds("a", expected)
    # Two paths, since XRootD keeps the checksum of a file that is replaced within a second.
    for path, data, is_sound in (("a", b"\1\3", False), ("b", b"\1\2", True)):
        local.write_bytes(data)
        pilot_upload(element, path, local, environment)
        if is_sound and kind != "folder":
            monkeypatch.setattr(element, "open", lambda _: pytest.fail("the element has its own checksum"))
        assert element.holds(path, expected) is is_sound


@pytest.mark.parametrize("kind", ["folder", pytest.param("webdav", marks=pytest.mark.server)])
def test_the_servers_own_write_is_repeated_until_it_is_sound(element, tmp_path, monkeypatch):
    (tmp_path / "flipped").write_bytes(b"goof")
    damaged, write = [tmp_path / "flipped"], element._write
    monkeypatch.setattr(element, "_write", lambda path, source: write(path, (damaged or [source]).pop()))
    put(element, "a", b"good", tmp_path)
    assert (get(element, "a"), damaged) == (b"good", [])


def test_a_write_that_is_always_damaged_fails(tmp_path, monkeypatch):
    element = opened({"name": "near", "url": str(tmp_path)}, tmp_path)
    monkeypatch.setattr(element, "_write", lambda path, _: (tmp_path / path).write_bytes(b"goof"))
    with pytest.raises(Unavailable, match="near can't write 'a': the copy had the wrong checksum"):
        put(element, "a", b"good", tmp_path)


def test_names_that_a_url_could_confuse_stay_apart_across_threads(element, tmp_path):
    names = ["a", "a?", "a%3F", "a%253F", "a?versionId=1", "a#b", "a*", "a ", "a%20", "a+"]

    def write(number):
        (tmp_path / str(number)).write_text(names[number])
        element.write(f"new/{names[number]}", tmp_path / str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(len(names))))
        element.delete("new/a*")
        names.remove("a*")
        assert list(pool.map(lambda name: get(element, f"new/{name}").decode(), names)) == names


@pytest.mark.parametrize("path", ["", "/a", "a//b", "a/", "./a", "a/../../b", "a\r\nDELE b", "a\0", "\udc80"])
def test_a_malformed_path_is_refused(element, tmp_path, path):
    (tmp_path / "source").touch()
    calls = [element.open, element.size, element.delete]
    calls += [lambda path: element.place(path, True), lambda path: element.write(path, tmp_path / "source")]
    for call in calls:
        with pytest.raises(BadInput, match="can't be a path"):
            call(path)


def test_a_large_file_passes_in_bounded_memory(kind, element, tmp_path, monkeypatch):
    block = random.Random(1).randbytes(1_000_003)
    with (tmp_path / "large").open("wb") as file:
        file.writelines([block] * 80)
    tracemalloc.start()
    try:
        with monkeypatch.context() as patch:
            if kind != "folder":
                patch.setattr(element, "open", lambda _: pytest.fail("the element has its own checksum"))
            element.write("large", tmp_path / "large")
        with element.open("large") as file:
            matches = [chunk == block for chunk in iter(lambda: file.read(len(block)), b"")]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert matches == [True] * 80
    assert peak < 50e6
    element.delete("large")


def test_an_unmounted_folder_is_unavailable(tmp_path):
    (tmp_path / "root").mkdir()
    element = opened({"name": "near", "url": f"{tmp_path}/root"}, tmp_path)
    put(element, "a", b"x", tmp_path)
    shutil.rmtree(tmp_path / "root")
    assert_unavailable(element, "a", tmp_path / "source")
    assert not (tmp_path / "root").exists()


@pytest.mark.parametrize("remote", REMOTE_KINDS)
def test_a_server_that_hangs_or_is_down_is_unavailable(remote, tmp_path):
    with SERVERS[remote]() as server:
        settings = server.element("near")
        element, hasty = opened(settings, tmp_path), opened({**settings, "timeout_seconds": 1}, tmp_path)
        put(element, "a", bytes(60_000_000), tmp_path)
        with element.open("a") as begun:
            server.freeze()
            assert_unavailable(hasty, "a", tmp_path / "source")
            server.kill()
            # A transfer that is cut short must not look like a shorter file.
            with pytest.raises(Unavailable, match="storage element near"):
                begun.read()
        assert_unavailable(hasty, "a", tmp_path / "source")
        assert opened(settings, tmp_path).place("a", False)["address"]
