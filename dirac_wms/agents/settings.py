"""The agent's settings. docs/reference/agent.md describes each."""

import os
import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from dirac_wms.agents.file_systems import FileSystemSettings, installation, own_machine
from dirac_wms.agents.isolation import IsolationSettings
from dirac_wms.core.limits import NAME_CHARACTERS, QUANTITY
from dirac_wms.jabber.settings import AgentAccount
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.wire.shared import FileSystem
from dirac_wms.wire.startup import JOB_MAX_TIME, LIFETIMES, MAX_IDLE, MAX_WALLTIME

Name = Annotated[str, Meta(max_length=NAME_CHARACTERS)]
Count = Annotated[int, Meta(ge=0, le=QUANTITY)]
PositiveCount = Annotated[int, Meta(ge=1, le=QUANTITY)]
Seconds = Annotated[float, Meta(ge=0, le=QUANTITY)]

_SQUID_PORT = 3128
# Linux allows 107, and ssh first makes the socket under a name that is 17 longer.
_SOCKET_PATH_BYTES = 90
_PILOT = PilotConfig(url="", token="", site="", scratch="")


class NodeType(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    nodes: PositiveCount
    cores: PositiveCount  # of each
    selector: str = ""  # the batch system's words for such nodes; the type's name, if empty


class CeSettings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """One Computing Element. A resource that is None is whatever the machine has."""

    name: Name = ""  # the type, if empty
    type: str = "local"
    slots: PositiveCount | None = None
    memory_mb: PositiveCount | None = None
    disk_mb: PositiveCount | None = None
    gpus: Annotated[int, Meta(ge=0, le=1024)] | None = None
    tags: list[Name] = []
    platform: Name = ""
    attributes: dict[str, bool | int | float | str | list[str]] = {}
    scratch: str = ""
    python: str = ""
    lifetime_seconds: Count = 0
    max_idle_seconds: Seconds = _PILOT.max_idle_seconds
    job_max_seconds: Count = 0
    give_up_seconds: Seconds = _PILOT.give_up_seconds
    kill_grace_seconds: Seconds = _PILOT.kill_grace_seconds
    cache_mb: Count = _PILOT.cache_mb
    storage_elements: list[Name] = []
    copy_commands: dict[str, list[str]] = {}
    proxies: list[str] = []
    files_cache: str = ""
    script_timeout_seconds: Annotated[float, Meta(gt=0, le=86400)] = _PILOT.script_timeout_seconds
    failure_hold_seconds: Seconds = _PILOT.failure_hold_seconds
    start: str = ""
    preempt: str = ""
    banned_users: list[Name] = []
    isolation: IsolationSettings = msgspec.field(default_factory=IsolationSettings)
    shared_file_systems: list[FileSystemSettings] | None = None

    # The rest are for batch systems.
    mode: Literal["pilot", "direct"] = "pilot"
    queue: str = ""
    account: str = ""  # the one that is charged, not a Unix account
    directives: list[str] = []
    setup: str = ""
    shell: str = "/bin/sh"
    node_types: dict[Name, NodeType] = {}
    options: dict[str, Any] = {}
    ssh: str = ""
    ssh_options: list[str] = []
    ssh_socket: str = ""
    run_as: str = ""
    environment: dict[str, str] = {}
    work_folder: str = ""
    event_log: str = ""
    total_cpus: Count = 0
    max_queued_ratio: Annotated[float, Meta(ge=0)] = 0.3
    max_queued_pilots: PositiveCount = 50
    max_pilots: PositiveCount = 1000
    submissions_per_minute: Annotated[float, Meta(gt=0, le=QUANTITY)] = 60
    max_commands: Annotated[int, Meta(ge=1, le=64)] = 4
    command_timeout_seconds: Annotated[float, Meta(gt=0, le=86400)] = 60
    poll_seconds: Annotated[float, Meta(gt=0, le=86400)] = 30
    relay: bool | str = False  # or where workers reach this machine, as HOST[:PORT]

    # And these are for direct mode.
    spool: str = ""
    account_map: str = ""
    lease_seconds: PositiveCount = 24 * 3600

    @property
    def copies_files(self) -> bool:
        """Whether a batch job runs elsewhere than in the agent's own folder for it."""
        return bool(self.ssh or self.run_as or self.work_folder)

    @property
    def relay_address(self) -> tuple[str, int]:
        """The host is empty for every address, and the port is 0 for any."""
        return _relay_address(self.relay)

    @property
    def file_systems(self) -> list[FileSystem]:
        if self.shared_file_systems is None:
            return [own_machine()] if self.type == "local" and not self.isolation.trusts_nobody else []
        return [each.declared() for each in self.shared_file_systems]

    def file_systems_for_pilot(self, *private: Path) -> list[FileSystem]:
        guarded = [*self.isolation.hide, *map(os.path.abspath, private), *installation()]
        return [{**each, "guarded": guarded} for each in self.file_systems]

    def attribute(self, name: str, default: object) -> Any:
        return next((value for key, value in self.attributes.items() if key.lower() == name.lower()), default)

    def __post_init__(self) -> None:
        self.type = self.type.lower()
        self.name = self.name or self.type
        for text in (
            self.queue,
            self.account,
            self.shell,
            self.ssh,
            self.ssh_socket,
            self.run_as,
            *self.directives,
        ):
            if not text.isprintable():
                raise ValueError(f"{text[:100]!r} must be one line of text")
        if self.ssh_socket:
            _check_ssh_socket(self.ssh, os.path.expanduser(self.ssh_socket))
        if self.mode != "direct" and (self.spool or self.account_map):
            raise ValueError("`spool` and `account_map` need `mode: direct`")
        if self.relay and self.mode == "direct":
            raise ValueError("`relay` is for pilots: in direct mode, workers make no calls for it to carry")
        _relay_address(self.relay)
        for setting in (
            "spool",
            "account_map",
            "work_folder",
            "event_log",
            "scratch",
            "python",
            "files_cache",
        ):
            if "\0" in getattr(self, setting):
                raise ValueError(f"`{setting}` can't hold a NUL character")
        for setting, path in (("spool", self.spool), ("account_map", self.account_map)):
            if os.path.expanduser(path).startswith("~"):
                raise ValueError(f"`{setting}` starts with an unknown account's home: {path[:100]!r}")
        for name, value in self.environment.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"{name[:100]!r} can't name a variable in `environment`")
            if "\0" in value:
                raise ValueError(f"`environment.{name}` can't hold a NUL character")
        declared = self.shared_file_systems or []
        if len({each.name for each in declared}) < len(declared):
            raise ValueError("two of `shared_file_systems` have the same name")
        is_all_sandboxed = self.isolation.required and self.isolation.method != "sudo"
        if is_all_sandboxed and any("/" in each.paths for each in declared):
            raise ValueError("a sandbox that shares `/` would isolate nothing: name folders below it")
        self.proxies = [_proxy_url(text) for text in self.proxies]
        for name in LIFETIMES:
            value = self.attribute(name, 0)
            if type(value) is not int or not 0 <= value <= QUANTITY:
                raise ValueError(f"`attributes.{name}` must be a whole number of seconds")
        # They are other names for three settings. The pilot advertises what it then really goes by.
        limits = (self.lifetime_seconds, self.attribute(MAX_WALLTIME, 0))
        self.lifetime_seconds = min(filter(None, limits), default=0)
        self.job_max_seconds = self.attribute(JOB_MAX_TIME, self.job_max_seconds)
        self.max_idle_seconds = self.attribute(MAX_IDLE, self.max_idle_seconds)
        taken = {name.lower() for name in LIFETIMES}
        self.attributes = {
            name: value for name, value in self.attributes.items() if name.lower() not in taken
        }
        if 0 < self.lifetime_seconds <= self.job_max_seconds:
            raise ValueError(
                "`job_max_seconds` must be below `lifetime_seconds`, or pilots would retire at once"
            )
        self.copy_commands = {scheme.lower(): words for scheme, words in self.copy_commands.items()}
        for scheme, words in self.copy_commands.items():
            if not all(any(mark in word for word in words[1:]) for mark in ("{source}", "{target}")):
                raise ValueError(f"copy_commands.{scheme} needs a program, then {{source}} and {{target}}")


def _relay_address(given: bool | str) -> tuple[str, int]:
    if isinstance(given, bool) or not given:
        return "", 0
    match = re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-f:]+)\])(?::([0-9]{1,5}))?", given.lower(), re.ASCII)
    if not match or not 0 < int(match[3] or 1) < 65536:
        raise ValueError("`relay` must be true, HOST or HOST:PORT, with an IPv6 address in brackets")
    return match[1] or match[2], int(match[3] or 0)


def _check_ssh_socket(host: str, path: str) -> None:
    if not host:
        raise ValueError("`ssh_socket` needs `ssh`")
    if not re.fullmatch(r"/[^%$]*", path) or len(os.fsencode(path)) > _SOCKET_PATH_BYTES:
        raise ValueError(
            f"`ssh_socket` must be a full path of at most {_SOCKET_PATH_BYTES} bytes, with no % or $"
        )


def _proxy_url(text: str) -> str:
    match = re.fullmatch(
        r"(?:http://)?([\w.-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?", text.strip().lower(), re.ASCII
    )
    if not match or not 0 < int(match[2] or _SQUID_PORT) < 65536:
        raise ValueError("each of `proxies` must look like http://HOST:PORT")
    return f"http://{match[1]}:{match[2] or _SQUID_PORT}"


BATCH_SETTINGS = CeSettings.__struct_fields__[CeSettings.__struct_fields__.index("mode") :]


class AgentSettings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    site: Name = msgspec.field(default_factory=socket.gethostname)
    ces: list[CeSettings] = msgspec.field(default_factory=lambda: [CeSettings()])
    pilot_files: str = ""
    log_format: Literal["text", "json"] = "text"
    jabber: AgentAccount | None = None

    def trust_person(self, person: str) -> None:
        for ce in self.ces:
            ce.isolation.trust_person(person)

    def keep_private(self, paths: Sequence[str | Path]) -> None:
        for ce in self.ces:
            ce.isolation.keep_private(paths)

    def private_paths(self) -> list[str]:
        """Where any CE keeps tokens and jobs. The CEs may share their workers."""
        named = [path for ce in self.ces for path in (ce.work_folder, ce.spool, ce.scratch)]
        files = [ce.options.get(key) for ce in self.ces for key in ("token_file", "proxy")]
        # Each is a list of files. A batch job doesn't inherit the variable, so its pilot must be told.
        for given in (*(ce.options.get("kubeconfig") for ce in self.ces), os.environ.get("KUBECONFIG")):
            files += [path for path in str(given or "").split(os.pathsep) if path != os.devnull]
        named += [os.path.abspath(os.path.expanduser(str(path))) for path in files if path]
        named.append(self.jabber.password_file if self.jabber else "")
        return [path for path in map(os.path.expanduser, named) if os.path.isabs(path)]
