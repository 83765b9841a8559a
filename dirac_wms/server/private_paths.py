"""Where a server keeps secrets and users' files. Pilots cover these, should a worker see them."""

import os
import threading
from collections.abc import Iterable
from pathlib import Path

from sqlalchemy import URL

from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data.replicas import MANAGED
from dirac_wms.storage.element import SERVER, StorageElement
from dirac_wms.storage.folder import FolderElement
from dirac_wms.storage.sandboxes import REMOTE_FOLDER


def private_paths(state: Path, config: Path | None, settings: ServerSettings, *databases: URL) -> list[str]:
    paths = [
        state,
        settings.shared_path(state),
        settings.sandbox_path(state),
        config,
        settings.credential_key_file,
        settings.tls_key,
        settings.jabber.password_file if settings.jabber else "",
    ]
    for element in settings.storage_elements:
        paths += [
            element.credentials_file,
            element.token_file,
            element.certificate_file,
            element.url if element.type == "folder" else "",
        ]
    for url in databases:
        if url.get_backend_name() == "sqlite":
            paths += [f"{url.database}{suffix}" for suffix in ("", "-wal", "-shm")]
    found = {Path(os.path.realpath(os.path.expanduser(path))) for path in paths if path}
    return sorted(str(path) for path in found if found.isdisjoint(path.parents))


def close_older_files(elements: Iterable[StorageElement]) -> None:
    """Closes the folders that hold all that servers and pilots have written, as with an open umask.

    What else lies on an element keeps its mode. Each gets a thread, since its file system may hang.
    """

    def close(element: FolderElement) -> None:
        for pattern in (["*", "user", "*", MANAGED], [REMOTE_FOLDER]):
            element.close_folders(pattern)

    for element in elements:
        if isinstance(element, FolderElement) and element.name != SERVER:
            threading.Thread(target=close, args=[element], name="private paths", daemon=True).start()
