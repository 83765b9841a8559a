"""The storage elements by name, and files' verified way out of them."""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import cached_property
from typing import BinaryIO

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.core.settings import unknown_name
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.storage.element import SERVER, StorageElement
from dirac_wms.wire.checksums import Hasher

_CHUNK_BYTES = 1024 * 1024


class Stores:
    def __init__(self, elements: Mapping[str, StorageElement], settings: ServerSettings) -> None:
        self._elements = elements
        self._ignore_placement = settings.ignore_placement
        self.types = {SERVER: "server"} | {
            element.name: element.type for element in settings.storage_elements
        }
        self.sites = {element.name: element.sites for element in settings.storage_elements}

    @cached_property
    def origins(self) -> list[str]:
        """Where pilots' own HTTP transfers go."""
        return sorted({element.origin() for element in self._elements.values()} - {""})

    def check(self, name: str) -> str:
        """For a name that a user gave."""
        if name not in self._elements:
            raise BadInput(unknown_name("storage element", name, self._elements))
        return name

    def for_output(self, output_se: Sequence[str]) -> list[str]:
        """Where OutputData may go, in order. OutputSE is placement, and so may be ignored."""
        return [SERVER] if self._ignore_placement or not output_se else list(map(self.check, output_se))

    def __getitem__(self, name: str) -> StorageElement:
        """For a name that was stored, and so is only missing while the settings are wrong."""
        if name not in self._elements:
            raise Unavailable(f"the storage element {name} is no longer in the server's settings")
        return self._elements[name]

    def __contains__(self, name: str) -> bool:
        return name in self._elements

    def close_to(self, site: str) -> list[str]:
        return [name for name, sites in self.sites.items() if site in sites]


def read_through(file: BinaryIO, expected: str, if_wrong: Callable[[], None]) -> Generator[bytes, None, None]:
    """The file's chunks. With another checksum `if_wrong` is called before the last one, and may raise."""
    hasher = Hasher.like(expected)
    with file:
        chunk = file.read(_CHUNK_BYTES)
        while True:
            hasher.update(chunk)
            if not (following := file.read(_CHUNK_BYTES) if chunk else b""):
                break
            yield chunk
            chunk = following
    if hasher.text != expected:
        if_wrong()
    yield chunk


def measure(file: BinaryIO, hasher: Hasher) -> Hasher:
    """Reads it to its end, and closes it."""
    with file:
        return hasher.read(iter(lambda: file.read(_CHUNK_BYTES), b""))


def has_checksum(file: BinaryIO, expected: str) -> bool:
    """Reads it to its end, and closes it."""
    return measure(file, Hasher.like(expected)).text == expected
