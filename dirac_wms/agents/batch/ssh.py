"""Chooses the SSH connection for a command: one that a person opened, or else the agent's own."""

import getpass
import os
import re
import shlex
import socket
import subprocess
import threading
import time
from pathlib import Path
from typing import NamedTuple

from dirac_wms.agents.backoff import Backoff
from dirac_wms.agents.batch.errors import LoginNeeded, Rejected
from dirac_wms.agents.batch.ssh_master import SshMaster
from dirac_wms.agents.settings import CeSettings

# Without it, a master on a dead network would hang, and never exit.
_KEEP_ALIVE = "ServerAliveInterval=15"
# Where a master can't serve a command, ssh makes a new connection. This makes that fail before it starts.
_NEVER_DIAL = ("ControlMaster=no", "ProxyCommand=false", "BatchMode=yes")
_REFUSED = re.compile(r"^.*(Permission denied \(.*\)\.|Too many authentication failures)", re.MULTILINE)
# Sites lock an account after a few failed logins, commonly three in a quarter of an hour.
_PAUSES_SECONDS = (1200, 4 * 3600)
_LOCAL_SECONDS = 10


class Route(NamedTuple):
    words: list[str]  # to which the remote command is added
    borrowed: str = ""  # the socket, if the master is a person's


class Ssh:
    """Thread-safe. It never closes a person's connection, and with `ssh_socket` it never opens one."""

    def __init__(self, settings: CeSettings) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._master: SshMaster | None = None
        self._closed = False
        self._socket = os.path.expanduser(settings.ssh_socket) or None
        self._backoff = Backoff(time.monotonic, *_PAUSES_SECONDS)
        self._refusal = ""

    def route(self) -> Route:
        """Raises LoginNeeded if there is none to try."""
        host, path = self._settings.ssh, self._persons_socket()
        if path and is_open(path):
            # No configuration is read, since it may hold another way to connect.
            options = [f"-o{option}" for option in _NEVER_DIAL]
            shared = path.replace("%", "%%")
            return Route(["ssh", "-T", "-F", os.devnull, "-S", shared, *options, "--", host], path)
        if self._settings.ssh_socket:
            raise LoginNeeded(self.login_request())
        with self._lock:
            if self._closed:
                raise Rejected("the agent is stopping")
            if self._backoff.pause_seconds:
                raise LoginNeeded(self._refusal)
            try:
                self._master = self._master or SshMaster()
            except OSError as error:
                raise Rejected(f"can't make a folder for ssh's socket: {error}") from None
            shared = f"ControlPath={self._master.socket}"
        # ssh takes the first value that it is given, so the site's options come before our defaults.
        defaults = ["ControlMaster=auto", shared, "ControlPersist=300", _KEEP_ALIVE, "LogLevel=ERROR"]
        options = ["BatchMode=yes", *self._settings.ssh_options, *defaults]
        return Route(["ssh", "-T", *(f"-o{option}" for option in options), "--", host])

    def note_admitted(self) -> None:
        with self._lock:
            self._backoff.reset()

    def check_refusal(self, stderr: str) -> None:
        """Raises LoginNeeded if that says that the agent's own login was refused, which starts a pause."""
        if not (found := _REFUSED.search(stderr)):
            return
        advice = "set `ssh_socket`, and open that connection yourself"
        if path := self._persons_socket():
            advice = f"run `{self._login_command(path)}`, and set `ssh_socket` to spare these failed logins"
        with self._lock:
            if not self._backoff.pause_seconds:
                self._backoff.fail()
            self._refusal = refusal = (
                f"A login is needed: ssh says {found[0].strip()[-150:]!r}. "
                f"If the site wants a password or a second factor, {advice}"
            )
        raise LoginNeeded(refusal)

    def login_request(self, hangs: bool = False) -> str:
        path = self._persons_socket()
        command, place = self._login_command(path), f"as {getpass.getuser()} on {socket.gethostname()}"
        if hangs:
            close = shlex.join(["ssh", "-S", path, "-O", "exit", self._settings.ssh])
            return f"A login is needed if the connection stays silent: {place}, run `{close}; {command}`"
        return f"A login is needed: {place}, run `{command}`"

    def close(self) -> None:
        with self._lock:
            master, self._master, self._closed = self._master, None, True
        if master:
            master.close()

    def _login_command(self, path: str) -> str:
        options = [f"-o{option}" for option in (*self._settings.ssh_options, _KEEP_ALIVE)]
        command = shlex.join(["ssh", "-fNM", "-S", path, *options, self._settings.ssh])
        # A master that was killed leaves its socket, and a new one would then share nothing.
        is_stale = os.path.exists(path) and Path(path).is_socket() and not is_open(path)
        return f"rm -f {shlex.quote(path)}; {command}" if is_stale else command

    def _persons_socket(self) -> str:
        """`ssh_socket`, or else the ControlPath that ssh's own configuration gives the host."""
        if self._socket is None:
            options = [f"-o{option}" for option in self._settings.ssh_options]
            words = ["ssh", "-G", *options, "--", self._settings.ssh]
            try:
                config = subprocess.run(
                    words, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LOCAL_SECONDS
                ).stdout
            except (OSError, subprocess.TimeoutExpired):
                return ""  # the command itself will say what is wrong
            found = re.search(r"^controlpath (/.*)$", os.fsdecode(config), re.MULTILINE)
            self._socket = found[1] if found else ""
        return self._socket


def is_open(path: str) -> bool:
    """Whether a master listens there. Raises Rejected for another account's, which would get our tokens."""
    with socket.socket(socket.AF_UNIX) as probe:
        try:
            if os.stat(path).st_uid != os.geteuid():
                raise Rejected(f"ssh's socket {path} belongs to another account")
            probe.settimeout(_LOCAL_SECONDS)
            probe.connect(path)
        except BlockingIOError:  # it has a queue of clients
            return True
        except OSError:
            return False
    return True
