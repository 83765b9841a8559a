import errno
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from dirac_wms.core.errors import NotFound, Unavailable
from dirac_wms.storage.folder import FolderElement
from tests.storage.drivers import get, put


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def element(root):
    return FolderElement("near", root)


@pytest.fixture
def outside(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_text("private")
    return tmp_path / "outside/file"


def test_a_link_to_a_folder_is_not_followed(element, root, outside, tmp_path):
    (root / "link").symlink_to(outside.parent)
    for call in (element.open, element.size):
        with pytest.raises(NotFound):
            call("link/file")
    with pytest.raises(Unavailable, match="symbolic link"):
        put(element, "link/file", b"new", tmp_path)
    element.delete("link/file")
    assert outside.read_text() == "private"


def test_a_link_to_a_file_is_not_followed(element, root, outside, tmp_path):
    for name in ("written", "deleted"):
        (root / name).symlink_to(outside)
    for call in (element.open, element.size):
        with pytest.raises(NotFound, match="not a plain file"):
            call("written")
    put(element, "written", b"new", tmp_path)
    element.delete("deleted")
    assert (os.listdir(root), get(element, "written"), outside.read_text()) == (
        ["written"],
        b"new",
        "private",
    )


def test_the_root_itself_may_be_a_link(root, tmp_path):
    (tmp_path / "mount").symlink_to(root)
    put(FolderElement("near", tmp_path / "mount"), "a", b"x", tmp_path)
    assert (root / "a").read_bytes() == b"x"


def test_a_named_pipe_is_no_file(element, root):
    os.mkfifo(root / "pipe")
    with pytest.raises(NotFound):
        element.open("pipe")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(element, root, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    put(element, "a", b"old", tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Unavailable, match="No space left"):
        put(element, "a", b"new", tmp_path)
    assert (os.listdir(root), get(element, "a")) == (["a"], b"old")


def test_delete_removes_only_the_files_own_folder_once_it_is_empty(element, root, tmp_path):
    for path in ("a/b/1", "a/b/2"):
        put(element, path, b"x", tmp_path)
    element.delete("a/b/1")
    assert os.listdir(root / "a/b") == ["2"]
    element.delete("a/b/2")
    assert list(root.rglob("*")) == [root / "a"]


def test_writes_survive_deletes_that_remove_their_folder(element, tmp_path):
    (tmp_path / "source").write_text("x")

    def churn(name):
        for _ in range(100):
            element.write(f"shared/{name}", tmp_path / "source")
            assert element.size(f"shared/{name}") == 1
            element.delete(f"shared/{name}")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(churn, "ab"))
