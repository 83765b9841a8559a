"""Runs the fuzzers, one at a time. It exits with 1 if any finds a fault."""

import argparse
import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from scripts.fuzzers import api, values
from tests.support.fuzzing import TARGETS
from tests.support.mariadb import MariaDB

_NAMES = [*TARGETS, "api", "operation-values", "sync-values"]


def reader(name: str, seconds: int, folder: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "scripts.fuzzers.readers", name, str(seconds), str(folder)]
    if subprocess.run(command, check=False).returncode:
        yield "the fuzzer crashed, hung or ran out of memory"
    yield from (f"this input fails: {path}" for path in (folder / "found").glob("*"))


def main() -> int:
    parser = argparse.ArgumentParser("scripts/fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(_NAMES)}; by default all")
    parser.add_argument("--seconds", type=int, default=120, help="for each, except the two that try a list")
    parser.add_argument(
        "--mariadb", action="store_true", help="start a MariaDB, and use it instead of SQLite"
    )
    parser.add_argument("--folder", type=Path, default=Path(".fuzz"), help="for the corpus and what is found")
    args = parser.parse_args()
    if unknown := set(args.names).difference(_NAMES):
        parser.error(f"there is no fuzzer called {', '.join(sorted(unknown))}")
    faults = 0
    with contextlib.ExitStack() as stack:
        if mariadb := args.mariadb and MariaDB():
            stack.callback(mariadb.remove)
        for name in args.names or _NAMES:
            url = mariadb.new_database() if mariadb else None
            if name in TARGETS:
                found = reader(name, args.seconds, args.folder / name)
            elif name == "api":
                found = api.schemathesis(url, args.seconds)
            else:
                found = values.syncs(url) if name == "sync-values" else values.operations(url)
            for fault in found:
                faults += 1
                print(f"FAULT in {name}: {fault}", flush=True)
    print(f"{faults} faults")
    return 1 if faults else 0


sys.exit(main())
