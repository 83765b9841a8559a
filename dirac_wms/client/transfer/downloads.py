"""Streams catalogue files into a folder. Nothing that the server names can lead outside it."""

import contextlib
import filecmp
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import IO, Literal, cast
from urllib.parse import quote, urlencode

from dirac_wms.client.records import FetchedFile
from dirac_wms.client.session import Session
from dirac_wms.client.transfer.catalogue import USABLE, matching, none_match
from dirac_wms.client.transfer.local_files import checksum, set_aside
from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, Conflict, NotFound, WmsError
from dirac_wms.core.records import DataRecord, outdated_error
from dirac_wms.wire.checksums import Hasher, is_adler32, shown, text_of_record
from dirac_wms.wire.errors import Refused, Unreachable

# What happens to a local file that is in the way and has other content.
_Clash = Literal["refuse", "overwrite", "set aside"]


def get(
    session: Session,
    patterns: Sequence[str],
    folder: str | os.PathLike[str],
    overwrite: bool,
    outdated: bool,
    where: str | None,
) -> list[FetchedFile]:
    targets: dict[Path, DataRecord] = {}
    for pattern in patterns:
        base = _base(logical_names.clean(pattern, patterns=True))
        for file in matching(session, pattern, where, current=not outdated):
            target = _target(folder, base, file)
            if targets.setdefault(target, file)["Name"] != file["Name"]:
                raise BadInput(f"both {targets[target]['Name']} and {file['Name']} would be {target}")
    if where and not targets:
        raise none_match(patterns, where)
    _require_current(() if outdated else targets.values())
    return _fetch_all(session, targets, "overwrite" if overwrite else "refuse")


def read(session: Session, name: str, outdated: bool) -> bytes:
    file = next(matching(session, name), None)
    if file is None or file["Name"] != logical_names.clean(name, patterns=True):
        raise BadInput(
            f"{name} is a folder or a pattern, and only one file can be read: list_data names them"
        )
    _require_current(() if outdated else [file])
    sink = BytesIO()
    _download(
        session, file, sink, lambda done: session.listener.progressed("Downloading", done, file["Size"])
    )
    return sink.getvalue()


def get_whole_names(
    session: Session, files: Iterable[DataRecord], folder: str | os.PathLike[str]
) -> list[FetchedFile]:
    return _fetch_all(session, {_target(folder, "/", file): file for file in files}, "set aside")


def _require_current(files: Iterable[DataRecord]) -> None:
    if old := {file["Name"]: file["OutdatedBy"] for file in files if "OutdatedBy" in file}:
        raise outdated_error(old)


def _base(pattern: str) -> str:
    """What is cut from the names. As with `cp -r`, a folder keeps its own name."""
    return logical_names.folder(logical_names.fixed_start(pattern.rstrip("/")) or "/")


def _target(folder: str | os.PathLike[str], base: str, file: DataRecord) -> Path:
    name = file["Name"]
    parts = name.removeprefix(base).split("/")
    if not name.startswith(base) or not name.isprintable() or not {"", ".", ".."}.isdisjoint(parts):
        raise WmsError(f"the server named {name[:200]!r} as a file under {base}")
    return Path(folder, *parts)


def _fetch_all(session: Session, targets: Mapping[Path, DataRecord], clash: _Clash) -> list[FetchedFile]:
    wanted = {path: file for path, file in targets.items() if not _is_there(session, path, file, clash)}
    done, total = 0, sum(file["Size"] for file in wanted.values())

    def progress(size: int) -> None:
        session.listener.progressed("Downloading", done + size, total)

    for path, file in wanted.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{os.urandom(6).hex()}.part")
        try:
            with draft.open("xb") as sink:
                _download(session, file, sink, progress)
            if not (path.is_file() and _has_arrived(draft, path, file, clash)):
                _publish(session, draft, path, clash)
        finally:
            draft.unlink(missing_ok=True)
        done += file["Size"]
    # The catalogue keeps no times. With one for all, no index is older than its data.
    now_ns = time.time_ns()
    for path in targets if wanted else ():
        with contextlib.suppress(PermissionError):
            os.utime(path, ns=(now_ns, now_ns))
    return [
        {"Name": file["Name"], "Size": file["Size"], **shown(text_of_record(file)), "Path": str(path)}
        for path, file in targets.items()
    ]


def _is_there(session: Session, path: Path, file: DataRecord, clash: _Clash) -> bool:
    """Whether `path` has this content already. Raises Conflict if it has other content that must stay."""
    if not os.path.lexists(path):
        return False
    expected = text_of_record(file)
    if path.is_file() and path.stat().st_size == file["Size"]:
        with path.open("rb") as local:
            if checksum(local, path.name, session.listener, like=expected)[0] == expected:
                # A small edit can leave an Adler-32 as it was, so only the bytes can tell.
                return not is_adler32(expected)
    if clash != "set aside" and path.is_dir():
        raise BadInput(f"{file['Name']} can't be written to {path}, which is a folder")
    if clash == "refuse":
        raise Conflict(f"{path} exists already, with other content")
    return False


def _has_arrived(draft: Path, path: Path, file: DataRecord, clash: _Clash) -> bool:
    """As `_is_there`, for a file with only an Adler-32, once it has been downloaded to `draft`."""
    if not is_adler32(text_of_record(file)):
        return False
    is_same = filecmp.cmp(draft, path, shallow=False)
    if not is_same and clash == "refuse":
        raise Conflict(f"{path} exists already, with other content")
    return is_same


def _publish(session: Session, draft: Path, path: Path, clash: _Clash) -> None:
    if clash == "set aside" and os.path.lexists(path):
        set_aside(path, session.listener)
    if clash == "overwrite":
        draft.replace(path)
        return
    try:
        # Unlike a rename, this fails if the file has appeared during the download.
        os.link(draft, path)
    except OSError:
        if os.path.lexists(path):
            raise Conflict(f"{path} exists already, having appeared during the download") from None
        # Some file systems have no hard links.
        draft.rename(path)


def _download(session: Session, file: DataRecord, sink: IO[bytes], progress: Callable[[int], None]) -> None:
    """Tries every replica before it waits for one that is out of reach."""
    replicas = sorted(file["Replicas"], key=lambda replica: replica["State"] != "good")
    elements = [replica["Element"] for replica in replicas if replica["State"] in USABLE]
    problems: dict[str, str] = {}

    def attempt() -> None:
        outage = None
        for element in list(elements):
            # Its record has been judged, and its checksum keeps to that.
            query = urlencode({"name": file["Name"], "outdated": 1, "element": element}, quote_via=quote)
            checked = _CheckedSink(sink, file)
            try:
                connection.download(f"/api/v1/data?{query}", cast("IO[bytes]", checked), progress=progress)
                checked.finish()
            except Unreachable as error:
                outage, problems[element] = error, str(error)
            except (_Damaged, Refused) as error:
                if isinstance(error, Refused) and error.code != NotFound.code:
                    raise
                elements.remove(element)
                problems[element] = str(error)
            else:
                problems.pop(element, None)
                return
        causes = "".join(f"; on {element}: {problem}" for element, problem in problems.items())
        raise outage or NotFound(f"{file['Name']} has no good replica{causes}")

    with session.connection_for(file["Size"]) as connection:
        session.repeat(attempt)
    for element, problem in problems.items():
        session.listener.warned(f"passed over the replica of {file['Name']} on {element}: {problem}")


class _Damaged(Exception):
    pass


class _CheckedSink:
    """Rewrites `sink` from its start, and takes no more than the catalogue says the file has."""

    def __init__(self, sink: IO[bytes], file: DataRecord) -> None:
        sink.seek(0)
        sink.truncate()
        self._sink = sink
        self._file = file
        self._hasher = Hasher.like(text_of_record(file))

    def write(self, chunk: bytes) -> None:
        if self._sink.tell() + len(chunk) > self._file["Size"]:
            raise _Damaged("it is too long, so its checksum is wrong")
        self._hasher.update(chunk)
        self._sink.write(chunk)

    def finish(self) -> None:
        if self._hasher.text != text_of_record(self._file):
            raise _Damaged("its checksum is wrong")
