"""Shows where a file came from, as a tree."""

import shlex
from collections.abc import Iterator

from dirac_wms.client.provenance import Record, command_text

_STATES = {"stored": "", "lost": ", lost", "replaced": ", since replaced", "removed": ", since removed"}
# Deeper levels keep this indent, or a long chain would be mostly blanks.
_DEEPEST = 30


def trace_lines(traced: Record) -> Iterator[str]:
    """A file or an attempt that several others share is spelled out once."""
    files = {_version(file): file for file in traced["Files"]}
    attempts = {(attempt["JobID"], attempt["Attempt"]): attempt for attempt in traced["Attempts"]}
    is_mended = any(attempt["Version"] > 1 for attempt in attempts.values())
    seen: set[tuple[int, int]] = set()
    stack: list[tuple[int, str, Record]] = [(0, "", traced["Files"][0])]
    while stack:
        depth, verb, node = stack.pop()
        indent = "  " * min(depth, _DEEPEST)
        if "Name" in node:
            file = files[_version(node)]
            yield f"{indent}{verb}{_file_text(file)}"
            if file["MadeBy"]:
                stack.append((depth + 1, "made by ", file["MadeBy"]))
            continue
        key = (node["JobID"], node["Attempt"])
        attempt, start = attempts.get(key), f"{indent}{verb}job {key[0]}, attempt {key[1]}"
        if not attempt or key in seen:
            yield f"{start} ({'see above' if attempt else 'not followed'})"
            continue
        seen.add(key)
        version = f", version {attempt['Version']}" if is_mended else ""
        yield f"{start}{version}, of {attempt['Owner']}{_kinship(attempt)}"
        yield from (f"{indent}  {line}" for line in _details(attempt))
        stack += ((depth + 1, "read the output of ", job) for job in reversed(attempt["InputJobs"]))
        stack += ((depth + 1, "read ", file) for file in reversed(attempt["InputFiles"]))


def _version(file: Record) -> tuple[str, str]:
    return file["Name"], file["SHA256"] or file.get("Adler32", "")


def _file_text(file: Record) -> str:
    size = "" if file["Size"] is None else f"{file['Size']:,} bytes, "
    origin = "" if file["MadeBy"] else ", not made by a job"
    checksum = (
        f"adler32 {file['Adler32']}" if "Adler32" in file else f"sha256 {file['SHA256'][:16] or 'unknown'}"
    )
    return f"{file['Name']} ({size}{checksum}{_STATES[file['State']]}{origin})"


def _kinship(attempt: Record) -> str:
    if attempt["Repeats"]:
        return f", repeating job {attempt['Repeats']['JobID']}"
    kind = "merge" if attempt["IsMerge"] else "subjob"
    return f", a {kind} of {attempt['ParentID']}" if attempt["ParentID"] else ""


def _details(attempt: Record) -> Iterator[str]:
    if not (details := attempt.get("Details")):
        return
    batch = f" as batch job {details['BatchID']}" if details["BatchID"] else ""
    started, ended = ((details[end] or "now")[:19].replace("T", " ") for end in ("Started", "Ended"))
    node = details["WorkerNode"] or "an unknown node"
    yield f"at {details['Site']}/{details['CE']} on {node}{batch}, {started} to {ended} UTC"
    yield f"ran {command_text(details)}" + (f" in {details['Container']}" if details["Container"] else "")
    if details["Environment"]:
        yield f"with {shlex.join(f'{name}={value}' for name, value in details['Environment'].items())}"
    for file in details["Sandbox"]:
        yield f"shipped {file['Name']} (archive sha256 {file['SHA256'][:16]})"
    for url in details["URLs"]:
        yield f"fetched {url}"
