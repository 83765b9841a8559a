"""How a CE keeps users apart. docs/sites/isolation.md describes each setting."""

import os
import pwd
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import msgspec

from dirac_wms.core.errors import BadInput
from dirac_wms.core.identity import check_name
from dirac_wms.core.settings import MAX_BYTES
from dirac_wms.pilot.common.confinement import Confinement
from dirac_wms.wire.trust import EVERYBODY


class IsolationSettings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, dict=True):
    method: Literal["auto", "namespaces", "bubblewrap", "landlock", "sudo", "none"] = "auto"
    trusted_owners: list[str] = []
    required: bool = False
    account_map: str = ""
    bind: list[str] = []
    bind_unsearched: list[str] = []
    bind_writable: list[str] = []
    hide: list[str] = []
    audit_log: str = ""
    apptainer: str = Confinement().apptainer
    apptainer_options: list[str] = []
    cgroups: bool = True

    def __post_init__(self) -> None:
        if self.required and self.method == "none":
            raise ValueError("isolation can't be required with no method")
        if self.method == "sudo" and not self.account_map:
            raise ValueError("the method sudo needs an account_map")
        if self.account_map and self.method != "sudo":
            raise ValueError("an account_map is only for the method sudo")
        if self.trusted_owners and self.trusts_nobody:
            cause = "`required`" if self.required else "the method sudo"
            raise ValueError(f"with {cause} every job is confined, so there can be no trusted_owners")
        for owner in self.trusted_owners:
            try:
                check_name("a trusted owner", owner)
            except BadInput as error:
                raise ValueError(error.message) from None
        shown = [*self.bind, *self.bind_unsearched, *self.bind_writable]
        paths = [*shown, *self.hide, *filter(None, [self.audit_log])]
        if "\0" in "".join([*paths, self.account_map, self.apptainer, *self.apptainer_options]):
            raise ValueError("a path or an option holds a NUL")
        for path in paths:
            if not os.path.isabs(path):
                raise ValueError(f"{path[:200]!r} must be an absolute path on the worker")
        if self.method == "sudo" and not self.accounts:
            raise ValueError(f"the account map {self.account_map} names nobody")

    @property
    def trusts_nobody(self) -> bool:
        return self.required or self.method == "sudo"

    def trust(self, owners: Iterable[str]) -> None:
        """Adds them, unless this CE confines every job."""
        if not self.trusts_nobody:
            self.trusted_owners = list(dict.fromkeys((*self.trusted_owners, *owners)))

    def trust_person(self, person: str) -> None:
        """The owner whose own login started the agent, if any. A name never stands for everybody."""
        self.trust({person} - {"", EVERYBODY})

    def keep_private(self, paths: Iterable[str | Path]) -> None:
        self.hide = list(dict.fromkeys((*self.hide, *map(os.path.abspath, paths))))

    def hide_servers(self, paths: Iterable[str]) -> None:
        """In place of those that it named before, since backups come and go."""
        self.hide = list(dict.fromkeys((*self._sites_own, *map(os.path.abspath, paths))))

    @cached_property
    def _sites_own(self) -> list[str]:
        """What was hidden before the server named anything."""
        return self.hide

    @cached_property
    def accounts(self) -> dict[str, str]:
        """By owner. The map is read once, and a fault in it is a BadInput."""
        if not self.account_map:
            return {}
        entries = read_map(Path(os.path.expanduser(self.account_map)))
        return {owner: entry.pw_name for owner, entry in entries.items()}

    def advertised(self) -> dict[str, object]:
        """What the server is told, beside the CE's shape."""
        owners = {"owners": sorted(self.accounts)} if self.accounts else {}
        trust = {"require_isolation": self.required, "trusted_owners": self.trusted_owners}
        return {"isolation": self.method, **trust, **owners}

    def for_pilot(self, *private: Path) -> dict[str, Any]:
        """`private` are folders of the agent's that no sandbox may show."""
        return Confinement(
            method=self.method,
            accounts=self.accounts,
            bind=self.bind,
            bind_unsearched=self.bind_unsearched,
            bind_writable=self.bind_writable,
            hide=[*self.hide, *map(os.path.abspath, private)],
            audit_log=self.audit_log,
            apptainer=self.apptainer,
            apptainer_options=self.apptainer_options,
            cgroups=self.cgroups,
        )._asdict()


def read_map(path: Path) -> dict[str, pwd.struct_passwd]:
    """Each line is an owner and then an account. An owner's name may hold spaces, and may be quoted."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise BadInput(f"the account map {path} is too large")
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise BadInput(f"can't read the account map {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadInput(f"the account map {path} is not UTF-8 text") from None
    found: dict[str, pwd.struct_passwd] = {}
    for number, line in enumerate(text.splitlines(), 1):
        words = f" {line}".replace("\t", " ").partition(" #")[0].strip().rsplit(None, 1)
        if not words:
            continue
        where = f"{path}, line {number}"
        if len(words) != 2:
            raise BadInput(f"{where}: expected an owner and then a Unix account")
        owner = words[0].removeprefix('"').removesuffix('"')
        try:
            entry = pwd.getpwnam(words[1])
        except (KeyError, ValueError):
            raise BadInput(f"{where}: there is no Unix account {words[1][:100]!r}") from None
        if entry.pw_uid == 0:
            raise BadInput(f"{where}: jobs may not run as root")
        if found.setdefault(owner, entry) != entry:
            raise BadInput(f"{where}: {owner[:100]!r} already has another account")
    return found
