"""Makes the storage elements that the settings describe."""

import importlib.util
import re
from collections.abc import Sequence
from pathlib import Path

from dirac_wms.core.errors import BadInput
from dirac_wms.storage.element import SERVER, ElementSettings, StorageElement, misconfigured
from dirac_wms.storage.folder import FolderElement
from dirac_wms.storage.gridftp import GridFtpElement
from dirac_wms.storage.xrootd import XRootDElement
from dirac_wms.wire.privacy import make_private_folder

_HOST = r"(\[[0-9A-Fa-f:]+\]|[A-Za-z0-9._-]+)(:\d{1,5})?"
# For each type, what its URL must match and an example.
_URLS = {
    "folder": (r"/[^\0]*", "/a/folder"),
    "s3": (r"s3://[A-Za-z0-9._-]+(/.*)?", "s3://bucket/prefix"),
    "xrootd": (rf"x?roots?://{_HOST}//[^?\0]*", "root://host//path"),
    "gridftp": (rf"gsiftp://{_HOST}/[^\0]*", "gsiftp://host/path"),
    "webdav": (rf"(https|davs)://{_HOST}(/[^?\0]*)?", "https://host/path or davs://host/path"),
}


def open_elements(settings: Sequence[ElementSettings], own_folder: Path) -> dict[str, StorageElement]:
    """The elements by name, SERVER first. It makes `own_folder` and contacts nobody.

    Wrong settings raise BadInput, and so does a library or program that a configured type lacks.
    """
    elements: dict[str, StorageElement] = {SERVER: FolderElement(SERVER, own_folder)}
    for one in settings:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}", one.name):
            raise BadInput(
                f"{one.name[:100]!r} can't name a storage element: "
                "use up to 64 letters, digits and `._:-`, starting with a letter or digit"
            )
        if one.name.lower() == SERVER:
            raise misconfigured(one, "that name is reserved for the server's own store")
        if one.name in elements:
            raise misconfigured(one, "that name is used twice")
        elements[one.name] = _open(one)
    try:
        make_private_folder(own_folder)
    except OSError as error:
        raise BadInput(f"can't make the server's own store {own_folder}: {error.strerror}") from None
    return elements


def _open(settings: ElementSettings) -> StorageElement:
    pattern, example = _URLS[settings.type]
    if not re.fullmatch(pattern, settings.url):
        # The URL isn't repeated, since a wrong one may hold a password or a token.
        raise misconfigured(settings, f"its type is {settings.type}, so its url must look like {example}")
    if settings.type == "s3":
        _require_extra(settings, "s3fs")
        from dirac_wms.storage.s3 import S3Element

        return S3Element(settings)
    if settings.type == "xrootd":
        _require_extra(settings, "XRootD")
        return XRootDElement(settings)
    if settings.type == "gridftp":
        return GridFtpElement(settings)
    if settings.type == "webdav":
        from dirac_wms.storage.webdav import WebDavElement

        return WebDavElement(settings)
    return FolderElement(settings.name, Path(settings.url))


def _require_extra(settings: ElementSettings, module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise misconfigured(settings, f"{module} is not installed: pip install 'dirac-wms[{settings.type}]'")
