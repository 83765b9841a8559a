"""Lays out the sets of files, runs their scripts in order, and says what they made of this node."""

from __future__ import annotations

import contextlib
import io
import logging
import os
import stat
import tarfile
import time
from collections.abc import Iterable, Mapping

from dirac_wms.pilot.bootstrap import Store, Unfetched
from dirac_wms.pilot.common.config import PilotConfig
from dirac_wms.pilot.common.node_facts import Findings
from dirac_wms.pilot.host.procfs import MARKER
from dirac_wms.pilot.startup import scripts
from dirac_wms.pilot.startup.glidein_config import GlideinConfig, Invalid, Results
from dirac_wms.wire.messages import Attribute
from dirac_wms.wire.startup import Listed, Manifest, unpacked_name

log = logging.getLogger(__name__)

_UNPACKED_BYTES = 2 * 1024**3
_MEMBERS = 200_000


def validate(
    config: PilotConfig, scratch: str, attributes: Mapping[str, Attribute], cores: int, deadline: float
) -> Findings:
    """`attributes` are the node's own, which scripts may change. `deadline` is on the monotonic clock."""
    try:
        return _Validation(config, scratch, deadline).run(attributes, cores)
    except scripts.Interrupted:
        return Findings(attributes, fault="the pilot was told to leave before its scripts had ended")
    except (Invalid, Unfetched) as error:
        return Findings(attributes, fault=str(error))
    except OSError as error:
        return Findings(attributes, fault=f"the start-up files can't be written: {error}")


class _Validation:
    def __init__(self, config: PilotConfig, scratch: str, deadline: float) -> None:
        self._config = config
        self._deadline = deadline
        self._folder = f"{scratch}/startup"
        self._store = Store(config._asdict(), scratch, log.info, scripts.pause)
        self._wrappers: list[str] = []
        for folder in (
            self._folder,
            *(f"{self._folder}/{name}" for name in ("collaboration", "site", "tmp")),
        ):
            os.mkdir(folder)
        self._board = GlideinConfig(self._folder)

    def run(self, attributes: Mapping[str, Attribute], cores: int) -> Findings:
        config, board, folder = self._config, self._board, self._folder
        board.advertise({**attributes, **(config.attributes or {})}, {})
        before = board.results(final=False)
        board.note(
            {
                "GLIDEIN_Site": config.site,
                "GLIDEIN_CPUS": cores,
                "GLIDEIN_WORK_DIR": folder,
                "GLIDECLIENT_WORK_DIR": f"{folder}/collaboration",
                "GLIDEIN_ENTRY_WORK_DIR": f"{folder}/site",
                "TMP_DIR": f"{folder}/tmp",
                "PROXY_URL": next(iter(config.proxies), "None"),
            }
        )
        manifests: list[Manifest] = [self._store.manifest(sha256) for sha256 in config.manifests]
        # No script runs until every file is verified, and each can then use the files of both sets.
        for manifest in manifests:
            for item in manifest["files"]:
                self._place(manifest["role"], item)
        for manifest in manifests:
            board.advertise(manifest["attributes"], manifest["expressions"])
            for item in manifest["files"]:
                if item["kind"] == "exec":
                    self._run_script(manifest["role"], item["name"])
        results = board.results(final=True)
        self._store.prune()
        _open_to_all(folder)
        withdrawn = _leave_out_unchanged(config.attributes or {}, before, results)
        return Findings(*results, self._wrappers, [folder], withdrawn)

    def _place(self, role: str, item: Listed) -> None:
        scripts.check_signals()
        label, kind = f"the {role}'s {item['name']}", item["kind"]
        data = self._store.read(item["sha256"], item["size"], label)
        path = f"{self._folder}/{role}/{unpacked_name(item['name']) if kind == 'untar' else item['name']}"
        if kind == "untar":
            _unpack(label, data, path)
        else:
            with open(
                os.open(path, os.O_WRONLY | os.O_CREAT, 0o700 if kind == "exec" else 0o600), "wb"
            ) as file:
                file.write(data)
        if kind == "wrapper":
            self._wrappers.append(path)
        if item["attribute"]:
            self._board.note({item["attribute"]: path})

    def _run_script(self, role: str, name: str) -> None:
        label, board = f"the {role}'s {name}", self._board
        environment = {
            **os.environ,
            "PATH": f"{board.commands}:{os.environ.get('PATH') or os.defpath}",
            "TMPDIR": f"{self._folder}/tmp",
            "glidein_config": board.path,
            MARKER: self._folder,
        }
        seconds = max(0.0, min(self._config.script_timeout_seconds, self._deadline - time.monotonic()))
        words = [f"{self._folder}/{role}/{name}", board.path, "main" if role == "site" else "client"]
        scripts.run(label, words, environment, seconds)
        try:
            board.results(final=False)
        except Invalid as error:
            raise Invalid(f"after {label}, {error}") from None


def _leave_out_unchanged(names: Iterable[str], before: Results, after: Results) -> list[str]:
    """Of the CE's attributes, which the server knows. Returns those that scripts have deleted."""
    kept, withdrawn = {name.lower() for name in (*after.attributes, *after.expressions)}, []
    for name in names:
        if name in before.attributes and name.lower() not in kept:
            withdrawn.append(name)
        elif repr(after.attributes.get(name)) == repr(before.attributes.get(name)):
            after.attributes.pop(name, None)
    return withdrawn


def _unpack(label: str, data: bytes, folder: str) -> None:
    """It may hold links, as software does, but nothing is written through one that leads out."""
    os.mkdir(folder)
    root, size = os.path.realpath(folder), 0
    # Newer Pythons ask for a choice, and what their filters check is checked here.
    trusted = getattr(tarfile, "fully_trusted_filter", None)
    try:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            archive.extraction_filter = trusted
            for count, member in enumerate(archive):
                scripts.check_signals()
                size += member.size
                if size > _UNPACKED_BYTES or count >= _MEMBERS:
                    raise Invalid(f"{label} holds over {_UNPACKED_BYTES >> 30} GB or {_MEMBERS:,} files")
                names = (member.name, member.linkname) if member.islnk() else (member.name,)
                paths = (os.path.realpath(os.path.join(root, name)) for name in names)
                if member.isdev() or not all(f"{path}/".startswith(f"{root}/") for path in paths):
                    raise Invalid(f"{label} holds {member.name[:100]!r}, which is a device or leads outside")
                member.uid, member.gid, member.uname, member.gname = os.geteuid(), os.getegid(), "", ""
                member.mode = 0o700 if member.isdir() or member.mode & 0o100 else 0o600
                archive.extract(member, root)
    except OSError as error:
        raise Invalid(f"{label} can't be unpacked: {error.strerror or error}") from None
    except (Invalid, scripts.Interrupted):
        raise
    except Exception:
        # Each decompressor has errors of its own.
        raise Invalid(f"{label} is not a tar archive, or is damaged") from None


def _open_to_all(folder: str) -> None:
    """Payloads may run under other accounts, which must read all of it and change none."""
    for parent, _, names in os.walk(folder):
        for path in (parent, *(os.path.join(parent, name) for name in names)):
            with contextlib.suppress(OSError):
                if not stat.S_ISLNK(mode := os.lstat(path).st_mode):
                    os.chmod(path, 0o755 if mode & 0o100 else 0o644)
