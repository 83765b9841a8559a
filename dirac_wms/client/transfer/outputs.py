"""Writes jobs' output and receipts to folders. Nothing that the server names can lead outside them."""

import binascii
import filecmp
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import IO, Any

from dirac_wms.client.records import JobOutput
from dirac_wms.client.session import Session
from dirac_wms.client.transfer.local_files import set_aside
from dirac_wms.core.campaigns.receipts import NAME, Receipt, free_name
from dirac_wms.core.errors import NotFound, WmsError
from dirac_wms.core.limits import PAGE_ROWS, SANDBOX_BYTES
from dirac_wms.core.text import plural
from dirac_wms.wire.errors import ArchiveError, WireError
from dirac_wms.wire.sandbox import Chooser, unpack

_NAMED = 5


# A job's id, or its parent's and then its own. A value or a node's name may stand for that, or before it.
_FOLDER = re.compile(r"[0-9]{1,20}|([0-9]{1,20})/(?!\.+(?:/|\Z))[^/\0]{1,255}(?:/[0-9]{1,20})?")
_LOG_NAMES = {"stdout": "std.out", "stderr": "std.err"}
# Deflate shrinks nothing by more than this, so an archive's size bounds its content.
_MAX_COMPRESSION = 1032


def write_receipt(session: Session, parent: int, merge_attempt: int, folder: Path) -> str:
    """Returns the file's name, which is never an output's. The listener is warned of what isn't whole."""
    name = free_name(lambda name: os.path.lexists(folder / name))
    receipt = Receipt(
        parent, merge_attempt, lambda after: session.call("getJobReceipt", id=parent, after=after)
    )
    with (folder / name).open("x", encoding="ascii") as sink:
        for text in receipt.text():
            sink.write(text)
            session.listener.progressed(f"Writing job {parent}'s receipt", receipt.subjobs, 0)
    if name != NAME:
        session.listener.warned(f"job {parent} has an output called {NAME}, so its receipt is {name}")
    for note in _notes(receipt):
        session.listener.warned(f"job {parent}'s {note}; {name} has the details")
    return name


def _notes(receipt: Receipt) -> Iterator[str]:
    """Whatever makes the result less than that of one job."""
    files = receipt.summary.get("Files", {})
    packed = [(name, file) for name, file in files.items() if file["Method"] == "parts"]
    for name, file in packed[:_NAMED]:
        yield f"{name} is not merged, since {file['Reason']}: its parts are in {file['Path']}"
    if len(packed) > _NAMED:
        yield f"merge left {plural(len(packed) - _NAMED, 'more file')} in parts"
    if objects := [f"{each} in {name}" for name, file in files.items() for each in file.get("NotAdded", ())]:
        yield f"merge left a cycle for each part of {_named(objects)}, which hadd can't add"
    if left := receipt.summary.get("InCatalogue"):
        yield f"OutputData ({_named(left)}) is not merged: its parts are in the catalogue"
    if receipt.gaps["JobIDs"]:
        yield f"merge lacks {_gaps(receipt)}"
    if receipt.empty:
        yield f"merge had no file from {_share(receipt.empty, receipt)}"
    givers = receipt.subjobs - receipt.gaps["Subjobs"] - len(receipt.empty)
    if fewer := [name for name, file in files.items() if sum(b - a + 1 for a, b in file["Subjobs"]) < givers]:
        yield f"merge had {_named(fewer)} from only some of the subjobs"


def _named(items: Sequence[object]) -> str:
    return ", ".join(map(str, items[:_NAMED])) + " and more" * (len(items) > _NAMED)


def _share(ids: Sequence[int], receipt: Receipt) -> str:
    return f"{len(ids):,} of {receipt.subjobs:,} subjobs ({_named(ids)})"


def _gaps(receipt: Receipt) -> str:
    amounts = ((receipt.gaps["Events"], "event"), (receipt.gaps["Files"], "input file"))
    lost = "".join(f", with {plural(count, noun)}" for count, noun in amounts if count)
    return _share(receipt.gaps["JobIDs"], receipt) + lost


def fetch_outputs(
    session: Session, params: Mapping[str, object], folder: str | os.PathLike[str]
) -> list[JobOutput]:
    """What has been written is marked as fetched, also if a later job's output fails."""
    written: list[Mapping[str, object]] = []
    try:
        return write_outputs(session, params, folder, written)
    finally:
        mark_fetched(session, written)


def fetch_mark(item: Mapping[str, Any], kinds: Iterable[str]) -> Mapping[str, object]:
    return {"JobID": item["JobID"], "Attempt": item["Attempt"], "Kinds": list(kinds)}


def mark_fetched(session: Session, marks: Sequence[Mapping[str, object]]) -> None:
    """If the server doesn't hear of it, it only keeps the output for longer. So it isn't waited for."""
    with suppress(WmsError, WireError):
        for start in range(0, len(marks), PAGE_ROWS):
            session.connection.call("markFetched", {"files": marks[start : start + PAGE_ROWS]})


def write_outputs(
    session: Session,
    params: Mapping[str, object],
    folder: str | os.PathLike[str],
    written: list[Mapping[str, object]],
) -> list[JobOutput]:
    """Adds to `written` what `mark_fetched` takes."""
    fetched: list[JobOutput] = []
    deleted = 0
    for item in session.pages("getJobOutputs", params):
        place = _FOLDER.fullmatch(item["Folder"])
        if not place:
            raise WmsError(f"the server named {item['Folder'][:100]!r} as a job's folder")
        target = Path(folder, item["Folder"])
        has_output = item["Files"] or item["Receipt"]
        receipt = _write_job(session, item, target) if has_output else None
        deleted += bool(item.get("Deleted"))
        if item["Receipt"] or any(file["size"] for file in item["Files"]):
            written.append(fetch_mark(item, (file["kind"] for file in item["Files"])))
        fetched.append(
            JobOutput(
                JobID=item["JobID"],
                ParentID=int(place[1]) if place[1] else item["Receipt"] or None,
                Status=item["Status"],
                Attempt=item["Attempt"],
                Folder=str(target) if has_output else None,
                Receipt=receipt and str(target / receipt),
            )
        )
        session.listener.progressed("Fetching output", len(fetched), 0)
    if deleted and deleted == len(fetched):
        raise NotFound("these jobs are archived, and their output and logs are no longer kept")
    if deleted:
        session.listener.warned(f"the output of {deleted:,} of these jobs is no longer kept")
    return fetched


def _write_job(session: Session, item: Mapping[str, Any], target: Path) -> str | None:
    """Returns the name of the receipt, if the output is a merged one."""
    draft = target.with_name(f".{target.name}.{os.urandom(6).hex()}.part")
    draft.mkdir(parents=True)
    try:
        # The archive goes first, so that the logs win over files of the same name in it.
        for file in sorted(item["Files"], key=lambda file: file["kind"] != "output"):
            if file["kind"] == "output":
                unpack_output(session, item, file, draft)
            elif file["kind"] in _LOG_NAMES:
                with _open_log(draft, file["name"], _LOG_NAMES[file["kind"]]) as sink:
                    copy_file(session, item, file, sink)
        receipt = write_receipt(session, item["Receipt"], item["Attempt"], draft) if item["Receipt"] else None
        if os.path.lexists(target):
            if _same_content(draft, target, beside_subjobs=bool(receipt)):
                return receipt
            if target.is_symlink() or not target.is_dir() or any(target.iterdir()):
                set_aside(target, session.listener)
        draft.rename(target)
        return receipt
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def unpack_output(
    session: Session,
    item: Mapping[str, Any],
    file: Mapping[str, Any],
    draft: Path,
    choose: Chooser = lambda name, _: name,
) -> None:
    # A large archive goes beside its content, as the temporary folder is often small or in memory.
    with tempfile.TemporaryFile(dir=draft) if file["data"] is None else BytesIO() as archive:
        copy_file(session, item, file, archive)
        archive.seek(0)
        try:
            unpack(archive, draft, max(SANDBOX_BYTES, file["size"] * _MAX_COMPRESSION), choose)
        except ArchiveError as error:
            raise WmsError(f"job {item['JobID']}'s output can't be unpacked: {error}") from None


@contextmanager
def _open_log(draft: Path, name: str, default: str) -> Iterator[IO[bytes]]:
    """The log under its own name where that is a place inside `draft`, which holds no links."""
    written = PurePosixPath(name)
    if written.is_absolute() or ".." in written.parts:
        written = PurePosixPath(written.name if written.name != ".." else default)
    try:
        (draft / written).parent.mkdir(parents=True, exist_ok=True)
        sink = (draft / written).open("w+b")
    except (OSError, ValueError):
        sink = (draft / default).open("w+b")
    with sink:
        yield sink


def copy_file(session: Session, item: Mapping[str, Any], file: Mapping[str, Any], sink: IO[bytes]) -> None:
    job, kind = int(item["JobID"]), file["kind"]

    def download() -> None:
        sink.seek(0)
        sink.truncate()
        session.connection.download(
            f"/api/v1/jobs/{job}/files/{kind}?attempt={int(item['Attempt'])}&mark=0",
            sink,
            progress=lambda done: session.listener.progressed(f"Downloading job {job}", done, file["size"]),
        )

    if file["data"] is None:
        session.repeat(download)
    else:
        sink.write(binascii.a2b_base64(file["data"]))
    sink.seek(0)
    digest = hashlib.sha256()
    while chunk := sink.read(256 * 1024):
        digest.update(chunk)
    if digest.hexdigest() != file["sha256"]:
        raise WmsError(f"job {job}'s {kind} arrived damaged: its SHA-256 isn't the one that was recorded")


def _same_content(new: Path, old: Path, beside_subjobs: bool = False) -> bool:
    if not (new.is_dir() and old.is_dir()):
        return new.is_file() and old.is_file() and filecmp.cmp(new, old, shallow=False)
    names = set(os.listdir(new))
    old_names = {name for name in os.listdir(old) if name in names or not (beside_subjobs and name.isdigit())}
    return names == old_names and all(_same_content(new / name, old / name) for name in names)
