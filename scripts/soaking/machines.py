"""The soak's own hosts, disks and daemons. They exist only inside its namespaces, and vanish with them."""

import contextlib
import errno
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

T = TypeVar("T")

TOP = Path("/run/soak")
HUB = "10.77.0.1"
_LAST_LINES = 12
# Each process dies with the one before it, and the kernel then ends all that live in the namespace.
# The shell is its first process, since that one has to reap orphans.
_ENCLOSURE = [
    *("setpriv", "--pdeathsig", "KILL"),
    *("unshare", "--pid", "--net", "--mount", "--mount-proc", "--fork", "--kill-child"),
    *("sh", "-c", '"$@"; exit $?', "soak"),
]


def run(*words: object) -> None:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, words))}: {done.stderr.strip() or done.stdout.strip()}")


def within(seconds: float, condition: Callable[[], T]) -> T:
    """The first true value of `condition()`, or its last."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return value


def is_enclosed() -> bool:
    return Path("/proc/1/cmdline").read_bytes().split(b"\0")[:4] == [w.encode() for w in _ENCLOSURE[-4:]]


def start_again_enclosed() -> NoReturn:
    try:
        raise SystemExit(subprocess.call([*_ENCLOSURE, sys.executable, *sys.orig_argv[1:]]))
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def lay_foundations() -> None:
    run("mount", "-t", "tmpfs", "-o", "size=2g", "soak", "/run")
    # A killed pilot would leave its cgroups behind, which no namespace takes away.
    if os.path.isdir("/sys/fs/cgroup"):
        run("mount", "-t", "tmpfs", "-o", "ro", "soak", "/sys/fs/cgroup")
    TOP.mkdir()
    run("ip", "link", "set", "dev", "lo", "up")
    run("ip", "link", "add", "name", "hub", "address", "02:00:00:00:00:01", "up", "type", "bridge")
    run("ip", "address", "add", f"{HUB}/24", "dev", "hub")


class Host:
    """A network namespace that is plugged into the hub."""

    def __init__(self, name: str, number: int) -> None:
        self.name, self.address = name, f"10.77.0.{number}"
        self.prefix = ["nsenter", f"--net=/run/netns/{name}"]
        run("ip", "netns", "add", name)
        run("ip", "link", "add", "name", name, "type", "veth", "peer", "name", "eth0", "netns", name)
        run("ip", "link", "set", "dev", name, "master", "hub", "up")
        run(*self.prefix, "ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run(*self.prefix, "ip", "link", "set", "dev", device, "up")

    @contextlib.contextmanager
    def cut_off(self) -> Iterator[None]:
        """Its link stays up, so packets vanish and neither end is told."""
        run("ip", "link", "set", "dev", self.name, "nomaster")
        try:
            yield
        finally:
            run("ip", "link", "set", "dev", self.name, "master", "hub")


class Disk:
    def __init__(self, name: str, megabytes: int) -> None:
        self.path = TOP / name
        self.path.mkdir()
        run("mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=755", "soak", self.path)

    def keep_full(self, seconds: float) -> None:
        """Takes all the free space, and whatever comes free meanwhile."""
        ballast, end = self.path / "ballast", time.monotonic() + seconds
        try:
            with ballast.open("wb", buffering=0) as file:
                while True:
                    try:
                        file.write(bytes(1 << 20))
                    except OSError as error:
                        if error.errno != errno.ENOSPC:
                            raise
                        if time.monotonic() > end:
                            return
                        time.sleep(0.01)
        finally:
            ballast.unlink()


class Daemon:
    """A process that is started again when it exits, as systemd would do."""

    def __init__(self, name: str, words: Sequence[object], env: Mapping[str, str]) -> None:
        self.name, self.log = name, TOP / f"{name}.log"
        self.exits: list[str] = []  # those that the soak didn't cause, each with the end of the log
        self._words, self._env = list(map(str, words)), env
        self._steering = threading.Lock()
        self._start()
        threading.Thread(target=self._supervise, daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @contextlib.contextmanager
    def killed(self) -> Iterator[bool]:
        """Gives whether it was alive."""
        with self._steering:
            was_alive = not self._note_exit()
            self._process.kill()
            self._process.wait()
            try:
                yield was_alive
            finally:
                self._start()

    def stop(self) -> None:
        """For good."""
        self._steering.acquire()
        self._note_exit()
        self._process.terminate()
        self._process.wait()

    def look(self) -> None:
        """Starts it again if it has exited. One that is killed or stopped is left alone."""
        if self._steering.acquire(blocking=False):
            try:
                if self._note_exit():
                    self._start()
            finally:
                self._steering.release()

    def _note_exit(self) -> bool:
        if (code := self._process.poll()) is not None:
            last_lines = self.log.read_text(errors="replace").splitlines()[-_LAST_LINES:]
            self.exits.append("\n      ".join([f"{self.name} exited with {code}:", *last_lines]))
        return code is not None

    def _start(self) -> None:
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self._words,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=TOP,
                start_new_session=True,  # the scheduler shares by session, and each payload has its own
            )

    def _supervise(self) -> None:
        while True:
            time.sleep(1)
            self.look()
