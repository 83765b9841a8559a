"""Finds, removes, describes and replicates catalogue files by name, folder or pattern."""

import math
import time
from collections.abc import Iterator, Sequence

from dirac_wms.client.session import Session
from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, NotFound, TimedOut, WmsError
from dirac_wms.core.limits import METADATA_VALUES, PAGE_ROWS
from dirac_wms.core.metadata import Metadata
from dirac_wms.core.records import DataRecord

# The states of a replica that the server will read from.
USABLE = ("good", "suspect", "unchecked")
# In one transaction, so that no job sees a part of them. The longest names must fit a request.
_REMOVED_AT_ONCE = 50_000
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0


def matching(
    session: Session, pattern: str, where: str | None = None, current: bool = False
) -> Iterator[DataRecord]:
    """By name. Raises NotFound if there is none, unless `pattern` is the whole catalogue.

    With `where` it does so only if the pattern has no files at all, and `current` refuses an outdated
    file even if the query leaves it out.
    """
    if where is not None and not where.strip():
        raise BadInput("the query is empty")
    pattern = logical_names.clean(pattern, patterns=True)
    found = False
    for file in session.pages(
        "listData", {"pattern": pattern, **({"where": where, "current": current} if where else {})}, start=""
    ):
        found = True
        yield file
    if not (found or where) and pattern != "/":
        raise NotFound(f"the catalogue has no file that matches {pattern}")


def find(session: Session, patterns: Sequence[str], where: str | None = None) -> Iterator[DataRecord]:
    """Each file once, however many patterns it matches."""
    seen, found = set[str](), False
    for pattern in patterns:
        for file in matching(session, pattern, where):
            if file["Name"] not in seen:
                found = True
                yield file
                if len(patterns) > 1:
                    seen.add(file["Name"])
    if where and not found:
        raise none_match(patterns, where)


def none_match(patterns: Sequence[str], where: str) -> NotFound:
    return NotFound(f"no file in {', '.join(patterns)[:200]} matches the query {where[:200]}")


def set_metadata(
    session: Session, patterns: Sequence[str], metadata: Metadata, unset: Sequence[str], where: str | None
) -> list[str]:
    if not (metadata or unset):
        raise BadInput("there is no key to set or to unset")
    names, known = [], set[str]()
    for file in find(session, patterns, where):
        names.append(file["Name"])
        known.update(map(str.lower, file["Metadata"]))
    for some in _batches(names, min(_REMOVED_AT_ONCE, METADATA_VALUES // (len(metadata) + len(unset)) or 1)):
        session.call("setMetadata", names=some, metadata=metadata, unset=list(unset))
    for key in (key for key in unset if key.lower() not in known):
        session.listener.warned(f"none of these files had the metadata key {key}")
    return names


def remove(
    session: Session, patterns: Sequence[str], element: str, recursive: bool, only_gaps: bool
) -> list[str]:
    """Gaps go with the files, and last, so that no job takes what is left for the whole."""
    if only_gaps and element:
        raise BadInput("a gap is on no storage element")
    names: dict[str, None] = {}
    gaps: dict[str, NotFound | None] = {}  # with what is wrong if there are none
    for pattern in (logical_names.clean(pattern, patterns=True) for pattern in patterns):
        if pattern == "/":
            raise BadInput("/ is the whole catalogue: name the folders that should go")
        if only_gaps:
            gaps[pattern] = NotFound(f"no job of yours has ended without writing {pattern}")
            continue
        try:
            names |= dict.fromkeys(_removable(session, pattern, element, recursive))
            gaps[pattern] = None
        except NotFound as error:
            gaps[pattern] = error
    for pattern, missing in gaps.items():
        if missing and (element or not _remove_gaps(session, pattern, recursive or only_gaps)):
            raise missing
    for some in _batches(list(names), _REMOVED_AT_ONCE):
        session.call_once("removeData", names=some, element=element)
    for pattern, missing in gaps.items():
        if not (missing or element or pattern in names):
            _remove_gaps(session, pattern, recursive)
    return list(names)


def _removable(session: Session, pattern: str, element: str, recursive: bool) -> list[str]:
    is_wild = logical_names.fixed_start(pattern) != pattern
    spans_folders = not is_wild or pattern.endswith("/") or "**" in pattern.split("/")
    chosen = []
    for file in matching(session, pattern):
        if file["Name"] != pattern and spans_folders and not recursive:
            raise BadInput(f"{pattern} stands for whole folders, and removing those needs -r")
        if not element or any(replica["Element"] == element for replica in file["Replicas"]):
            chosen.append(file["Name"])
    if not chosen:
        # With no names the server only checks the element, and it knows the nearest name.
        session.call("removeData", names=[], element=element)
        raise NotFound(f"{pattern} has no replica on {element}")
    return chosen


def _remove_gaps(session: Session, pattern: str, recursive: bool) -> bool:
    # `**` also matches no part at all, so this is the name itself and all below it.
    below = "/**" if recursive and not logical_names.is_pattern(pattern) else ""
    try:
        count = session.call("removeGaps", pattern=pattern + below)
    except NotFound:
        return False
    session.listener.warned(f"forgot {count:,} of the names in {pattern} that ended jobs were to write")
    return True


def replicate(
    session: Session, patterns: Sequence[str], element: str, wait: bool, timeout_seconds: float | None
) -> list[DataRecord]:
    deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
    covered = {pattern: {file["Name"] for file in matching(session, pattern)} for pattern in patterns}
    names = sorted(set().union(*covered.values()))
    for some in _batches(names):
        session.call("replicateData", names=some, element=element)
    files: dict[str, DataRecord] = {}
    pending, pause_seconds = set(names), _FIRST_PAUSE_SECONDS
    while True:
        stale = [pattern for pattern, own in covered.items() if not pending.isdisjoint(own)]
        fresh = {file["Name"]: file for file in find(session, stale) if file["Name"] in pending}
        if removed := pending - fresh.keys():
            raise NotFound(f"{min(removed)} was removed from the catalogue while it was being copied")
        files |= fresh
        pending = {name for name, file in fresh.items() if _state(file, element) == "copying"}
        if not wait:
            return [files[name] for name in names]
        if not pending:
            return _all_copied([files[name] for name in names], element)
        session.listener.progressed(f"Copying to {element}", len(names) - len(pending), len(names))
        if time.monotonic() >= deadline:
            raise TimedOut(f"timed out with {len(pending):,} of {len(names):,} copies left; they go on")
        time.sleep(max(0.0, min(pause_seconds, deadline - time.monotonic())))
        pause_seconds = min(pause_seconds * 1.5, _LONGEST_PAUSE_SECONDS)


def _state(file: DataRecord, element: str) -> str:
    return next((replica["State"] for replica in file["Replicas"] if replica["Element"] == element), "")


def _all_copied(files: list[DataRecord], element: str) -> list[DataRecord]:
    failed = [file for file in files if _state(file, element) not in USABLE]
    if not failed:
        return files
    errors = (replica["Error"] for replica in failed[0]["Replicas"] if replica["Element"] == element)
    cause = next(errors, "") or "the copy was removed or damaged as soon as it was made"
    more = f" and {len(failed) - 1:,} more" if len(failed) > 1 else ""
    raise WmsError(
        f"copying {failed[0]['Name']}{more} to {element} failed: {cause}",
        names=[file["Name"] for file in failed],
    )


def _batches(names: list[str], size: int = PAGE_ROWS) -> Iterator[list[str]]:
    return (names[start : start + size] for start in range(0, len(names), size))
