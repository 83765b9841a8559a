"""What people see on a terminal, and that none of it reaches a pipe."""

import os
import pty
import re
import select
import termios
import time
from contextlib import suppress

import pytest

from tests.e2e.relay import Relay
from tests.support.cluster import until

pytestmark = pytest.mark.e2e

ESCAPE = re.compile(r"\x1b\[[0-9;?]*[a-zA-Z]")
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


class Terminal:
    def __init__(self, cluster, *words, env=None):
        self._master, slave = pty.openpty()
        termios.tcsetwinsize(slave, (40, 160))
        env = {"TERM": "xterm", "NO_COLOR": None, "COLUMNS": None, **(env or {})}
        streams = {"stdin": slave, "stdout": slave, "stderr": slave}
        self.process = cluster.spawn(*words, env=env, start_new_session=True, **streams)
        os.close(slave)
        self._data = b""

    def expect(self, text):
        until(lambda: text in ESCAPE.sub("", self._read()), f"{text!r} on the terminal")

    def type(self, text):
        os.write(self._master, text.encode())

    def finish(self, code=0):
        until(lambda: self._read() is not None and self.process.poll() is not None, "the command to end")
        shown = self._read()
        os.close(self._master)
        assert self.process.returncode == code, shown
        return shown

    def _read(self):
        with suppress(OSError):
            while select.select([self._master], [], [], 0)[0] and (data := os.read(self._master, 65536)):
                self._data += data
        return self._data.decode(errors="replace")


def test_wait_shows_a_parents_percentages_as_they_change(site):
    script = f"[ $1 = quick ] || until [ -e {site.work}/go ]; do sleep 0.05; done"
    parent = site.submit(site.script_job(script, 'Arguments = "%s"; Parameters = {"quick", "slow"};'))
    terminal = Terminal(site, "wait", parent)
    terminal.expect("50% Outputready, 50% Running")
    (site.work / "go").touch()
    shown = terminal.finish()
    assert "━" in shown and shown.rindex(SHOW_CURSOR) > shown.rindex(HIDE_CURSOR)
    assert "Status=\x1b[32mOutputready\x1b[0m;" in shown
    assert "\x1b" not in Terminal(site, "status", parent, env={"NO_COLOR": "1"}).finish()
    piped = site.cli("wait", parent, env={"FORCE_COLOR": "1"})
    assert "\x1b" not in piped.stdout and piped.stderr == ""


def test_wait_shows_the_time_left_and_the_causes_of_failures(site):
    script = f"[ $1 = slow ] || exit 9; until [ -e {site.work}/go ]; do sleep 0.05; done"
    parent = site.submit(site.script_job(script, 'Arguments = "%s"; Parameters = {"a", "b", "slow"};'))
    terminal = Terminal(site, "wait", parent)
    terminal.expect("2 subjobs failed, such as")
    terminal.expect(" left")
    (site.work / "go").touch()
    terminal.finish(code=1)


def test_slow_transfers_get_a_bar(site):
    (site.work / "noise").write_bytes(os.urandom(2 << 20))
    jdl = site.script_job("true", 'InputSandbox = "noise"; OutputSandbox = "noise";')

    def delay_the_first_reply(request, reply):
        if not reply and request.startswith((b"POST /api/v1/whoAmI", b"POST /api/v1/getJobOutputs")):
            time.sleep(0.5)

    with Relay(site, delay_the_first_reply) as relay:
        shown = Terminal(site, "submit", jdl, env={"DIRAC_WMS_URL": relay.url}).finish()
        assert "Uploading input" in shown
        job = re.search(r"JobID = (\d+)", shown)[1]
        site.cli("wait", job)
        assert (
            f"Downloading job {job}"
            in Terminal(site, "output", job, env={"DIRAC_WMS_URL": relay.url}).finish()
        )


def test_tables_and_logs_show_a_jobs_text_as_text(site):
    job = site.submit(site.script_job(r"printf 'a\033]0;title\007b\n'", 'JobName = "[red]x[/red] :fire:";'))
    site.cli("wait", job)
    table = Terminal(site, "jobs").finish()
    assert "──" in table and "[red]x[/red] :fire:" in table
    assert Terminal(site, "logs", job).finish() == "a\\x1b]0;title\\x07b\r\n"
    assert site.cli("logs", job).stdout == "a\x1b]0;title\x07b\n"


def test_login_asks_for_the_string_and_doesnt_echo_it(site):
    login = site.cli("token", "create", "ana", "--login").stdout
    terminal = Terminal(site, "login")
    terminal.expect("login string")
    terminal.type(login)
    shown = terminal.finish()
    assert "as ana" in shown and login.strip() not in shown
