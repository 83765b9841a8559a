"""The file catalogue."""

import hashlib
from typing import TypedDict

from dirac_wms.api.operations.arguments import WHOLE_FILE_BYTES, Id, Ids, Name, Sentence
from dirac_wms.api.table import USERS, Context, Table
from dirac_wms.core.errors import TooLarge, Unavailable
from dirac_wms.core.limits import MB
from dirac_wms.services.catalogue import DataPage, DataRecord
from dirac_wms.services.records import Page
from dirac_wms.services.selection import Selection

table = Table()


class ElementRecord(TypedDict):
    Name: str
    Type: str
    Sites: list[str]


@table.add(USERS)
def list_data(c: Context, pattern: Sentence, after: Sentence = "") -> DataPage:
    """The files that a name, a folder or a pattern stands for."""
    return c.wms.catalogue.records(c.caller, pattern, after)


@table.add(USERS)
def list_job_data(c: Context, ids: Ids = (), group: Name = "", after: Id = 0) -> Page[DataRecord]:
    """The files that these jobs and their subjobs made."""
    return c.wms.monitoring.data(Selection.parse(c.caller, ids, group), after)


@table.add(USERS, storage=True)
def put_data(
    c: Context, name: Sentence, data: bytes, element: Name = "", overwrite: bool = False
) -> DataRecord:
    """Stores a small file."""
    if len(data) > c.wms.settings.max_file_bytes:
        raise TooLarge(f"a file may have at most {c.wms.settings.max_file_gb:g} GB")
    with c.wms.store.begin() as upload:
        upload.write(data)
        c.wms.catalogue.check_put(c.caller, name, element, upload.sha256, overwrite)
        return c.wms.catalogue.put(c.caller, name, element, upload, overwrite)


@table.add(USERS, storage=True)
def get_data(c: Context, name: Sentence) -> bytes:
    """The whole of a small file, from a replica that has the right checksum."""
    file = c.wms.catalogue.find(c.caller, name)
    if file.size > WHOLE_FILE_BYTES:
        raise TooLarge(f"{file.name} has {file.size // MB} MB: download it from /api/v1/data")
    for _ in file.replicas:
        data = b""
        for chunk in c.wms.catalogue.read(c.caller, file.name):
            data = (data + chunk)[: file.size + 1]
        if hashlib.sha256(data).hexdigest() == file.sha256:
            return data
    raise Unavailable(f"no replica of {file.name} has the right checksum")


@table.add(USERS, storage=True)
def register_data(c: Context, name: Sentence, element: Name, path: Sentence, sha256: Name = "") -> DataRecord:
    """Enters a file that is already on a storage element."""
    return c.wms.catalogue.register(c.caller, name, element, path, sha256)


@table.add(USERS)
def remove_data(c: Context, names: list[Sentence], element: Name = "") -> int:
    """Removes files, or their replicas on one storage element."""
    return c.wms.catalogue.remove(c.caller, names, element)


@table.add(USERS)
def replicate_data(c: Context, names: list[Sentence], element: Name) -> int:
    """Asks for copies of files on a storage element."""
    return c.wms.catalogue.replicate(c.caller, names, element)


@table.add(USERS)
async def list_storage_elements(c: Context) -> list[ElementRecord]:
    """The storage elements, with the sites that the settings put close to each."""
    stores = c.wms.stores
    return [
        {"Name": name, "Type": kind, "Sites": list(stores.sites.get(name, ()))}
        for name, kind in stores.types.items()
    ]
