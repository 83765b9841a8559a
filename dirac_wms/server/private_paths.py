"""Where a server keeps secrets and users' files. Pilots cover these, should a worker see them."""

import os
from pathlib import Path

from sqlalchemy import URL

from dirac_wms.services.settings import ServerSettings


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
            element.url if element.type == "folder" else "",
        ]
    for url in databases:
        if url.get_backend_name() == "sqlite":
            paths += [f"{url.database}{suffix}" for suffix in ("", "-wal", "-shm")]
    found = {Path(os.path.realpath(os.path.expanduser(path))) for path in paths if path}
    return sorted(str(path) for path in found if found.isdisjoint(path.parents))
