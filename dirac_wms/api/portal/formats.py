"""How numbers, sizes and times are written. Each is a filter in the templates."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from markupsafe import Markup, escape

from dirac_wms.core.text import last_checkpoint, plural, printable

NOTHING = "\N{EN DASH}"
_TIME_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
_DIRECTION_MARKS = re.compile(r"[\u202a-\u202e\u2066-\u2069]")


def number(value: float | None, digits: int = 0) -> str:
    return NOTHING if value is None else f"{value:,.{digits}f}"


def size(count: float | None) -> str:
    """Of bytes."""
    if count is None:
        return NOTHING
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 1024 or unit == "TB":
            break
        count /= 1024
    return f"{count:,.{int(count < 10 and unit != 'B')}f} {unit}"


def duration(seconds: float | None) -> str:
    """In its two largest units."""
    if seconds is None:
        return NOTHING
    if seconds < 10:
        return f"{round(seconds, 1):g} s"
    left, parts = round(seconds), list[str]()
    for unit, length in _TIME_UNITS:
        count, left = divmod(left, length)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(parts[:2]).strip()


def moment(iso: str | None) -> str:
    """A time that an operation gave, to the second. The footer says that all are UTC."""
    return iso[:19].replace("T", " ") if iso else NOTHING


def segment(name: object) -> str:
    """For one part of a path."""
    return quote(str(name), safe="")


def sentence(text: str) -> str:
    """The services' messages are clauses. A first word that is a name, such as a file's, stays as it is."""
    return text[:1].upper() + text[1:] if re.match(r"[a-z']+( |$)", text) else text


def visible(text: str) -> str:
    """Spells out the marks that turn what follows them around, so that a JDL reads as it runs."""
    return _DIRECTION_MARKS.sub(lambda mark: printable(mark[0]), text)


def commands(text: str) -> Markup:
    """Messages have them between backticks, for a terminal."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


FILTERS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        number,
        plural,
        size,
        duration,
        moment,
        segment,
        sentence,
        visible,
        commands,
        last_checkpoint,
    )
}
