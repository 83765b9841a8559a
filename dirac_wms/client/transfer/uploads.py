"""Streams local files into the catalogue."""

import os
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import IO, cast
from urllib.parse import quote, urlencode

from dirac_wms.client.session import Session
from dirac_wms.client.transfer.local_files import checksum
from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, NotFound, TooLarge, WmsError
from dirac_wms.core.limits import CAMPAIGN_FILES, UPLOAD_METADATA_VALUES, UPLOAD_SILENCE_SECONDS
from dirac_wms.core.metadata import Metadata
from dirac_wms.core.records import DataRecord
from dirac_wms.wire.errors import WireError


def put(
    session: Session,
    paths: Sequence[str | os.PathLike[str]],
    name: str,
    element: str,
    overwrite: bool,
    metadata: Metadata,
) -> list[DataRecord]:
    """Every path and name is checked before anything is sent, and the files appear together or not at all."""
    sources = _sources([Path(path) for path in paths], name)
    if len(sources) * len(metadata) > UPLOAD_METADATA_VALUES:
        raise TooLarge(
            f"an upload's files may have at most {UPLOAD_METADATA_VALUES:,} metadata values in all"
        )
    sizes = [path.stat().st_size for path in sources.values()]
    done, total = 0, sum(sizes)
    target = logical_names.shared_folder(sources) if len(sources) > 1 else min(sources)
    with _open_upload(session, target, overwrite, metadata) as upload_id:
        for (target, path), size in zip(sources.items(), sizes, strict=True):
            with path.open("rb") as file:
                _upload(session, file, path.name, _query(target, element, overwrite, upload_id), done, total)
            done += size
        session.call("finishUpload", upload=upload_id, count=len(sources))
    stored = {file["Name"]: file for file in session.pages("listUpload", {"upload": upload_id}, start="")}
    return [stored[target] for target in sources if target in stored]


@contextmanager
def _open_upload(session: Session, target: str, overwrite: bool, metadata: Metadata) -> Iterator[str]:
    """Gives its id. One file can take hours, so a thread tells the server that this process is alive."""
    upload_id, is_over = os.urandom(16).hex(), threading.Event()

    def tell(operation: str) -> None:
        # Only once: the server gives up a silent upload by itself.
        with suppress(WmsError, WireError):
            session.connection.call(operation, {"upload": upload_id})

    def renew() -> None:
        while not is_over.wait(UPLOAD_SILENCE_SECONDS / 4):
            tell("renewUpload")

    session.call("beginUpload", upload=upload_id, target=target, overwrite=overwrite, metadata=metadata)
    threading.Thread(target=renew, name="upload", daemon=True).start()
    try:
        yield upload_id
    except BaseException:
        # An interrupt may have left it in the middle of a request.
        session.connection.close()
        tell("cancelUpload")
        raise
    finally:
        is_over.set()


def put_bytes(
    session: Session, data: bytes, name: str, element: str, overwrite: bool, metadata: Metadata
) -> DataRecord:
    if name.endswith("/"):
        raise BadInput(f"{name} is a folder, and bytes need a file's whole name")
    name = logical_names.clean_new(name)
    if not metadata:
        return _upload(session, BytesIO(data), name, _query(name, element, overwrite), 0, len(data))
    # It may be too long for a URL.
    with _open_upload(session, name, overwrite, metadata) as upload_id:
        _upload(session, BytesIO(data), name, _query(name, element, overwrite, upload_id), 0, len(data))
        session.call("finishUpload", upload=upload_id, count=1)
    for record in session.call("listUpload", upload=upload_id)["items"]:
        return cast(DataRecord, record)
    raise NotFound(f"{name} was removed as soon as it was stored")


def _query(name: str, element: str, overwrite: bool, upload_id: str = "") -> str:
    options = {"name": name, "element": element, "overwrite": "1" * overwrite, "upload": upload_id}
    return urlencode(
        {key: value for key, value in options.items() if value}, quote_via=quote, errors="replace"
    )


def _sources(paths: Sequence[Path], name: str) -> dict[str, Path]:
    """Local files by the logical names that they get."""
    into_folder = name.endswith("/")
    if len(paths) > 1 and not into_folder:
        raise BadInput(f"several files can't all be {name}: end it with / to make it their folder")
    sources: dict[str, Path] = {}
    for path in paths:
        top = name + os.path.basename(os.path.abspath(path)) if into_folder else name
        for file in _files(path):
            target = logical_names.clean_new(top if file == path else f"{top}/{file.relative_to(path)}")
            if not sources.setdefault(target, file).samefile(file):
                raise BadInput(f"both {sources[target]} and {file} would be {target}")
    if len(sources) > CAMPAIGN_FILES:
        raise TooLarge(f"one upload may have at most {CAMPAIGN_FILES:,} files, and this has {len(sources):,}")
    if not sources:
        raise BadInput("there is no file to store: the catalogue has no empty folders")
    return sources


def _files(top: Path) -> Iterator[Path]:
    waiting = [top]
    while waiting:
        path = waiting.pop()
        mode = path.stat().st_mode
        if stat.S_ISREG(mode):
            if not os.access(path, os.R_OK):
                raise BadInput(f"you aren't allowed to read {path}")
            yield path
        elif not stat.S_ISDIR(mode):
            raise BadInput(f"{path} is a pipe or a device, and only files and folders can be stored")
        elif path is not top and path.is_symlink():
            raise BadInput(f"{path} is a link to a folder, which is followed only if you name it")
        else:
            waiting += sorted(path.iterdir(), reverse=True)


def _upload(session: Session, file: IO[bytes], label: str, query: str, done: int, total: int) -> DataRecord:
    sha256, size = checksum(file, label, session.listener)
    with session.connection_for(size) as connection:
        record = session.repeat(
            lambda: connection.upload(
                f"/api/v1/data/{sha256}?{query}",
                file,
                size,
                progress=lambda sent: session.listener.progressed("Uploading", done + sent, total),
            )
        )
    return cast(DataRecord, record)
