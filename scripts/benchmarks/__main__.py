"""Runs the benchmarks, and prints each figure beside its target. Run it on a quiet machine."""

import argparse
import os
import platform

from scripts.benchmarks import batch, campaigns, large_file, many_batch_jobs, responsiveness, short_jobs

PARTS = {
    "short-jobs": short_jobs.run,
    "responsiveness": responsiveness.run,
    "campaigns": campaigns.run,
    "large-file": large_file.run,
    "slurm": batch.run,
    "many-batch-jobs": many_batch_jobs.run,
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
        PARTS[name]()


main()
