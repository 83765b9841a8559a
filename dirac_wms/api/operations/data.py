"""The file catalogue."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, TypedDict

from msgspec import Meta

from dirac_wms.api.operations.arguments import WHOLE_FILE_BYTES, Id, Ids, Name, Sentence
from dirac_wms.api.operations.table import USERS, Context, Effect, Table
from dirac_wms.core.errors import TooLarge, Unavailable
from dirac_wms.core.limits import MB, PAGE_ROWS
from dirac_wms.core.metadata import Metadata
from dirac_wms.core.records import DataRecord, Derivation
from dirac_wms.services.data.catalogue import DataPage
from dirac_wms.services.jobdb.records import Page
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.storage.sandboxes import Upload
from dirac_wms.wire.checksums import Hasher

table = Table()


class ElementRecord(TypedDict):
    Name: str
    Type: str
    Sites: list[str]


@table.add(USERS, Effect.READS)
def list_data(
    c: Context, pattern: Sentence, after: Sentence = "", where: str = "", current: bool = False
) -> DataPage:
    """The files that a name, a folder or a pattern stands for, and whose metadata match `where`."""
    return c.wms.catalogue.records(c.caller, pattern, after, where, c.warnings.append, current)


@table.add(USERS, Effect.READS)
def list_job_data(c: Context, ids: Ids = (), group: Name = "", after: Id = 0) -> Page[DataRecord]:
    """The files that these jobs and their subjobs made."""
    return c.wms.monitoring.data(Selection.parse(c.caller, ids, group), after)


@table.add(USERS, Effect.CHANGES, storage=True)
def put_data(
    c: Context,
    name: Sentence,
    data: bytes,
    element: Name = "",
    overwrite: bool = False,
    metadata: Metadata | None = None,
) -> DataRecord:
    """Stores a small file."""
    with _received(c, data) as upload:
        c.wms.catalogue.check_put(c.caller, name, element, upload.sha256, overwrite)
        return c.wms.catalogue.put(c.caller, name, element, upload, overwrite, metadata)


@table.add(USERS, Effect.CHANGES)
def begin_upload(
    c: Context, upload: Name, target: Sentence, overwrite: bool = False, metadata: Metadata | None = None
) -> None:
    """Opens an upload of files that are to appear together, at a name or in a folder."""
    c.wms.catalogue.begin_upload(c.caller, upload, target, overwrite, metadata)


@table.add(USERS, Effect.CHANGES, storage=True)
def add_to_upload(c: Context, upload: Name, name: Sentence, data: bytes, element: Name = "") -> None:
    """Sends a small file of an upload."""
    with _received(c, data) as file:
        c.wms.catalogue.check_put(c.caller, name, element, file.sha256, False, upload)
        c.wms.catalogue.add_to_upload(c.caller, upload, name, element, file)


@table.add(USERS, Effect.CHANGES)
def renew_upload(c: Context, upload: Name) -> None:
    """Says that the client is still at work, so that patterns go on waiting for the upload."""
    c.wms.catalogue.renew_upload(c.caller, upload)


@table.add(USERS, Effect.CHANGES)
def finish_upload(c: Context, upload: Name, count: Id) -> None:
    """Enters all the files of an upload, if it has `count` of them, or else none."""
    c.wms.catalogue.finish_upload(c.caller, upload, count)


@table.add(USERS, Effect.CHANGES)
def cancel_upload(c: Context, upload: Name) -> None:
    """Discards an upload that isn't finished."""
    c.wms.catalogue.cancel_upload(c.caller, upload)


@table.add(USERS, Effect.READS)
def list_upload(c: Context, upload: Name, after: Sentence = "") -> DataPage:
    """The files of a finished upload."""
    return c.wms.catalogue.upload_records(c.caller, upload, after)


@contextmanager
def _received(c: Context, data: bytes) -> Iterator[Upload]:
    if len(data) > c.wms.settings.max_file_bytes:
        raise TooLarge(f"a file may have at most {c.wms.settings.max_file_gb:g} GB")
    with c.wms.store.begin() as upload:
        upload.write(data)
        yield upload


@table.add(USERS, Effect.READS, storage=True)
def get_data(c: Context, name: Sentence, outdated: bool = False) -> bytes:
    """The whole of a small file, from a replica that has the right checksum."""
    if not outdated:
        c.wms.catalogue.require_current(c.caller, name)
    file = c.wms.catalogue.find(c.caller, name)
    if file.size > WHOLE_FILE_BYTES:
        raise TooLarge(f"{file.name} has {file.size // MB} MB: download it from /api/v1/data")
    for _ in file.replicas:
        data = b""
        for chunk in c.wms.catalogue.read(c.caller, file.name):
            data = (data + chunk)[: file.size + 1]
        if Hasher.like(file.sha256).read([data]).text == file.sha256:
            return data
    raise Unavailable(f"no replica of {file.name} has the right checksum")


@table.add(USERS, Effect.CHANGES, storage=True)
def register_data(
    c: Context,
    name: Sentence,
    element: Name,
    path: Sentence,
    sha256: Name = "",
    metadata: Metadata | None = None,
) -> DataRecord:
    """Enters a file that is already on a storage element."""
    return c.wms.catalogue.register(c.caller, name, element, path, sha256, metadata)


@table.add(USERS, Effect.CHANGES)
def set_metadata(
    c: Context, names: list[Sentence], metadata: Metadata | None = None, unset: tuple[Name, ...] = ()
) -> int:
    """Sets and unsets keys in the metadata of all these files, or of none."""
    return c.wms.catalogue.set_metadata(c.caller, names, metadata, unset)


@table.add(USERS, Effect.CHANGES)
def remove_data(c: Context, names: list[Sentence], element: Name = "") -> int:
    """Removes files, or their replicas on one storage element."""
    return c.wms.catalogue.remove(c.caller, names, element)


@table.add(USERS, Effect.CHANGES)
def remove_gaps(c: Context, pattern: Sentence) -> int:
    """Forgets the names that failed or killed jobs were to write, so that patterns go on without them."""
    return c.wms.catalogue.remove_gaps(c.caller, pattern)


@table.add(USERS, Effect.READS)
def find_derived_data(c: Context, names: Annotated[list[Sentence], Meta(max_length=PAGE_ROWS)]) -> Derivation:
    """The jobs and files that were made from these names and patterns, and which of them are stale."""
    return c.wms.redo.derived(c.caller, names)


@table.add(USERS, Effect.CHANGES)
def redo_data(
    c: Context,
    names: Annotated[list[Sentence], Meta(max_length=PAGE_ROWS)],
    dry_run: bool = False,
    withdraw: bool = False,
) -> Derivation:
    """Redoes the jobs that are stale for these names and patterns, with their merges and later stages."""
    return c.wms.redo.files(c.caller, names, dry_run, withdraw)


@table.add(USERS, Effect.CHANGES)
def replicate_data(c: Context, names: list[Sentence], element: Name) -> int:
    """Asks for copies of files on a storage element."""
    return c.wms.catalogue.replicate(c.caller, names, element)


@table.add(USERS, Effect.READS)
async def list_storage_elements(c: Context) -> list[ElementRecord]:
    """The storage elements, with the sites that the settings put close to each."""
    stores = c.wms.stores
    return [
        {"Name": name, "Type": kind, "Sites": list(stores.sites.get(name, ()))}
        for name, kind in stores.types.items()
    ]
