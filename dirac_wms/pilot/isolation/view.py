"""Chooses the paths that `survey` starts from, and keeps its result up to date for a pilot's sandboxes."""

from __future__ import annotations

import contextlib
import grp
import logging
import math
import os
import pwd
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dirac_wms.pilot.common.confinement import Confinement
from dirac_wms.pilot.host import node
from dirac_wms.pilot.isolation.rules import (
    COVER,
    IF_PUBLIC,
    READ,
    SERVICE,
    SOFTWARE,
    SYSTEM,
    TEMPORARY,
    UNSEARCHED,
    WRITE,
    changed,
    is_within,
)
from dirac_wms.wire.shared import OWNER, FileSystem

log = logging.getLogger(__name__)

_COVERED = ("/proc", "/dev", "/run", "/var/run", "/home", "/root", "/var/mail", *TEMPORARY)
_NAME_SERVICES = (
    *("/run/nscd", "/var/run/nscd", "/run/nslcd", "/run/systemd/resolve", "/run/systemd/userdb"),
    *("/run/samba/winbindd", "/var/lib/sss/pipes/nss"),
)
# Covered even where the site shows the home.
_IN_HOME = (".ssh", ".globus", ".gnupg", ".kube", ".dirac-wms", ".config/dirac-wms", ".local/state/dirac-wms")
_SECRET_VARIABLES = (
    *("X509_USER_PROXY", "X509_USER_KEY", "KRB5CCNAME", "KRB5_CLIENT_KTNAME", "BEARER_TOKEN_FILE"),
    *("SSH_AUTH_SOCK", "XAUTHORITY", "GNUPGHOME", "AWS_SHARED_CREDENTIALS_FILE", "_CONDOR_CREDS"),
    *("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"),
)
_IN_A_PREFIX = ("bin", "lib", "lib64", "libexec", "pyvenv.cfg")
# Every other folder is a tree of root's own, to a pilot that is root and can't id-map it.
_ROOTS_SOFTWARE = ("/opt", "/var/lib/apptainer", "/var/apptainer")
_ABOVE_USERS_FOLDERS = ("user", "users", "home", "scratch", "work")

# No job that was submitted after a change starts this soon. A slow check may take this share of the time.
_CHECK_SECONDS, _SHARE_FOR_CHECKS = 0.015, 0.05
_STALL_SECONDS = 2.0
# A survey is repeated when it has grown old, which may take this share of the time.
_YOUNGEST_SECONDS, _SHARE_FOR_AGE = 30.0, 0.005
# It is also repeated after a change: at once, unless a busy folder has used up the allowance.
_ALLOWANCE_SECONDS, _SHARE_FOR_CHANGES, _LONGEST_DELAY_SECONDS = 1.0, 0.02, 10.0


class View(NamedTuple):
    rules: dict[str, str]
    named: set[str]  # the rules that were given, and not found
    mapped: set[str]  # the rules that are shown on id-mapped mounts
    links: dict[str, str]  # on the way to what is shown
    files: set[str]  # the rules that aren't for folders
    marks: dict[str, tuple[int, int]]  # the inode and mode of what is shown entry by entry
    replaceable: set[str]  # those of them that other accounts could replace
    contents: dict[str, dict[str, int]]  # of each folder whose changes bring a new survey
    stamps: dict[str, int]  # when each of those last changed
    is_remote: bool  # some of those are on a network file system
    given_up: list[str]
    abstract_socket: str  # one on which the account listens, if the kernel can't keep payloads from it

    def without_changed(self) -> View:
        """Less the entries that are no longer as the survey found them. It blocks."""
        gone = list(changed(self.marks))
        rules = {
            path: kind
            for path, kind in self.rules.items()
            if path in self.named or not any(is_within(path, each) for each in gone)
        }
        return self._replace(rules={**rules, **dict.fromkeys(gone, COVER)})


class Surveyor:
    """`run` surveys, given the arguments. For any thread."""

    def __init__(self, run: Callable[[dict[str, Any]], dict[str, Any]], arguments: dict[str, Any]) -> None:
        self._run = run
        self._arguments = arguments
        self._lock = threading.Lock()
        self._view: View | None = None
        self._checked_until = self._old_at = 0.0
        self._repeat_at = -math.inf

    def at_hand(self) -> View | None:
        """None unless it is known to be up to date. It doesn't block."""
        view, now = self._view, time.monotonic()
        if not view or now <= self._checked_until:
            return view
        return None if now > self._old_at or view.is_remote or self._is_outdated(view, now) else view

    def current(self, distrusted: View | None = None) -> View:
        """It blocks, or raises an OSError."""
        asked_at = time.monotonic()
        with self._lock:
            view, now = self._view, time.monotonic()
            if view and view is not distrusted and asked_at < self._checked_until:
                return view
            if not view or view is distrusted or now > self._old_at or self._is_outdated(view, now):
                view = self._view = self._survey(now)
                self._checked_until = now + _CHECK_SECONDS
            return view

    def glance(self) -> View:
        """Without the search for what is private, so only for a payload of the pilot's own."""
        return View(**self._run({**self._arguments, "is_thorough": False}))

    def _is_outdated(self, view: View, now: float) -> bool:
        """New entries can wait. One that has been replaced or made private can't."""
        clock = time.monotonic if view.is_remote else time.thread_time
        began = clock()
        if _has_changed(view, view.stamps if now > self._repeat_at else {}):
            return True
        self._checked_until = now + max(_CHECK_SECONDS, (clock() - began) / _SHARE_FOR_CHECKS)
        return False

    def _survey(self, began: float) -> View:
        self._old_at = 0.0
        view = View(**self._run({**self._arguments, "is_thorough": True}))
        cost = time.monotonic() - began
        self._old_at = began + max(_YOUNGEST_SECONDS, cost / _SHARE_FOR_AGE)
        earliest = max(self._repeat_at, began - _ALLOWANCE_SECONDS / _SHARE_FOR_CHANGES)
        self._repeat_at = min(earliest + cost / _SHARE_FOR_CHANGES, began + cost + _LONGEST_DELAY_SECONDS)
        if view.given_up and not (self._view and self._view.given_up == view.given_up):
            log.warning("%s", explain_covers(view.given_up))
        if view.abstract_socket and not (self._view and self._view.abstract_socket):
            log.warning("Confined jobs get no Unix sockets, or they could reach %s", view.abstract_socket)
        if self._view and self._view._replace(stamps=view.stamps) == view:
            # The launchers that have it can stay.
            self._view.stamps.update(view.stamps)
            return self._view
        return view


def explain_covers(folders: Sequence[str]) -> str:
    return (
        f"Confined jobs can't read {', '.join(folders)}, where the pilot can't rule out private files of its "
        "account. The site can show a folder with isolation.bind, or if that is not enough, with "
        "isolation.bind_unsearched"
    )


def _has_changed(view: View, stamps: Mapping[str, int]) -> bool:
    """A file system that doesn't answer counts as changed."""
    same: list[bool] = []

    def compare() -> None:
        with contextlib.suppress(OSError):
            if all(os.lstat(path).st_ctime_ns == stamp for path, stamp in stamps.items()):
                same.append(not any(changed(view.marks)))

    if not view.is_remote:
        compare()
    else:
        thread = threading.Thread(target=compare, daemon=True)
        thread.start()
        thread.join(_STALL_SECONDS)
    return not any(same)


def survey_arguments(
    settings: Confinement, scratch: str, programs: Iterable[str], file_systems: Sequence[FileSystem]
) -> dict[str, Any]:
    """`programs` must run inside wherever they are installed."""
    homes = _homes()
    declared = [path for system in file_systems for path in system["paths"] if path != "/"]
    # Each owner's folder in these is shown only to that owner's jobs.
    of_owners = [os.path.dirname(path.partition(OWNER)[0]) for path in declared if OWNER in path]
    private = [*_COVERED, *_private_to_account(homes, os.environ), os.path.dirname(scratch), *of_owners]
    given = [
        *[(path, COVER) for path in private],
        *[(path, SOFTWARE) for path in (*SYSTEM, "/etc/resolv.conf")],
        *[(path, UNSEARCHED) for path in ("/sys", "/cvmfs")],
        *[(path, SERVICE) for path in _NAME_SERVICES],
        *[(path, IF_PUBLIC) for path in ("/etc", "/usr/local", *(() if os.geteuid() else _ROOTS_SOFTWARE))],
        *_installations([sys.executable, *programs], homes),
        *[(path, READ) for path in settings.bind],
        *[(path, UNSEARCHED) for path in settings.bind_unsearched],
        *[(path, WRITE) for path in settings.bind_writable],
        *[(path, COVER) for path in (scratch, *settings.hide)],
    ]
    if settings.audit_log:
        given.append((settings.audit_log.replace("{host}", node.name()), COVER))
    user, groups = _account_names()
    names = {user, user[:1], user[:2], str(os.geteuid()), *groups.values(), *_ABOVE_USERS_FOLDERS}
    leads = [path for value in os.environ.values() for path in value.split(":") if path.startswith("/")]
    with contextlib.suppress(OSError):
        leads.append(os.getcwd())
    return {
        "given": given,
        "shared": declared,
        "neighbourhood": os.path.dirname(os.path.dirname(scratch)),
        "homes": sorted(homes),
        "leads": list(dict.fromkeys(leads)),
        "names": sorted(name for name in names if name.strip(".") and "/" not in name),
        "personal_group": next((number for number, name in groups.items() if name == user), -1),
    }


def _account_names() -> tuple[str, dict[int, str]]:
    """Its own, and by number those of its groups."""
    user, groups = "", {}
    with contextlib.suppress(KeyError):
        user = pwd.getpwuid(os.geteuid()).pw_name
    for number in {os.getegid(), *os.getgroups()}:
        with contextlib.suppress(KeyError):
            groups[number] = grp.getgrgid(number).gr_name
    return user, groups


def _homes() -> set[str]:
    homes = {os.environ.get("HOME", "")}
    with contextlib.suppress(KeyError):
        homes.add(pwd.getpwuid(os.geteuid()).pw_dir)
    return {os.path.normpath(home) for home in homes if os.path.isabs(home)} - {"/", "/usr/sbin", "/usr/bin"}


def _private_to_account(homes: Iterable[str], environment: Mapping[str, str]) -> Iterator[str]:
    for home in homes:
        yield from (home, *(f"{home}/{name}" for name in _IN_HOME))
        if os.path.basename(others := os.path.dirname(home)).lower().startswith(("home", "user")):
            yield others
    for name in _SECRET_VARIABLES:
        # Kerberos writes FILE:/path or DIR:/path.
        if "/" in (value := environment.get(name, "")):
            yield value[value.index("/") :]
    for path in map(os.path.expanduser, environment.get("KUBECONFIG", "").split(os.pathsep)):
        if os.path.isabs(path) and path != os.devnull:
            yield path


def _installations(programs: Sequence[str], homes: Iterable[str]) -> Iterator[tuple[str, str]]:
    paths = [each for program in programs for each in (program, os.path.realpath(program))]
    for prefix in dict.fromkeys([sys.prefix, sys.base_prefix, *(path.rsplit("/", 2)[0] for path in paths)]):
        if not prefix.endswith("/.local") and not any(is_within(home, prefix or "/") for home in homes):
            yield prefix, IF_PUBLIC
        yield from ((f"{prefix}/{name}", SOFTWARE) for name in _IN_A_PREFIX)
    yield from ((program, SOFTWARE) for program in programs)
