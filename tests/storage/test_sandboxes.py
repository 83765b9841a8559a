import pytest

from dirac_wms.core.errors import NotFound, Unavailable
from dirac_wms.storage.folder import FolderElement
from dirac_wms.storage.sandboxes import SandboxStore
from tests.storage.drivers import REMOTE_KINDS, get, opened


def keep(store, data):
    upload = store.begin()
    upload.write(data)
    try:
        store.keep(upload)
    finally:
        upload.discard()
    return upload.sha256


@pytest.mark.parametrize("kind", [None, *REMOTE_KINDS])
def test_a_kept_file_can_be_measured_and_read_from_anywhere(kind, storage_servers, tmp_path):
    element = kind and opened(storage_servers(kind).element("near"), tmp_path)
    store = SandboxStore(tmp_path / "store", element)
    sha256 = keep(store, b"0123456789")
    assert keep(store, b"0123456789") == sha256
    assert (store.has(sha256), store.size(sha256)) == (True, 10)
    with store.open(sha256) as file:
        assert file.seek(-3, 2) == 7
        assert file.read() == b"789"
        file.seek(0)
        assert file.read(2) == b"01"
    assert not store.has("0" * 64)
    with pytest.raises(NotFound, match="no longer has"):
        store.open("0" * 64)
    if element:
        assert get(element, f"sandboxes/{sha256[:2]}/{sha256}") == b"0123456789"
        assert [path.name for path in (tmp_path / "store").rglob("*")] == ["incoming"]


def test_files_from_before_the_move_to_an_element_stay_readable(tmp_path):
    sha256 = keep(SandboxStore(tmp_path / "store"), b"old")
    with SandboxStore(tmp_path / "store", FolderElement("near", tmp_path)).open(sha256) as file:
        assert file.read() == b"old"


def test_a_partial_file_on_the_element_is_replaced(tmp_path):
    store = SandboxStore(tmp_path / "store", FolderElement("near", tmp_path))
    sha256 = keep(store, b"whole")
    (tmp_path / "sandboxes" / sha256[:2] / sha256).write_bytes(b"wh")
    keep(store, b"whole")
    assert store.size(sha256) == 5


def test_an_outage_is_not_a_lost_file(tmp_path):
    store = SandboxStore(tmp_path / "store", FolderElement("near", tmp_path / "unmounted"))
    for call in (store.has, store.size, store.open, lambda _: keep(store, b"x")):
        with pytest.raises(Unavailable, match="near"):
            call("0" * 64)
