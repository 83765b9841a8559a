import hashlib
import io
import os
import tarfile

import pytest

from dirac_wms.wire import globs, sandbox
from dirac_wms.wire.errors import ArchiveError, ArchiveTooLarge
from dirac_wms.wire.sandbox import pack, unpack
from tests.wire.test_globs import doubling

LIMIT = 10_000_000


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


def packed(*entries, limit=LIMIT, **options):
    sink = io.BytesIO()
    result = pack(entries, sink, limit, **options)
    assert result == (hashlib.sha256(sink.getvalue()).hexdigest(), sink.tell())
    sink.seek(0)
    return sink


def crafted(*members):
    """An archive that `pack` would never make. Each member is a name and the fields of its header."""
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        for name, fields in members:
            header = tarfile.TarInfo(name)
            for field, value in fields.items():
                setattr(header, field, value)
            archive.addfile(header, io.BytesIO(bytes(header.size)))
    sink.seek(0)
    return sink


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in folder.rglob("*")
    }


def test_a_tree_comes_back_the_same(source, target):
    (source / "a b/empty").mkdir(parents=True)
    for name in ("a b/données ✓", "[*]", "x" * 200, os.fsdecode(b"latin\xe9"), ".hidden", "run.sh"):
        (source / name).write_bytes(os.fsencode(name))
    (source / "large").write_bytes(os.urandom(1_000_001))
    (source / "nothing").touch()
    (source / "run.sh").chmod(0o755)
    unpack(packed((source, "deep/er")), target, LIMIT)
    assert contents(target / "deep/er") == contents(source)


def test_equal_content_has_an_equal_hash(source):
    for name in ("one", "two"):
        (source / name).write_text("same")
    os.utime(source / "two", (1, 1))
    (source / "two").chmod(0o600)
    first = packed((source / "one", "a"), (source / "one", "b"))
    assert (
        first.read() == packed((source / "two", "./b"), (source / "two", "a"), (source / "two", "a")).read()
    )


def test_links_become_their_targets_and_what_has_no_content_is_left_out(source, target):
    (source / "file").write_text("text")
    (source / "log").write_text("text")
    (source / "link").symlink_to("file")
    (source / "broken").symlink_to("nowhere")
    os.mkfifo(source / "pipe")
    unpack(packed((source, "."), leave_out={"log"}), target, LIMIT)
    assert contents(target) == {"file": (b"text", 0), "link": (b"text", 0)}
    assert not (target / "link").is_symlink()
    for name in ("broken", "pipe", "absent"):
        with pytest.raises(ArchiveError, match=name):
            packed((source / name, "x"))


def test_a_loop_a_clash_and_a_bad_name_are_refused(source):
    (source / "one").touch()
    (source / "two").touch()
    with pytest.raises(ArchiveError, match="would both be x"):
        packed((source / "one", "x"), (source / "two", "x"))
    with pytest.raises(ArchiveError, match="outside"):
        packed((source / "one", "../x"))
    (source / "again").symlink_to(".")
    with pytest.raises(ArchiveError, match="again is a link to a folder that holds it"):
        packed((source, "x"))


def test_sizes_are_checked_before_anything_is_read(source):
    (source / "a").write_bytes(os.urandom(600_000))
    with (source / "z").open("wb") as sparse:
        sparse.truncate(1 << 40)
    sink = io.BytesIO()
    with pytest.raises(ArchiveTooLarge, match="limit of 1 GB"):
        pack([(source / "a", "a"), (source / "z", "z")], sink, 1 << 30)
    assert sink.tell() == 0
    with pytest.raises(ArchiveTooLarge):
        packed((source / "a", "a"), limit=600_000)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("../outside", {}),
        ("a/../../outside", {}),
        ("{tmp}/outside", {}),
        ("link", {"type": tarfile.SYMTYPE, "linkname": ".."}),
        ("link", {"type": tarfile.LNKTYPE, "linkname": "../outside"}),
        ("pipe", {"type": tarfile.FIFOTYPE}),
        ("a/" * 101, {}),
        ("n" * 300, {}),
        (".", {}),
    ],
)
def test_a_member_that_has_no_place_in_the_folder_is_refused(name, fields, tmp_path, target):
    with pytest.raises(ArchiveError):
        unpack(crafted((name.format(tmp=tmp_path), fields)), target, LIMIT)
    assert list(tmp_path.rglob("*")) == [target]


def test_links_that_are_already_there_lead_nowhere(source, target):
    (source / "precious").write_text("kept")
    target.mkdir()
    (target / "folder").symlink_to(source)
    (target / "soft").symlink_to(source / "precious")
    os.link(source / "precious", target / "hard")
    unpack(crafted(("soft", {"size": 1}), ("hard", {"size": 1, "mode": 0o6755})), target, LIMIT)
    with pytest.raises(ArchiveError, match="in its way"):
        unpack(crafted(("folder/precious", {})), target, LIMIT)
    assert contents(source) == {"precious": (b"kept", 0)}
    assert (target / "soft").read_bytes() == b"\0"
    assert not (target / "hard").stat().st_mode & 0o6000


def test_unpacking_is_bounded(source, target, monkeypatch):
    with pytest.raises(ArchiveTooLarge, match="limit"):
        unpack(crafted(("a", {"size": 600}), ("b", {"size": 600})), target, 1000)
    assert not (target / "b").exists()
    with pytest.raises(ArchiveTooLarge, match="header"):
        unpack(crafted(("a", {"pax_headers": {"comment": "x" * 5_000_000}})), target, LIMIT)
    monkeypatch.setattr(sandbox, "MAX_MEMBERS", 2)
    with pytest.raises(ArchiveTooLarge, match="more than 2"):
        unpack(crafted(("a", {}), ("b", {}), ("c", {})), target, LIMIT)
    with pytest.raises(ArchiveTooLarge, match="more than 2"):
        packed((source, "a"), (source, "b"), (source, "c"))


def test_damage_anywhere_is_an_archive_error(source, target):
    (source / "file").write_bytes(os.urandom(300))
    good = packed((source, "x")).read()
    flipped = good[:200] + bytes([good[200] ^ 1]) + good[201:]
    for data in (b"not an archive", flipped, *(good[:length] for length in range(0, len(good), 7))):
        with pytest.raises(ArchiveError):
            unpack(io.BytesIO(data), target, LIMIT)


def test_times_and_private_modes_are_kept_when_asked_for(source, target):
    for name, time_ns in (("o.bam", 1_700_000_000_000_000_001), ("o.bai", 1_700_000_000_000_000_002)):
        (source / name).write_text(name)
        os.utime(source / name, ns=(time_ns, time_ns))
    (source / "o.bam").chmod(0o600)
    (source / "o.bai").chmod(0o644)
    archive = packed((source, "."), metadata=True)
    with tarfile.open(fileobj=io.BytesIO(archive.getvalue())) as other_reader:
        assert {int(member.mtime) for member in other_reader} == {1_700_000_000}
    unpack(archive, target, LIMIT)
    for name in ("o.bam", "o.bai"):
        there, here = (target / name).stat(), (source / name).stat()
        assert (there.st_mtime_ns, there.st_mode) == (here.st_mtime_ns, here.st_mode)


def test_files_without_times_all_get_one(source, target):
    (source / "o.bai").touch()
    (source / "o.bak").write_bytes(os.urandom(5_000_000))
    (source / "o.bam").touch()
    unpack(packed((source, ".")), target, LIMIT)
    assert len({path.stat().st_mtime_ns for path in target.iterdir()}) == 1


def test_the_content_is_heard_without_times(source):
    def heard():
        chunks = []
        packed((source, "."), metadata=True, on_content=chunks.append)
        return b"".join(chunks)

    (source / "a").write_text("one")
    first = heard()
    os.utime(source / "a", (5, 5))
    assert heard() == first
    (source / "a").write_text("two")
    assert heard() != first


@pytest.mark.parametrize("change", ["grow", "shrink", "rewrite"])
def test_a_file_that_changes_while_it_is_read_is_refused(change, source):
    def spoil(chunk):
        if chunk.startswith(b"x"):
            with (source / "a").open("r+b") as file:
                file.truncate({"grow": 700_000, "shrink": 300_000, "rewrite": 600_000}[change])
                file.write(b"y")

    (source / "a").write_bytes(b"x" * 600_000)
    os.utime(source / "a", (5, 5))
    with pytest.raises(ArchiveError, match="changed while it was being packed"):
        packed((source / "a", "a"), on_content=spoil)


def test_a_file_that_grew_after_it_was_listed_is_whole(source, target):
    def grow(chunk):
        if chunk == b"first":
            (source / "b").write_text("short, and then longer")

    (source / "a").write_text("first")
    (source / "b").write_text("short")
    unpack(packed((source, "."), on_content=grow), target, LIMIT)
    assert (target / "b").read_text() == "short, and then longer"


def test_links_to_folders_above_can_be_left_out(source, target):
    (source / "run").mkdir()
    (source / "run/h.root").touch()
    for name, to in (("top", ".."), ("all", "/"), ("self", "self"), ("past", "h.root/x")):
        (source / "run" / name).symlink_to(to)
    unpack(packed((source / "run", "run"), skip_loops=True), target, LIMIT)
    assert sorted(contents(target)) == ["run", "run/h.root"]


def test_a_listing_is_bounded_by_what_it_reads_and_not_only_by_what_it_keeps(source, monkeypatch):
    doubling(source, 10)
    for number in range(100):
        (source / f"10/{number}").symlink_to("nowhere")
    monkeypatch.setattr(globs, "MAX_NAMES", 70_000)
    with pytest.raises(ArchiveTooLarge, match="too many"):
        packed((source / "00", "x"))


def test_a_file_behind_too_many_links_is_not_taken_for_a_broken_one(source):
    for level in range(45):
        (source / str(level)).mkdir()
        (source / f"{level}/next").symlink_to(f"../{level + 1}")
    with pytest.raises(ArchiveError, match="Too many levels"):
        packed((source / "0", "x"))


def test_without_replacing_only_the_same_content_may_be_there(source, target):
    for name, text in (("one", "same"), ("two", "same"), ("longer", "same and more"), ("empty", "")):
        (source / name).write_text(text)
    for name in ("one", "two"):
        unpack(packed((source / name, "a")), target, LIMIT, replace=False)
    for name in ("longer", "empty"):
        with pytest.raises(ArchiveError, match="another input is called a too"):
            unpack(packed((source / name, "a")), target, LIMIT, replace=False)
    assert (target / "a").read_text() == "same"
