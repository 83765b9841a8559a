"""Descriptions of a set of pilots' files."""

import tarfile

import pytest

from dirac_wms.client.pilot_files import FileSet
from dirac_wms.core.errors import BadInput
from dirac_wms.core.limits import MB


def test_a_bare_folder_speaks_for_itself(tmp_path):
    for name in ("2.sh", "1.TGZ", "3.wrapper.sh", "4.txt", "5", ".hidden", "2.sh~"):
        (tmp_path / name).write_bytes(b"\xef\xbb\xbftrue\r\n")
    (tmp_path / "5").chmod(0o755)
    files = FileSet.read(tmp_path)
    assert [entry.kind for entry in files.description.files] == [
        "untar",
        "exec",
        "wrapper",
        "regular",
        "exec",
    ]
    assert [data == b"true\n" for data in files.contents] == [False, True, True, False, True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no file and no attribute"),
        ("files: [{path: gone}]", "gone: No such file"),
        ("files: [{path: .}]", "is not a file"),
        ("files: [{path: huge}]", "huge is larger than 32 MB"),
        ("files: [{path: x, kind: run}]", "kind"),
        ("atributes: {A: 1}", "the nearest is 'attributes'"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    (tmp_path / "files.yaml").write_text(text)
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(BadInput, match=cause):
        FileSet.read(tmp_path)


@pytest.mark.parametrize("packing", ["gz", "bz2", "xz"])
def test_a_secret_inside_an_archive_is_never_sent(tmp_path, packing):
    def call(name, arguments):
        calls.append(name)
        return []

    def publish(text):
        (tmp_path / "login").write_bytes(bytes(MB - 20) + text)
        with tarfile.open(tmp_path / "set" / f"tools.tar.{packing}", f"w:{packing}") as archive:
            archive.add(tmp_path / "login", "tools/login")
        FileSet.read(tmp_path / "set").publish(call, "A")

    calls = []
    (tmp_path / "set").mkdir()
    with pytest.raises(BadInput, match="its file 'tools/login' holds a dirac-wms token"):
        publish(b"wms_" + b"0" * 48)
    assert calls == ["listPilotFiles"]
    publish(b"no secret")
    assert calls[-2:] == ["putPilotFile", "publishPilotFiles"]
