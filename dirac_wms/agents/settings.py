"""The agent's settings. docs/agent.md describes each."""

import socket
from typing import Annotated

import msgspec
from msgspec import Meta

from dirac_wms.core.limits import NAME_CHARACTERS, QUANTITY
from dirac_wms.pilot.config import PilotConfig

Name = Annotated[str, Meta(max_length=NAME_CHARACTERS)]
Count = Annotated[int, Meta(ge=0, le=QUANTITY)]
PositiveCount = Annotated[int, Meta(ge=1, le=QUANTITY)]
Seconds = Annotated[float, Meta(ge=0, le=QUANTITY)]

_PILOT = PilotConfig(url="", token="", site="", scratch="")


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
    give_up_seconds: Seconds = _PILOT.give_up_seconds
    kill_grace_seconds: Seconds = _PILOT.kill_grace_seconds
    cache_mb: Count = _PILOT.cache_mb
    storage_elements: list[Name] = []
    copy_commands: dict[str, list[str]] = {}

    def __post_init__(self) -> None:
        self.type = self.type.lower()
        self.name = self.name or self.type
        self.copy_commands = {scheme.lower(): words for scheme, words in self.copy_commands.items()}
        for scheme, words in self.copy_commands.items():
            if not all(any(mark in word for word in words[1:]) for mark in ("{source}", "{target}")):
                raise ValueError(f"copy_commands.{scheme} needs a program, then {{source}} and {{target}}")


class AgentSettings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    site: Name = msgspec.field(default_factory=socket.gethostname)
    ces: list[CeSettings] = msgspec.field(default_factory=lambda: [CeSettings()])
