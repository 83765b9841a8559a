"""The templates and the static files."""

import hashlib
from pathlib import Path
from typing import Any

import jinja2

from dirac_wms import __version__
from dirac_wms.api.http.request import Response
from dirac_wms.api.portal.formats import FILTERS
from dirac_wms.core.errors import NotFound

STATIC_PATH = "/static/"
_FOLDER = Path(__file__).parent
_TYPES = {".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml"}


class Renderer:
    def __init__(self) -> None:
        paths = (path for path in (_FOLDER / "static").iterdir() if path.suffix in _TYPES)
        self._files = {path.name: path.read_bytes() for path in paths}
        self._urls = {
            name: f"{STATIC_PATH}{hashlib.sha256(data).hexdigest()[:12]}/{name}"
            for name, data in self._files.items()
        }
        self._templates = jinja2.Environment(
            loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._templates.filters.update(FILTERS)
        self._templates.globals.update(static=self._urls.__getitem__, version=__version__)

    def render(self, template: str, values: dict[str, Any]) -> bytes:
        """Blocks."""
        return self._templates.get_template(template).render(values).encode(errors="replace")

    def static(self, route: str) -> Response:
        name = route.rpartition("/")[2]
        if name not in self._files:
            raise NotFound("there is no such file")
        # During an upgrade, a page from one server may ask another for its files.
        caching = "public, max-age=31536000, immutable" if route == self._urls[name] else "no-store"
        return Response(self._files[name], 200, _TYPES[Path(name).suffix], {"Cache-Control": caching})
