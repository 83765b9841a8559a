"""Names in the file catalogue, and patterns over them."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase, translate
from functools import lru_cache

from dirac_wms.core.errors import BadInput

MAX_BYTES = 1000
# No common file system takes a longer name for a file or a folder.
MAX_PART_BYTES = 255
_WILDCARD = re.compile(r"[*?\[]")
_SYMBOL = re.compile(r"\[!?+.[^]]*\]|.", re.DOTALL)
# Two patterns that take more comparisons than this to tell apart are taken to overlap.
_MOST_COMPARISONS = 2000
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
    return bool(matcher(pattern)(name)) if is_pattern(pattern) else pattern == name


@lru_cache(maxsize=1024)
def matcher(pattern: str) -> Callable[[str], object]:
    """It never goes back on a `*` or a `**`, so any number of them takes one pass over a name."""
    parts = ["**" if step == "**" else rf"(?!\Z){_part_expression(step)}(?:/|\Z)" for step in _steps(pattern)]
    return re.compile(_earliest(parts, "**", "(?:[^/]*/)*", r"(?<!/)\Z"), re.DOTALL).match


def _part_expression(part: str) -> str:
    symbols = ["*" if symbol == "*" else _symbol_expression(symbol) for symbol in _SYMBOL.findall(part)]
    return _earliest(symbols, "*", "[^/]*", "")


def _symbol_expression(symbol: str) -> str:
    if len(symbol) > 1:
        # What fnmatch makes of a set, without the group and the anchor around it.
        return "(?!/)" + translate(symbol).partition(":")[2].rpartition(")")[0]
    return "[^/]" if symbol == "?" else re.escape(symbol)


def _earliest(items: Sequence[str], star: str, anything: str, end: str) -> str:
    """What stands between two stars is matched as early as it can be, which leaves the most to the rest."""
    runs = [""]
    for item in items:
        if item == star:
            runs.append("")
        else:
            runs[-1] += item
    if len(runs) == 1:
        return runs[0] + end
    return runs[0] + "".join(f"(?>{anything}?{run})" for run in runs[1:-1] if run) + anything + runs[-1] + end


def overlap(first: str, second: str) -> bool:
    """Whether some name could match both. Each is a name or a pattern."""
    if not is_pattern(second):
        return matches(first, second)
    if not is_pattern(first):
        return matches(second, first)
    return _Comparison().meet(_steps(first), _steps(second), "**")


def _steps(pattern: str) -> list[str]:
    """A final `**` needs a part to match, since a name is never a folder."""
    steps = (f"{pattern}**" if pattern.endswith("/") else pattern).split("/")
    return [*steps, "*"] if steps[-1] == "**" else steps


def _symbols_overlap(first: str, second: str) -> bool:
    """Two sets of characters are taken to share one."""
    if len(first) == len(second) == 1:
        return first == second or "?" in (first, second)
    if first != "?" and len(first) == 1:
        return fnmatchcase(first, second)
    return second == "?" or len(second) > 1 or fnmatchcase(second, first)


class _Comparison:
    """Of two patterns: part by part, and within a part symbol by symbol."""

    def __init__(self) -> None:
        self._left = _MOST_COMPARISONS

    def meet(self, first: Sequence[str], second: Sequence[str], star: str) -> bool:
        """Whether they can end together. `star` stands for any number of items."""
        for _ in ("the start", "the end"):
            same = 0
            for one, other in zip(first, second, strict=False):
                if star in (one, other):
                    break
                if not self._agree(one, other, star):
                    return False
                same += 1
            first, second = first[same:][::-1], second[same:][::-1]
        return (star in first and star in second) or self._walk(first, second, star)

    def _agree(self, one: str, other: str, star: str) -> bool:
        if star == "*":
            return _symbols_overlap(one, other)
        self._left -= (len(one) + len(other)) // 4
        return one == other or self.meet(_SYMBOL.findall(one), _SYMBOL.findall(other), "*")

    def _walk(self, first: Sequence[str], second: Sequence[str], star: str) -> bool:
        seen, waiting = set(), [(0, 0)]
        while waiting:
            if (place := waiting.pop()) in seen:
                continue
            self._left -= 1
            if place == (len(first), len(second)) or self._left < 0:
                return True
            seen.add(place)
            i, j = place
            one, other = first[i : i + 1], second[j : j + 1]
            if star in one or star in other:
                waiting += [(i + 1, j)] * len(one) + [(i, j + 1)] * len(other)
            elif one and other and self._agree(one[0], other[0], star):
                waiting.append((i + 1, j + 1))
        return False
