"""A file's text, and messages that point into it."""

import re
from dataclasses import dataclass

from dirac_wms.core.errors import JdlError, TooLarge
from dirac_wms.core.limits import JDL_BYTES, MB

_NO_BREAK_SPACES = re.compile("[\u00a0\u2007\u202f]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_MOST_WARNINGS = 100


class Invalid(Exception):
    """A value is wrong. Whoever knows where it was written turns this into a JdlError."""


def brief(text: str) -> str:
    """`text` in quotes, short enough for a message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def too_large(name: str) -> TooLarge:
    return TooLarge(f"{name}: a job description may have at most {JDL_BYTES // MB} MB")


class Source:
    """Text within the size limit, with plain line ends and spaces, and no NUL or lone surrogate."""

    def __init__(self, name: str, text: str) -> None:
        if len(text) > JDL_BYTES or len(text.encode(errors="replace")) > JDL_BYTES:
            raise too_large(name)
        self.name = name
        text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
        self.text = _NO_BREAK_SPACES.sub(" ", text)
        if found := _NOT_TEXT.search(self.text):
            what = "a NUL character" if found[0] == "\0" else "a lone surrogate"
            raise Place(self, found.start()).error(f"this is not plain text: it holds {what}")


@dataclass(frozen=True, slots=True)
class Place:
    source: Source
    offset: int

    def __str__(self) -> str:
        text = self.source.text
        line = text.count("\n", 0, self.offset) + 1
        column = self.offset - text.rfind("\n", 0, self.offset)
        return f"{self.source.name}:{line}:{column}"

    def error(self, cause: str) -> JdlError:
        return JdlError(f"{self}: {cause}")

    def too_large(self, cause: str) -> TooLarge:
        return TooLarge(f"{self}: {cause}")


class Warnings:
    """Gives each cause once, and only so many, since finding a line number costs a pass over the text."""

    def __init__(self) -> None:
        self._places: dict[str, Place] = {}
        self._cut = False
        self._refused: dict[str, Place] = {}

    def add(self, place: Place, cause: str) -> None:
        if len(self._places) < _MOST_WARNINGS:
            self._places.setdefault(cause, place)
        elif cause not in self._places:
            self._cut = True

    def refuse(self, place: Place, cause: str) -> None:
        """For what can be read but won't be done as it asks, so that `submit` must not take it."""
        if len(self._refused) < _MOST_WARNINGS:
            self._refused.setdefault(cause, place)

    def messages(self) -> list[str]:
        return _in_order(self._places) + ["further warnings are left out"] * self._cut

    def refusals(self) -> list[str]:
        return _in_order(self._refused)


def _in_order(places: dict[str, Place]) -> list[str]:
    ordered = sorted(places.items(), key=lambda item: (item[1].source.name, item[1].offset))
    return [f"{place}: {cause}" for cause, place in ordered]


def check_text(text: str) -> None:
    if _NOT_TEXT.search(text):
        raise Invalid(f"{brief(text)} holds a NUL character or a lone surrogate")
