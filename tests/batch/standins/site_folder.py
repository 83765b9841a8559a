"""Installs one system's stand-in commands in a folder, and lets a test see and steer them."""

import json
import os
import shlex
import sys
import time
from pathlib import Path

from tests.batch.standins.queue_server import Server

COMMANDS = {
    "pbs": ("qsub", "qstat", "qdel", "pbsnodes"),
    "torque": ("qsub", "qstat", "qdel", "pbsnodes"),
    "lsf": ("bsub", "bjobs", "bkill", "bhosts", "bqueues", "bparams", "lshosts"),
    "loadleveler": ("llsubmit", "llq", "llcancel", "llstatus"),
    "bqs": ("qsub", "qjob", "qdel"),
}


class StandIn:
    """Quirks for all: banner, down, full (nothing starts), forget (ended jobs), omit_once (a live job),
    state (shown for every job), time_is_up and short_id."""

    def __init__(self, system, folder):
        self.folder = folder
        self.server = Server(str(folder))
        for name in ("bin", "jobs", "quirks"):
            (folder / name).mkdir(parents=True)
        (folder / "calls").touch()
        for command in COMMANDS[system]:
            words = [sys.executable, "-ES", Path(__file__).with_name("command.py"), folder, system, command]
            self.replace(command, f'exec {shlex.join(map(str, words))} "$@"')
        self.environment = {"PATH": f"{folder}/bin:{os.environ['PATH']}"}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        deadline = time.monotonic() + 60
        # An agent may still be submitting.
        while alive := [number for number, job in self.server.jobs().items() if job["phase"] != "ended"]:
            for number in alive:
                self.server.cancel(number)
            assert time.monotonic() < deadline, "the stand-in's jobs didn't end"
            time.sleep(0.02)

    def replace(self, command, shell_text):
        path = self.folder / "bin" / command
        path.write_text(f"#!/bin/sh\n{shell_text}\n")
        path.chmod(0o755)

    def switch_on(self, quirk, value=""):
        (self.folder / "quirks" / quirk).write_text(value)

    def switch_off(self, quirk):
        (self.folder / "quirks" / quirk).unlink()

    def job(self, name):
        """What the system understood of the one job with this name."""
        (found,) = (job for job in self.server.jobs().values() if job["name"] == name)
        return found

    def calls(self):
        return [json.loads(line) for line in (self.folder / "calls").read_text().splitlines()]
