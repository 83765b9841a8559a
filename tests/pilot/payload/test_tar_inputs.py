"""A tar file in the input sandbox is unpacked as `tar` would, but never outside the job's folder."""

import gzip
import io
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.payload import job_folder, tar_inputs
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging.server_files import Cancelled

JOB = {"job": 1, "attempt": 1, "executable": "run", "unpack": ["*"]}


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(Scratch(str(tmp_path)), JOB)
    workspace.create()
    return workspace


def complete(workspace, check=lambda: None, **job):
    return job_folder.complete({**JOB, **job}, workspace, check)


def tar(*members):
    """Each is a name with its content, or with the text of a link."""
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            if isinstance(content, str):
                header.type, header.linkname, content = tarfile.SYMTYPE, content, b""
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return sink.getvalue()


def listing(folder):
    def facts(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.is_dir() or (path.read_bytes(), path.stat().st_mode & 0o100, int(path.stat().st_mtime))

    return {str(path.relative_to(folder)): facts(path) for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("flag", ["--sparse", "--gzip", "--xz"])
def test_it_gives_what_tar_was_given(workspace, tmp_path, flag):
    source = tmp_path / "source"
    (source / "lib/empty").mkdir(parents=True)
    (source / "lib/é.so.1").write_bytes(os.urandom(700_000))
    (source / "lib/é.so").symlink_to("é.so.1")
    (source / "shell").symlink_to("/bin/sh")
    (source / "tool").touch(0o755)
    os.truncate(source / "tool", 100_000)
    os.utime(source / "tool", (10**9, 10**9))
    os.link(source / "tool", source / "same")
    subprocess.run(["tar", flag, "-cf", workspace.path("bundle"), "-C", source, "."], check=True)
    added = complete(workspace)
    found = listing(workspace.folder)
    assert found.pop("bundle") and found == listing(source)
    assert sorted(added) == ["lib/é.so", "lib/é.so.1", "same", "tool"]


def test_other_files_are_left_and_a_listed_file_stands(workspace):
    files = {"text.gz": gzip.compress(b"x" * 999), "cut.gz": b"\x1f\x8b", "zeros": bytes(2000), "cfg": b"new"}
    files |= {"a.tar": tar(("cfg", b"old"), ("f", b"a")), "b.tar": tar(("f", b"b"))}
    for name, data in files.items():
        Path(workspace.path(name)).write_bytes(data)
    complete(workspace, unpack=["b.tar", "*"])
    assert {name: facts[0] for name, facts in listing(workspace.folder).items()} == {**files, "f": b"a"}


def test_nothing_is_written_through_a_link(workspace, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_bytes(b"#!/bin/sh\r\n")
    before = listing(outside)
    links = [("d", str(outside)), ("std.out", f"{outside}/kept"), ("run", f"{outside}/kept")]
    Path(workspace.path("a.tar")).write_bytes(tar(*links, ("d/new", b"x"), ("d/link", "x")))
    complete(workspace)
    for descriptor in workspace.open_logs():
        os.write(descriptor, b"log")
    workspace.vacate()
    assert listing(outside) == before


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (tar(("../escaped", b"x")), "leads outside"),
        (tar(("a", b"x"), ("a/b", b"x")), "File exists"),
        (tar(("a", b"x" * 5000))[:2000], "unexpected end"),
        (gzip.compress(tar(("a", b"x")))[:-8] + bytes(8), "damaged"),
        (tar(("a", b"x"), ("second", b"x")).replace(b"second", b"broken"), "damaged"),
        (gzip.compress(tar(("a" * 2_000_000, b""))), "oversized header"),
        (gzip.compress(tar(("a", bytes(2 << 20)))), "disk limit of 1 MB"),
        (tar(*[(str(number), b"") for number in range(11)]), "more than 10 files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_one_fails_the_job(workspace, tmp_path, monkeypatch, data, cause):
    monkeypatch.setattr(tar_inputs, "MAX_MEMBERS", 10)
    Path(workspace.path("a.tar")).write_bytes(data)
    with pytest.raises(Verdict, match=cause) as raised:
        complete(workspace, disk_mb=1)
    assert raised.value.outcome == "failed" and not (tmp_path / "escaped").exists()


def test_a_kill_stops_it_within_a_file(workspace):
    def check():
        if os.path.exists(workspace.path("big")):
            raise Cancelled

    Path(workspace.path("a.tgz")).write_bytes(gzip.compress(tar(("big", bytes(8 << 20)))))
    with pytest.raises(Cancelled):
        complete(workspace, check)
    assert os.path.getsize(workspace.path("big")) < 1 << 20
