"""Runs a payload in a sandbox that shows only what it is given, and no process but its own."""

from __future__ import annotations

import glob
import os
import shutil
import sys
from collections.abc import Iterable, Sequence

from dirac_wms.pilot.confinement import Confinement
from dirac_wms.pilot.filters import NAMESPACE_INIT
from dirac_wms.pilot.workspace import Workspace

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Software, and what it takes to look up accounts and hosts.
_USUAL = (*SYSTEM, "/etc", "/opt", "/sys", "/cvmfs", "/var/lib/sss", "/run/nscd", "/run/systemd/resolve")
_GPU_DEVICES = ("/dev/nvidia*", "/dev/kfd", "/dev/dri")


class Bubblewrap:
    """`programs` are those that must run inside, wherever they are installed."""

    def __init__(self, settings: Confinement, scratch: str, programs: Iterable[str]) -> None:
        self._program = shutil.which("bwrap") or "/usr/bin/bwrap"
        home = os.path.realpath(os.path.expanduser("~"))
        prefixes = [sys.prefix, sys.base_prefix]
        for program in programs:
            prefixes += [
                os.path.dirname(os.path.dirname(path)) for path in (program, os.path.realpath(program))
            ]
        found = [prefix for prefix in prefixes if not _is_within(home, os.path.realpath(prefix))]
        readable = [*_USUAL, os.path.realpath("/etc/resolv.conf"), *found, *settings.bind]
        binds = {**dict.fromkeys(readable, "--ro-bind"), **dict.fromkeys(settings.bind_writable, "--bind")}
        binds = {os.path.normpath(path): how for path, how in binds.items() if os.path.exists(path)}
        mounts = [(path, [how, path, path]) for path, how in binds.items()]
        private = {os.path.realpath(path) for path in (*settings.hide, *_private(settings, scratch, home))}
        for path in filter(os.path.exists, private):
            # A folder that is bound through a link shows its files under the link's name.
            for shown in binds:
                real = os.path.realpath(shown)
                above = (each for each in private - {path} if _is_within(path, each))
                if _is_within(path, real) and not any(_is_within(each, real) for each in above):
                    place = os.path.normpath(f"{shown}/{os.path.relpath(path, real)}")
                    cover = ["--tmpfs"] if os.path.isdir(path) else ["--ro-bind", os.devnull]
                    mounts.append((place, [*cover, place]))
        self._mounts = mounts

    def words(self, workspace: Workspace, shared: Sequence[str], has_gpus: bool, script: str) -> list[str]:
        os.mkdir(spare := f"{workspace.own}/system-tmp", 0o700)
        mounts = [
            *self._mounts,
            *[
                (path, ["--bind", spare, path])
                for path in ("/tmp", "/var/tmp")
                if path not in dict(self._mounts)
            ],
            ("/proc", ["--proc", "/proc"]),
            ("/dev", ["--dev", "/dev"]),
            (workspace.own, ["--bind", workspace.own, workspace.own]),
            *[(path, ["--ro-bind", path, path]) for path in (workspace.post(), *shared)],
        ]
        for pattern in ("/dev/fuse", *(_GPU_DEVICES if has_gpus else ())):
            mounts += [(path, ["--dev-bind", path, path]) for path in glob.glob(pattern)]
        # Deeper mounts come later, so a hidden folder can have a visible one inside, and the reverse.
        mounts.sort(key=lambda mount: mount[0].rstrip("/").count("/"))
        return [
            self._program,
            *("--unshare-pid", "--unshare-ipc", "--as-pid-1", "--new-session", "--die-with-parent"),
            *("--cap-drop", "ALL"),
            *[word for _, words in mounts for word in words],
            *("--remount-ro", "/", "--chdir", workspace.folder),
            # This shell is process 1, so all others have gone by the time that bwrap ends.
            *("/bin/sh", "-c", NAMESPACE_INIT, "/bin/sh", script),
        ]


def _private(settings: Confinement, scratch: str, home: str) -> list[str]:
    """Where this pilot, its neighbours and the agent usually keep their tokens and jobs."""
    state = os.environ.get("XDG_STATE_HOME") or f"{home}/.local/state"
    login = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    given = [word for word in sys.argv[1:] if os.path.isabs(word)]
    others = [f"{home}/.dirac-wms", f"{home}/.ssh", f"{home}/.globus", *filter(None, [settings.audit_log])]
    return [os.path.dirname(scratch), f"{state}/dirac-wms", f"{login}/dirac-wms", *given, *others]


def _is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")
