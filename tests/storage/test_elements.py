import subprocess
import sys

import pytest

from dirac_wms.core.errors import BadInput
from dirac_wms.storage.element import SERVER, ElementSettings
from dirac_wms.storage.elements import open_elements
from tests.storage.drivers import get, opened, put


def test_the_servers_own_store_is_always_there(tmp_path):
    elements = open_elements([ElementSettings(name="far", url=f"{tmp_path}/unmounted")], tmp_path / "a/own")
    assert list(elements) == [SERVER, "far"]
    put(elements[SERVER], "f", b"x", tmp_path)
    assert get(elements[SERVER], "f") == (tmp_path / "a/own/f").read_bytes() == b"x"


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a", "a"], "a: .* twice"), (["Server"], "reserved"), (["a b"], "'a b' can't name")],
)
def test_bad_names(tmp_path, names, message):
    with pytest.raises(BadInput, match=message):
        open_elements([ElementSettings(name=name, url="/a") for name in names], tmp_path)


@pytest.mark.parametrize(
    ("kind", "url"),
    [
        ("folder", "relative"),
        ("folder", "s3://bucket"),
        ("s3", "/folder"),
        ("xrootd", "root://localhost/one-slash"),
        ("xrootd", "root://localhost//a?authz=hidden"),
        ("gridftp", "gsiftp://user:hidden@localhost/a"),
        ("webdav", "http://localhost/a"),
        ("webdav", "davs://localhost/a?authz=hidden"),
    ],
)
def test_a_url_of_the_wrong_kind(tmp_path, kind, url):
    with pytest.raises(BadInput, match=f"near: its type is {kind}, so its url must look like") as caught:
        opened({"name": "near", "type": kind, "url": url}, tmp_path)
    assert "hidden" not in caught.value.message


@pytest.mark.parametrize(
    ("kind", "url", "advice"),
    [
        ("s3", "s3://bucket", "pip install 'dirac-wms[s3]'"),
        ("xrootd", "root://localhost//a", "pip install 'dirac-wms[xrootd]'"),
        ("gridftp", "gsiftp://localhost/a", "apt-get install globus-gass-copy-progs"),
    ],
)
def test_a_missing_client_says_how_to_install_it(tmp_path, monkeypatch, kind, url, advice):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setitem(sys.modules, "XRootD", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput) as caught:
        opened({"name": "near", "type": kind, "url": url}, tmp_path)
    assert advice in caught.value.message


def test_no_library_is_loaded_unless_it_is_configured(tmp_path):
    script = (
        "import pathlib, sys; from dirac_wms.storage.elements import open_elements;"
        "open_elements([], pathlib.Path(sys.argv[1]));"
        "print(sorted({'s3fs', 'fsspec', 'botocore', 'XRootD'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[]\n"
