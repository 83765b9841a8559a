"""The table of pages. Each module in `pages` fills a `Pages` of its own."""

import importlib
import pkgutil
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import unquote

from dirac_wms.api.http.request import Response

Handler = Callable[..., Awaitable[Response]]
H = TypeVar("H", bound=Handler)

_PART = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True, slots=True)
class Page:
    verb: str
    path: str
    pattern: re.Pattern[str]
    handler: Handler
    needs: str  # an operation that the visitor must be allowed
    nav: tuple[int, str] | None  # its place and label in the navigation
    streams: bool  # it reads its own body, and checks the CSRF token itself

    def arguments(self, route: str) -> list[int | str] | None:
        if not (match := self.pattern.fullmatch(route)):
            return None
        return [int(text) if name == "id" else unquote(text) for name, text in match.groupdict().items()]


class Pages:
    """In a path, `{id}` is a number and any other `{name}` is one segment. The handler gets them in order."""

    def __init__(self) -> None:
        self.all: list[Page] = []

    def get(self, path: str, needs: str, nav: tuple[int, str] | None = None) -> Callable[[H], H]:
        return self._add("GET", path, needs, nav, False)

    def post(self, path: str, needs: str, streams: bool = False) -> Callable[[H], H]:
        return self._add("POST", path, needs, None, streams)

    def _add(
        self, verb: str, path: str, needs: str, nav: tuple[int, str] | None, streams: bool
    ) -> Callable[[H], H]:
        def group(part: re.Match[str]) -> str:
            return f"(?P<{part[1]}>{'[0-9]{1,18}' if part[1] == 'id' else '[^/]+'})"

        def register(handler: H) -> H:
            pattern = re.compile(_PART.sub(group, path.replace(".", r"\.")))
            self.all.append(Page(verb, path, pattern, handler, needs, nav, streams))
            return handler

        return register


def every_page() -> Iterator[Page]:
    package = importlib.import_module(f"{__package__}.pages")
    for module in pkgutil.iter_modules(package.__path__):
        yield from getattr(importlib.import_module(f"{package.__name__}.{module.name}"), "pages", Pages()).all
