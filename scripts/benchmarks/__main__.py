"""Runs the benchmarks, and prints each figure beside its target. Run it on a quiet machine."""

import argparse
import importlib
import os
import platform
from pathlib import Path

# Each module here that has a `run` function is a part.
PARTS = {
    path.stem.replace("_", "-"): f"scripts.benchmarks.{path.stem}"
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if "\ndef run() " in path.read_text()
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - PARTS.keys():
        parser.error(f"there is no part called {min(unknown)}")
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    for name in names:
        print(f"\n{name}", flush=True)
        importlib.import_module(PARTS[name]).run()


main()
