"""What the pilot makes of a merge that has run: its status, and the files that it is to send."""

from __future__ import annotations

import glob
import os
from collections.abc import Container, Iterable, Mapping, Sequence

from dirac_wms.wire.staging import PARTS_SUFFIX, MergeSummary

_NAMES_SHOWN = 3


def status(summary: MergeSummary, has_outputs: bool) -> str:
    """It starts with `Merged` only if nothing is left in parts."""
    files, unchanged = summary["Files"], summary["Unchanged"]
    packed = [name for name, file in files.items() if file["Method"] == "parts"]
    notes = []
    if packed:
        first = files[packed[0]]
        notes.append(f"{_some(packed)} left in parts, as in {first['Path']}, since {first['Reason']}")
    if objects := [f"{each} in {name}" for name, file in files.items() for each in file.get("NotAdded", ())]:
        notes.append(f"{_some(objects)} left with a cycle for each part, since hadd can't add such objects")
    if left := summary["InCatalogue"]:
        notes.append(f"{_some(left)} left in parts in the catalogue, since there is no MergeOutputData")
    if notes:
        return f"{'Partly merged' if len(files) > len(packed) else 'Not merged'}: {'; '.join(notes)}"
    alone = f"{unchanged:,} {'file' if unchanged == 1 else 'files'} that one subjob alone made"
    if files or not has_outputs:
        return f"Merged, and collected {alone}" if unchanged else "Merged"
    return f"Collected {alone}, with nothing to merge" if unchanged else "Not merged: no subjob gave a file"


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"{', '.join(names[:_NAMES_SHOWN])}{more} {'is' if len(names) == 1 else 'are'}"


def as_merged(patterns: Iterable[str], results: Mapping[str, str]) -> list[str]:
    """Where the pilot's own merge left the outputs that these name, with or without their folders."""
    found = []
    for pattern in patterns:
        base = os.path.basename(pattern) or pattern
        if glob.escape(pattern) != pattern:
            found += [
                name + suffix for name in dict.fromkeys((pattern, base)) for suffix in ("", PARTS_SUFFIX)
            ]
        elif path := results.get(os.path.normpath(pattern)):
            found.append(path)
        else:
            found += [path for name, path in results.items() if os.path.basename(name) == base] or [pattern]
    return found


def files_among(paths: Iterable[str], folder: str, leave_out: Container[str]) -> set[str]:
    """By their names in `folder`. No link is followed, so one to a folder counts as a file."""
    names, pending = set(), list(paths)
    while pending:
        path = pending.pop()
        if (name := os.path.relpath(path, folder)) in leave_out:
            continue
        if os.path.isdir(path) and not os.path.islink(path):
            pending += (entry.path for entry in os.scandir(path))
        else:
            names.add(name)
    return names


def standing_for_inputs(made: set[str], given: set[str]) -> set[str]:
    """Those of a program's files that the next merge can take in place of the program's inputs.

    Only files with the names of the inputs are known to be of their kind. Another may be a count, a mean or a
    time stamp, so then none is sent, and the next merge reads the inputs itself.
    """
    made = {name for name in made if name in given or not name.endswith(".log")}
    return made if made == given else set()
