"""Names in the file catalogue, and patterns over them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from dirac_wms.core.errors import BadInput, NotPermitted

MAX_BYTES = 1000
# No common file system takes a longer name for a file or a folder.
MAX_PART_BYTES = 255
_WILDCARD = re.compile(r"[*?\[]")
_SYMBOL = re.compile(r"\[!?+.[^]]*\]|.", re.DOTALL)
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


def clean_new(text: str, patterns: bool = False) -> str:
    """For a name that is to be made or staged. A stored file with a longer part can still be removed."""
    name = clean(text, patterns)
    if len(name.encode()) > MAX_PART_BYTES:
        for part in name.split("/"):
            if len(part.encode()) > MAX_PART_BYTES and not (patterns and is_pattern(part)):
                raise BadInput(
                    f"the logical name {text[:200]!r} has a part of {len(part.encode())} bytes, "
                    f"and a file or a folder can have at most {MAX_PART_BYTES}"
                )
    return name


def home(group: str, owner: str) -> str:
    return f"/{group}/user/{owner}"


def require_writable(name: str, owner: str) -> None:
    """Refuses a name in another's home: `/GROUP/user/ana`, or `/VO/user/a/ana`."""
    parts = name.split("/")
    if parts[2:] == ["user"]:
        raise NotPermitted(f"{name} is the folder of users' homes, and can't be a file")
    if len(parts) > 3 and parts[2] == "user" and parts[3] != owner:
        has_initial = len(parts) > 5 and parts[3] == parts[4][:1]
        if (holder := parts[4] if has_initial else parts[3]) != owner:
            raise NotPermitted(f"{name} is in the folder of another user, {holder}")


def fixed_start(pattern: str) -> str:
    """What every match starts with."""
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def fixed_end(pattern: str) -> str:
    """What every match ends with."""
    return re.split(r"[*?\[\]/]", pattern)[-1]


def folder(name: str) -> str:
    """With its last slash."""
    return name[: name.rindex("/") + 1]


def base_name(name: str) -> str:
    return name.rpartition("/")[2]


def shared_folder(patterns: Iterable[str]) -> str:
    """The deepest folder that holds every match of them all, with its last slash."""
    starts = [fixed_start(pattern) for pattern in patterns]
    return folder("/" + os.path.commonprefix(starts))[1:]  # noqa: RUF071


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


def overlap(first: str, second: str) -> bool:
    """Whether some name could match both. Each is a name or a pattern."""
    if not is_pattern(second):
        return matches(first, second)
    if not is_pattern(first):
        return matches(second, first)
    return _meet(_steps(first), _steps(second), "**", _parts_overlap)


def _steps(pattern: str) -> list[str]:
    """A final `**` needs a part to match, since a name is never a folder."""
    steps = (f"{pattern}**" if pattern.endswith("/") else pattern).split("/")
    return [*steps, "*"] if steps[-1] == "**" else steps


def _parts_overlap(first: str, second: str) -> bool:
    return _meet(_SYMBOL.findall(first), _SYMBOL.findall(second), "*", _symbols_overlap)


def _symbols_overlap(first: str, second: str) -> bool:
    """Two sets of characters are taken to share one."""
    if first != "?" and len(first) == 1:
        return fnmatchcase(first, second)
    return second == "?" or len(second) > 1 or fnmatchcase(second, first)


def _meet(first: Sequence[str], second: Sequence[str], star: str, agree: Callable[[str, str], bool]) -> bool:
    """Walks both in step, to see whether they can end together. `star` stands for any number of items."""
    seen, waiting = set(), [(0, 0)]
    while waiting:
        if (place := waiting.pop()) in seen:
            continue
        seen.add(place)
        i, j = place
        one, other = first[i : i + 1], second[j : j + 1]
        if star in one or star in other:
            waiting += [(i + 1, j)] * len(one) + [(i, j + 1)] * len(other)
        elif one and other and agree(one[0], other[0]):
            waiting.append((i + 1, j + 1))
    return (len(first), len(second)) in seen
