"""Reads the description of a set of pilots' files, and publishes it."""

import base64
import codecs
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from dirac_wms.core.errors import BadInput, TooLarge, WmsError
from dirac_wms.core.limits import MB
from dirac_wms.core.secrets_in_files import refuse_packed_secrets
from dirac_wms.core.settings import MAX_BYTES, parse_settings
from dirac_wms.wire.errors import Refused
from dirac_wms.wire.messages import Attribute
from dirac_wms.wire.startup import FILE_BYTES, FILES_IN_A_SET, Kind, unpacked_name

DESCRIPTION = "files.yaml"


class _Entry(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    path: str
    kind: Kind = "regular"
    name: str = ""  # the path's last part, if empty
    attribute: str = ""


class _Description(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    files: list[_Entry] = []
    attributes: dict[str, Attribute] = {}
    expressions: dict[str, str] = {}


@dataclass(frozen=True)
class FileSet:
    """With no arguments it is empty, and publishing that removes a set."""

    description: _Description = field(default_factory=_Description)
    contents: tuple[bytes, ...] = ()

    @classmethod
    def read(cls, path: Path) -> "FileSet":
        """From a YAML file, a folder with a files.yaml, or a folder whose files speak for themselves."""
        if path.is_dir() and not (path / DESCRIPTION).exists():
            folder, description = path, _describe(path)
        else:
            path = path / DESCRIPTION if path.is_dir() else path
            folder, description = path.parent, parse_settings(_Description, _read(path, MAX_BYTES), str(path))
        if len(description.files) > FILES_IN_A_SET:
            raise TooLarge(f"{path}: a set may have at most {FILES_IN_A_SET} files")
        if description == _Description():
            raise BadInput(f"{path} has no file and no attribute")
        return cls(description, tuple(_content(folder, entry) for entry in description.files))

    def publish(self, call: Callable[[str, Mapping[str, object]], Any], site: str) -> str:
        """Sends what the present sets lack. Returns the hash of the new manifest. It is safe to repeat."""
        known = {file["SHA256"] for each in call("listPilotFiles", {"site": site}) for file in each["Files"]}
        files = []
        for entry, data in zip(self.description.files, self.contents, strict=True):
            if (sha256 := hashlib.sha256(data).hexdigest()) not in known:
                refuse_packed_secrets(data, entry.path)
                try:
                    call("putPilotFile", {"data": base64.b64encode(data).decode()})
                except (WmsError, Refused) as error:
                    if error.code != BadInput.code:
                        raise
                    raise BadInput(f"{entry.path} is refused: {error}") from None
            name = entry.name or Path(entry.path).name
            files.append({"name": name, "kind": entry.kind, "sha256": sha256, "attribute": entry.attribute})
        values = {"attributes": self.description.attributes, "expressions": self.description.expressions}
        return str(call("publishPilotFiles", {"site": site, "files": files, **values}))


def _describe(folder: Path) -> _Description:
    """In the order of their names, with what editors leave behind left out."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.name[0] != "." and path.name[-1] != "~")
        return _Description(files=[_Entry(path=path.name, kind=_kind(path)) for path in paths])
    except OSError as error:
        raise BadInput(f"can't read {error.filename}: {error.strerror}") from None


def _kind(path: Path) -> Kind:
    if ".wrapper" in path.name.lower():
        return "wrapper"
    if not unpacked_name(path.name).startswith(path.name):
        return "untar"
    return "exec" if path.stat().st_mode & 0o100 or path.suffix.lower() == ".sh" else "regular"


def _content(folder: Path, entry: _Entry) -> bytes:
    data = _read(folder / entry.path, FILE_BYTES)
    if entry.kind in ("exec", "wrapper") and b"\0" not in data:
        # A script that was saved on Windows would fail on every worker.
        return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    return data


def _read(path: Path, most: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is not a file: pack a folder with tar, and list that as `untar`")
        with path.open("rb") as file:
            data = file.read(most + 1)
    except (OSError, ValueError) as error:
        raise BadInput(f"can't read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > most:
        raise TooLarge(f"{path} is larger than {most // MB} MB")
    return data
