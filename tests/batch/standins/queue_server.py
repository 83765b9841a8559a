"""What every stand-in shares: jobs kept in a folder, and a detached process that really runs each.

A quirk is a file in quirks/, so that a test can switch it while an agent is running.
"""

import contextlib
import fcntl
import json
import os
import pwd
import signal
import sys
import time

USER = pwd.getpwuid(os.getuid()).pw_name
QUEUES = ("main", "short", "long")
BANNER = "Project 4711 has used 93 of 100 hours\n2024.12 maintenance: 30 nodes are down\n"
_KILL_DELAY_SECONDS = 5
_POLL_SECONDS = 0.02


class Refusal(Exception):
    def __init__(self, message, status=1):
        super().__init__(message)
        self.status = status


def complain(message):
    print(message, file=sys.stderr)


def read(path):
    with open(path) as file:
        return file.read()


class Server:
    """A job is a dict. Its phase is queued, running or ended, and its status is negative after a signal."""

    def __init__(self, folder):
        self.folder = folder

    def quirk(self, name):
        """Its value, or None when it is off."""
        try:
            return read(f"{self.folder}/quirks/{name}")
        except FileNotFoundError:
            return None

    def take_quirk(self, name):
        """For a quirk that shows only once."""
        try:
            os.unlink(f"{self.folder}/quirks/{name}")
        except FileNotFoundError:
            return False
        return True

    def jobs(self):
        names = [name for name in os.listdir(f"{self.folder}/jobs") if name.endswith(".json")]
        return {number: self.job(number) for number in sorted(int(name[:-5]) for name in names)}

    def listed(self):
        """The jobs as a status command sees them."""
        jobs = self.jobs()
        if self.quirk("forget") is not None:
            jobs = {number: job for number, job in jobs.items() if job["phase"] != "ended"}
        live = [number for number, job in jobs.items() if job["phase"] != "ended"]
        if live and self.take_quirk("omit_once"):
            del jobs[live[0]]
        return jobs

    def job(self, number):
        return json.loads(read(self._path(number, "json")))

    def save(self, job):
        path = self._path(job["number"], "json")
        with open(f"{path}.new", "w") as file:
            json.dump(job, file)
        os.rename(f"{path}.new", path)

    def submit(self, script, variables, **job):
        """`variables` gives the job's environment from its number. `job` has output, error and folder."""
        with open(f"{self.folder}/counter", "a") as counter:
            fcntl.flock(counter, fcntl.LOCK_EX)
            number = 101 + os.fstat(counter.fileno()).st_size
            counter.write(".")
        with open(self._path(number, "sh"), "w", opener=lambda p, flags: os.open(p, flags, 0o700)) as file:
            file.write(script if script.startswith("#!") else f"#!/bin/sh\n{script}")
        login = {"PATH": "/usr/bin:/bin", "HOME": self.folder, "USER": USER, "LOGNAME": USER}
        job.update(number=number, phase="queued", status=None, cause="", variables=login | variables(number))
        self.save(job)
        if os.fork() == 0:
            try:
                self._supervise(job)
            finally:
                os._exit(0)
        return job

    def cancel(self, number):
        with open(self._path(number, "cancel"), "w"):
            pass

    def _path(self, number, ending):
        return f"{self.folder}/jobs/{number}.{ending}"

    def _supervise(self, job):
        os.setsid()
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        while self.quirk("full") is not None and not self._cancelled(job):
            time.sleep(_POLL_SECONDS)
        if self._cancelled(job):
            job.update(cause="cancelled")
        else:
            self._run(job)
        self.save(job | {"phase": "ended"})

    def _cancelled(self, job):
        return os.path.exists(self._path(job["number"], "cancel")) or not os.path.isdir(self.folder)

    def _run(self, job):
        pid = os.fork() or self._become(job)
        # In both processes, so that the group exists whichever runs first.
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        self.save(job | {"phase": "running"})
        started, signalled = time.monotonic(), None
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            now = time.monotonic()
            late = self.quirk("time_is_up") is not None or now - started > (job.get("seconds") or now)
            if signalled is None and (late or self._cancelled(job)):
                job["cause"], signalled = "walltime" if late else "cancelled", now
                for number in job.get("signals", [signal.SIGTERM]):
                    self._signal(pid, number)
            elif signalled is not None and now - signalled > _KILL_DELAY_SECONDS:
                self._signal(pid, signal.SIGKILL)
            time.sleep(_POLL_SECONDS)
        self._signal(pid, signal.SIGKILL)
        job["status"] = os.waitstatus_to_exitcode(ended[1])

    def _become(self, job):
        try:
            os.setpgid(0, 0)
            for number in (signal.SIGINT, signal.SIGPIPE):
                signal.signal(number, signal.SIG_DFL)
            os.chdir(job["folder"])
            for stream, path in ((1, job["output"]), (2, job["error"])):
                os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), stream)
            script = self._path(job["number"], "sh")
            os.execve(script, [script], job["variables"])
        finally:
            os._exit(127)

    @staticmethod
    def _signal(group, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, number)


def leading_directives(script, prefix):
    """What follows `prefix` on the lines before the first command."""
    for line in script.split("\n"):
        if line.startswith(prefix):
            yield line[len(prefix) :]
        elif line.strip() and not line.startswith("#"):
            return


def parse_options(words, valued, flags, refuse):
    """Returns the (option, value) pairs in order, and the operands."""
    words, found = list(words), []
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if option in flags:
            found.append((option, ""))
        elif option in valued and words:
            found.append((option, words.pop(0)))
        else:
            raise refuse(option)
    return found, words
