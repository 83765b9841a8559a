"""The settings that a state folder keeps: those of its running server, and those from a restore."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import yaml

from dirac_wms.core.settings import parse_settings
from dirac_wms.server.state import write_private
from dirac_wms.services.common.settings import ServerSettings

log = logging.getLogger(__name__)

IN_FORCE = "in-force.yaml"
RESTORED = "restored.yaml"


def restored_config(state: Path) -> Path | None:
    """What stands in for `--config`."""
    return state / RESTORED if (state / RESTORED).exists() else None


def as_yaml(settings: ServerSettings) -> bytes:
    """Only what differs from the defaults, so that a later release can change those."""
    plain, defaults = (msgspec.json.decode(msgspec.json.encode(one)) for one in (settings, ServerSettings()))
    changed = {name: value for name, value in plain.items() if value != defaults[name]}
    return yaml.safe_dump(changed, sort_keys=False).encode()


def save_in_force(state: Path, settings: ServerSettings) -> None:
    """For backups, which can't see the server's command line."""
    text = b"# What the server last started with. Changing this file changes nothing.\n"
    text += as_yaml(with_files(settings, lambda path: str(Path(path).expanduser().absolute())))
    path = state / IN_FORCE
    try:
        if not path.exists() or path.read_bytes() != text:
            write_private(path, text)
    except OSError as error:
        log.warning("%s can't be written, so backups lack the present settings: %s", path, error.strerror)


def in_force(state: Path) -> ServerSettings | None:
    path = state / IN_FORCE
    return parse_settings(ServerSettings, path.read_bytes(), str(path)) if path.exists() else None


def with_files(settings: ServerSettings, change: Callable[[str], str]) -> ServerSettings:
    """Passes the path of each file that a setting names, at any depth, through `change`."""

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, msgspec.Struct):
            fields = {key: visit(key, getattr(value, key)) for key in value.__struct_fields__}
            return msgspec.structs.replace(value, **fields)
        if isinstance(value, tuple):
            return tuple(visit(name, item) for item in value)
        is_path = isinstance(value, str) and value and (name.endswith("_file") or name.startswith("tls_"))
        return change(value) if is_path else value

    changed: ServerSettings = visit("", settings)
    return changed
