"""What a pilot is told when it starts. It holds a token, so it travels in a private file."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dirac_wms.wire.relay import RelayAccess
from dirac_wms.wire.shared import FileSystem

# A pilot that is told to leave has stopped working after this long, whatever its payloads and the server do.
LEAVE_WITHIN_SECONDS = 8.0
# But so much later if a payload can save a checkpoint. Most batch systems kill 30 s after their TERM.
LEAVE_LATER_SECONDS = 20.0
# LSF sends USR2 at a job's time limit.
LEAVING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2)


class PilotConfig(NamedTuple):
    url: str
    token: str
    site: str
    # The pilot makes this folder and removes it. A relative one is under the node's TMPDIR.
    scratch: str
    fingerprint: str = ""
    # None is whatever the node has.
    cores: int | None = None
    memory_mb: int | None = None
    disk_mb: int | None = None
    gpus: int | None = None
    # Those amounts are what a batch job asked for, and it offers no more of them than it was granted.
    in_batch: bool = False
    platform: str = ""
    lifetime_seconds: float = 0  # 0 is no limit
    max_idle_seconds: float = 1200
    give_up_seconds: float = 4 * 3600
    kill_grace_seconds: float = 5
    cache_mb: int = 2048
    # By URL scheme, words with {source} and {target}. They add to the usual ones, or replace them.
    copy_commands: dict[str, list[str]] | None = None
    isolation: dict[str, Any] | None = None
    trusted_owners: Sequence[str] = ()  # every other owner's job is confined, whatever the server says
    file_systems: Sequence[FileSystem] = ()
    job_max_seconds: float = 0
    attributes: dict[str, Any] | None = None  # the CE's, for scripts to read and change
    # The sets of start-up files, by their manifests' hashes, and where they come from.
    manifests: Sequence[str] = ()
    files_url: str = ""  # empty is `url`
    files_spool: str = ""  # in direct mode, the folder that holds them
    files_cache: str = ""  # where the cache is made; empty is beside `scratch`
    proxies: Sequence[str] = ()
    relay: RelayAccess | None = None  # the way to the server and its storage, in place of any proxy
    script_timeout_seconds: float = 600
    failure_hold_seconds: float = 1200
    trial: bool = False  # it is `doctor`'s, and first runs a script as it would a job

    def save(self, path: str) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
            json.dump(self._asdict(), file)

    @classmethod
    def load(cls, path: str) -> PilotConfig:
        """Raises OSError or ValueError, and refuses a file that other accounts can read."""
        with open(path, encoding="utf-8") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise ValueError(f"{path} holds a token, so its mode must be 0600")
            try:
                return cls(**json.load(file))
            except (TypeError, ValueError) as error:
                raise ValueError(f"{path} is not a pilot's settings file: {error}") from None

    def scratch_folder(self, environment: Mapping[str, str]) -> str:
        """With links resolved, since that is how /proc shows a process's folder."""
        return os.path.realpath(os.path.join(environment.get("TMPDIR") or "/tmp", self.scratch))
