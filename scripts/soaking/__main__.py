"""Runs a split campaign on real processes under faults, and has an independent checker judge the result."""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dirac_wms.core.errors import WmsError
from scripts.soaking import machines
from scripts.soaking.checker import Checker
from scripts.soaking.faults import KINDS, Fault, Saboteur, schedule
from scripts.soaking.grid import Grid, unfenced_copy
from scripts.soaking.machines import TOP, within
from scripts.soaking.user import EVIDENCE, User

_AT_ONCE = 2
_UNFINISHED = "SELECT id FROM jobs WHERE state NOT IN ('Outputready', 'Failed', 'Killed') LIMIT 1"
_PASSED, _FAILED, _BROKEN = 0, 1, 2


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    add = parser.add_argument
    add("database", choices=["sqlite", "mariadb"], help="MariaDB gets two servers")
    add("--seed", type=int, default=1, help="fixes the faults' order, victims and lengths (default 1)")
    add("--subjobs", type=int, default=20_000, metavar="N", help="default 20000")
    add("--rounds", type=int, default=6, metavar="N", help="of one fault of each kind (default 6)")
    add("--faults", nargs="+", choices=KINDS, default=KINDS, metavar="KIND", help=", ".join(KINDS))
    add(
        "--lease",
        type=float,
        default=5,
        metavar="SECONDS",
        help="a fault lasts 0.2 to 1.6 of these (default 5)",
    )
    add("--timeout", type=float, default=1800, metavar="SECONDS", help="for the whole run (default 1800)")
    add("--no-fencing", action="store_true", help="run a patched copy of the package, which should fail")
    add("--keep", type=Path, metavar="DIR", help="a new folder for the logs, the evidence and the databases")
    options = parser.parse_args()
    if not (2 <= options.subjobs <= 50_000 and 0 <= options.rounds <= 1000 and options.lease >= 1):
        parser.error("it takes 2 to 50000 subjobs, at most 1000 rounds, and a lease of at least 1 s")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists already")
    if os.geteuid():
        parser.error("it needs root, for namespaces and file systems of its own")
    programs = ["ip", "mount", "nsenter", "setpriv", "unshare"]
    for name in programs + ["mariadbd", "mariadb-install-db"] * (options.database == "mariadb"):
        if not shutil.which(name):
            parser.error(f"{name} is not installed")
    return options


class Soak:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._began = options, time.monotonic()
        on_mariadb = options.database == "mariadb"
        kinds = [kind for kind in dict.fromkeys(options.faults) if on_mariadb or kind != "restart-mariadb"]
        self._plan = schedule(options.seed, kinds, options.rounds)
        self._caused = Counter(dict.fromkeys(kinds, 0))
        self._grid = Grid(on_mariadb, options.lease, unfenced_copy() if options.no_fencing else None)
        self._user, self._saboteur = User(self._grid, options.subjobs), Saboteur(self._grid)

    def run(self) -> None:
        grid, user = self._grid, self._user
        campaign = user.submit_campaign()
        self._kill_servers_during("splitting", "SELECT 1 FROM progress WHERE created BETWEEN 1 AND total - 1")
        with ThreadPoolExecutor(1) as beside:
            submitting = beside.submit(user.submit_lone_jobs)
            try:
                self._cause_faults()
            finally:
                user.declare_calm()
            submitting.result()
        self._say("the faults are over")
        if self._wait(lambda: grid.ask(_UNFINISHED) == []):
            self._say("every job has ended")
            # A job is archived once its lost attempts' pilots have reported or left.
            for site in grid.sites:
                site.agent.stop()
            self._kill_servers_during(
                "archiving", f"SELECT 1 FROM departures WHERE job_id = {campaign} AND cleared"
            )
            if self._wait(lambda: grid.ask("SELECT id FROM jobs LIMIT 1") == []):
                self._say("every job is archived")
        try:
            user.fetch_results(campaign)
        except WmsError as error:
            self._say(f"the results can't be fetched: {error}")

    def report(self) -> bool:
        checker = Checker(EVIDENCE, *self._grid.urls)
        logs = {daemon: daemon.log.read_text(errors="replace") for daemon in self._grid.daemons}
        _table("Faults caused while work remained", self._caused)
        for daemon in logs:
            daemon.look()
        _table(
            "Exits that nobody asked for", {daemon.name: len(daemon.exits) for daemon in logs if daemon.exits}
        )
        _table("Tracebacks", {d.name: n for d, log in logs.items() if (n := log.count("\nTraceback "))})
        _table("Work", checker.figures())
        # MariaDB may stop on a full disk, which is one more outage for the rest to wait out.
        exits = [text for daemon in logs if daemon is not self._grid.mariadb for text in daemon.exits]
        verdicts = checker.verdicts() | {"no server or agent exited by itself": exits}
        print()
        for claim, findings in verdicts.items():
            print(f"{'FAILS' if findings else 'holds'}: {claim}", *findings, sep="\n    ")
        self._say("FAILED" if any(verdicts.values()) else "passed")
        return not any(verdicts.values())

    def _cause_faults(self) -> None:
        """They are spread over the campaign, however fast the machine is."""
        user, share = self._user, self._user.subjobs / (len(self._plan) + 1)
        room, started = threading.Semaphore(_AT_ONCE), []
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for number, fault in enumerate(self._plan, 1):
                room.acquire()
                user.allow(int((number + 1) * share))
                if not self._wait(lambda: user.furthest_begun() >= int((number - 0.5) * share)):  # noqa: B023
                    break
                started.append(pool.submit(self._cause, fault))
                started[-1].add_done_callback(lambda _: room.release())
        for each in started:
            each.result()

    def _cause(self, fault: Fault) -> None:
        self._say(f"{fault.kind}, at subjob {self._user.furthest_begun()}")
        has_work = bool(within(5 * self._options.lease, lambda: self._grid.ask(_UNFINISHED)))
        hit = self._saboteur.cause(fault)
        self._caused[fault.kind] += hit and has_work

    def _kill_servers_during(self, what: str, is_under_way: str) -> None:
        """A small campaign is through these steps before they can be hit."""
        if "kill-server" not in self._caused or self._options.subjobs < 2000:
            return
        if within(180, lambda: self._grid.ask(is_under_way)):
            with contextlib.ExitStack() as dead:
                for server in self._grid.servers.values():
                    dead.enter_context(server.killed())
                self._caused[f"kill all servers in mid-{what}"] += bool(self._grid.ask(is_under_way))

    def _wait(self, condition) -> bool:
        """It leaves a tenth of the time for the checker."""
        if not (met := within(self._began + 0.9 * self._options.timeout - time.monotonic(), condition)):
            self._say("out of time")
        return met

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:6.1f} s  {text}\n", end="", flush=True)


def _table(title: str, counts: dict[str, int]) -> None:
    print(f"\n{title}", *(f"  {name:<52}{count:>7}" for name, count in counts.items() or ()), sep="\n")
    if not counts:
        print("  none")


def leave(code: int, keep: Path | None) -> None:
    """At once, whatever threads are doing. The namespaces go with this process."""
    if code != _PASSED and not keep:
        for log in sorted(TOP.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-1500:]}", file=sys.stderr)
        with contextlib.suppress(OSError):
            folder = tempfile.mkdtemp(prefix="soak-logs-")
            print(f"The whole logs are in {folder}")
            for log in TOP.glob("*.log"):
                shutil.copy(log, folder)
    if keep:
        with contextlib.suppress(shutil.Error):  # sockets, and files that go meanwhile
            shutil.copytree(TOP, keep, symlinks=True)
    sys.stdout.flush()
    os._exit(code)


def main() -> None:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    options = read_options()
    if not machines.is_enclosed():
        machines.start_again_enclosed()

    def give_up() -> None:
        print(f"The soak did not end within {options.timeout:g} s")
        leave(_FAILED, options.keep)

    threading.Timer(options.timeout, give_up).start()
    try:
        machines.lay_foundations()
        soak = Soak(options)
        soak.run()
        code = _PASSED if soak.report() else _FAILED
    except BaseException:
        traceback.print_exc()
        code = _BROKEN
    leave(code, options.keep)


main()
