"""Names in the file catalogue, and patterns over them."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from dirac_wms.core.errors import BadInput, NotPermitted

MAX_BYTES = 1000
_WILDCARD = re.compile(r"[*?\[]")
_SCHEME = re.compile(r"lfn?:", re.IGNORECASE)


def is_logical(text: str) -> bool:
    """Whether it is marked as a logical name, as it must be in a sandbox or in OutputData."""
    return _SCHEME.match(text) is not None


def is_pattern(name: str) -> bool:
    return name.endswith("/") or _WILDCARD.search(name) is not None


def clean(text: str, patterns: bool = False) -> str:
    """The name without `LFN:` and doubled slashes."""
    name = re.sub("/+", "/", text[text.index(":") + 1 :] if is_logical(text) else text)
    if not name.startswith("/"):
        problem = "must start with /"
    elif not name.isprintable():
        problem = "has a control character"
    elif len(name.encode()) > MAX_BYTES:
        problem = f"is longer than {MAX_BYTES} bytes"
    elif not {".", ".."}.isdisjoint(name.split("/")):
        problem = "has a `.` or `..` in its path"
    elif is_pattern(name) and not patterns:
        problem = "must name one file, with no * ? [ and no / at its end"
    else:
        return name
    raise BadInput(f"the logical name {text[:200]!r} {problem}")


def home(group: str, owner: str) -> str:
    return f"/{group}/user/{owner}"


def require_writable(name: str, owner: str) -> None:
    """Any free name can be taken, except in another user's home."""
    parts = name.split("/")
    if len(parts) > 3 and parts[2] == "user" and parts[3] != owner:
        raise NotPermitted(f"{name} is in the folder of another user, {parts[3]}")


def fixed_start(pattern: str) -> str:
    """What every match starts with."""
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def fixed_end(pattern: str) -> str:
    """What every match ends with."""
    return re.split(r"[*?\[\]/]", pattern)[-1]


def folder(name: str) -> str:
    """With its last slash."""
    return name[: name.rindex("/") + 1]


def folders_above(name: str) -> Iterator[str]:
    return (name[: slash.end()] for slash in re.finditer("/", name))


def matches(pattern: str, name: str) -> bool:
    """`*`, `?` and `[...]` stay within one part of the path. `**`, or a `/` at the end, spans folders."""
    parts = name.split("/")
    reached = {0}
    for step in (f"{pattern}**" if pattern.endswith("/") else pattern).split("/"):
        if step == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(parts) and fnmatchcase(parts[n], step)}
        if not reached:
            return False
    return len(parts) in reached
