"""Reads a form that has files, as it arrives: its text into memory, and its files into one spool."""

from typing import NamedTuple

import multipart  # type: ignore[import-untyped]

from dirac_wms.api.portal.request import Fields, Visit
from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.limits import JDL_BYTES, MB
from dirac_wms.services.receiver.attachments import MOST_FILES
from dirac_wms.storage.sandboxes import Upload

# A JDL that is typed and one that is a file, with the form's other fields.
_TEXT_BYTES = 2 * JDL_BYTES + MB
_MOST_FIELDS = 4 * MOST_FILES
# A browser shows no reply until it has sent everything, so this much is read past the limit, and dropped.
_GRACE_BYTES = 64 * MB


class Spooled(NamedTuple):
    path: str
    start: int
    size: int


class Uploads:
    """The CSRF token must come first, so that nothing is stored for a form from elsewhere.

    Files of the field `files` go to the spool. A file of any other field is kept in `texts`, with its name.
    """

    def __init__(self, visit: Visit, spool: Upload, limit_bytes: int) -> None:
        self._visit = visit
        self._spool = spool
        self._limit_bytes = limit_bytes
        self._name = self._path = ""
        self._text = bytearray()
        self._start = self._text_bytes = self._dropped_bytes = 0
        self._is_checked = False
        self.files: list[Spooled] = []
        self.texts: dict[str, tuple[str, bytes]] = {}
        self.refusal: BadInput | None = None  # of some of the files

    async def read(self) -> None:
        """Fills `visit.form`. If this raises BadInput, that has the fields that came before the fault."""
        visit = self._visit
        visit.form = Fields()
        kind, options = multipart.parse_options_header(visit.exchange.header("Content-Type"))
        if kind != "multipart/form-data":
            raise BadInput("this form must be sent as multipart/form-data")

        def take(data: bytes) -> None:
            for event in parser.parse(data) if data else ():
                if isinstance(event, multipart.MultipartSegment):
                    self._begin(event)
                elif event is None:
                    self._end()
                else:
                    self._add(event)

        try:
            with multipart.PushMultipartParser(options.get("boundary", "")) as parser:
                # Its size isn't judged before the typed text is in, which the reply has to give back.
                await visit.exchange.receive(take, 2**62, "a form")
        except multipart.MultipartError as error:
            raise BadInput(f"the form can't be read: {error}") from None
        if not self._is_checked:
            visit.require_csrf("")

    def _begin(self, segment: multipart.MultipartSegment) -> None:
        self._name, self._path, self._start = segment.name or "", segment.filename or "", self._spool.size
        if not self._is_checked and self._name != "csrf":
            self._visit.require_csrf("")
        self._count_text(len(self._name) + len(self._path))
        if self._name == "files" and self._path and len(self.files) == MOST_FILES:
            self.refusal = TooLarge(
                f"this form takes at most {MOST_FILES} files: use the command line for more"
            )
        if self._name != "files" and len(self._visit.form.pairs) + len(self.texts) > _MOST_FIELDS:
            raise TooLarge(f"a form may have at most {_MOST_FIELDS} fields")

    def _add(self, data: bytes) -> None:
        if self._name != "files":
            self._count_text(len(data))
            self._text += data
            return
        if not self.refusal and self._spool.size + len(data) > self._limit_bytes:
            limit = f"{self._limit_bytes / MB:g} MB"
            self.refusal = TooLarge(
                f"the files may have at most {limit}, and {self._path[:200]} is past that"
            )
        if not self.refusal:
            self._spool.write(data)
            return
        self._dropped_bytes += len(data)
        if self._dropped_bytes > _GRACE_BYTES:
            raise self.refusal

    def _end(self) -> None:
        data = bytes(self._text)
        self._text.clear()
        if self._name == "files":
            if self._path and not self.refusal:
                self.files.append(Spooled(self._path, self._start, self._spool.size - self._start))
        elif not self._is_checked:
            self._visit.require_csrf(data.decode(errors="replace"))
            self._is_checked = True
        elif self._path:
            self.texts[self._name] = self._path, data
        else:
            self._visit.form.pairs.append((self._name, data.decode(errors="replace")))

    def _count_text(self, size: int) -> None:
        self._text_bytes += size
        if self._text_bytes > _TEXT_BYTES:
            raise TooLarge(f"a job description may have at most {JDL_BYTES // MB} MB")
        self._visit.exchange.count_body(size)
