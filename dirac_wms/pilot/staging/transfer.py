"""Moves one file to or from one place, by whichever way that is reached."""

from __future__ import annotations

import contextlib
import hashlib
import os
import ssl
import stat
from collections.abc import Callable, Iterator
from typing import IO, cast

from dirac_wms.pilot.common.errors import BadCopy, Hiccup, Miss, NotOffered, Verdict
from dirac_wms.pilot.staging.copy_commands import Copier
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.wire.checksums import Checksums, Hasher
from dirac_wms.wire.errors import Refused, Unreachable, WireError
from dirac_wms.wire.messages import Outcome
from dirac_wms.wire.presigned import Transfer, trusting
from dirac_wms.wire.privacy import modes_below
from dirac_wms.wire.retry import pause_seconds
from dirac_wms.wire.staging import CHECK_SUFFIX, TOKEN_SUFFIX, Check, FileToken, Place, StagedInput

_CHUNK_BYTES = 256 * 1024
_TRIES = 3
# The server is usually the last resort.
_SERVER_TRIES = 6
_LONGEST_PAUSE_SECONDS = 2.0
# A place that has failed for this many files in a row is ailing.
_AILING_AFTER = 2
# By element, for all of a pilot's attempts, since a grid's CAs take hundreds of kilobytes.
_AUTHORITIES: dict[str, str] = {}


class FileTransfer:
    """Blocks. A Miss is the place's failure, after some tries; any other exception ends the attempt.

    `await_server` returns once our own server answers. So its outages are waited out, while a storage
    element that fails behind it costs only a few tries.
    """

    def __init__(
        self, server_files: ServerFiles, copier: Copier, folder: str, await_server: Callable[[], object]
    ) -> None:
        self._server_files = server_files
        self._copier = copier
        self._folder = folder
        self._await_server = await_server
        self._failures: dict[tuple[str, str], int] = {}
        self._without_tokens: set[str] = set()

    def is_ailing(self, place: Place) -> bool:
        return self._failures.get((place["element"], place["way"]), 0) >= _AILING_AFTER

    def fetch(self, place: Place, item: StagedInput, path: str) -> None:
        """Leaves a verified copy at `path`."""
        self._insist(place, lambda: self._fetch(place, item, path))

    def send(self, place: Place, path: str, checksums: Checksums) -> None:
        """Leaves a verified copy at the place. The server verifies what passes through it unasked."""

        def move() -> None:
            self._send(place, path, checksums["size"])
            if "ticket" in place:
                self._check(place, checksums)

        self._insist(place, move)

    def measure(self, path: str, hasher: Hasher) -> Hasher:
        with open(path, "rb") as file:
            return hasher.read(self._chunks(file))

    def _insist(self, place: Place, move: Callable[[], None]) -> None:
        key, is_ours = (place["element"], place["way"]), place["way"] == "server"
        tries = _SERVER_TRIES if is_ours else _TRIES
        for number in range(1, tries + 1):
            try:
                with _as_miss():
                    move()
            except (BadCopy, NotOffered):
                self._failures.pop(key, None)
                raise
            except Miss as miss:
                self._server_files.check()
                if number == tries or not isinstance(miss, Hiccup):
                    self._failures[key] = self._failures.get(key, 0) + 1
                    raise
            else:
                self._failures.pop(key, None)
                return
            self._server_files.pause(pause_seconds(number, _LONGEST_PAUSE_SECONDS))
            if is_ours:
                self._await_server()

    def _fetch(self, place: Place, item: StagedInput, path: str) -> None:
        way, address = place["way"], place["address"]
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        if way == "command":
            self._copier.fetch(address, path, item.get("size"), self._folder, self._server_files)
            if os.path.islink(path) or os.stat(path).st_nlink > 1:
                raise Miss("the copy command made a link instead of a copy")
            verify(item, self.measure(path, hasher_for(item)))
            return
        with open(path, "wb") as file:
            sink = _Sink(file, item)
            if way == "server":
                self._server_files.get(address, cast("IO[bytes]", sink))
            elif way in ("url", "token"):
                with self._transfer(place) as transfer:
                    for chunk in transfer.get():
                        sink.write(chunk)
            elif way == "folder":
                for chunk in self._shared_chunks(address):
                    sink.write(chunk)
            else:
                raise Miss("this pilot doesn't know that way to it")
        # An aborted reply that has no stated length looks whole.
        self._server_files.check()
        verify(item, sink.hasher)

    def _send(self, place: Place, path: str, size: int) -> None:
        way, address = place["way"], place["address"]
        if way == "command":
            self._copier.send(path, address, size, self._folder, self._server_files)
            return
        with open(path, "rb") as file:
            if way == "server":
                self._server_files.put(address, file, size)
            elif way in ("url", "token"):
                with self._transfer(place) as transfer:
                    transfer.put(lambda: self._chunks(file), size)
            elif way == "folder":
                self._write_shared(file, place)
            else:
                raise Miss("this pilot doesn't know that way to it")

    def _check(self, place: Place, checksums: Checksums) -> None:
        """The server looks, since it is its view of the element that readers will get."""
        upload = {"id": os.urandom(8).hex(), "adler32": checksums["adler32"], "md5": checksums["md5"]}
        check: Check = {"pending": True}
        while check.get("pending"):
            check = self._server_files.call(place["ticket"] + CHECK_SUFFIX, upload)
        if "problem" in check:
            raise Hiccup(check["problem"])

    @contextlib.contextmanager
    def _transfer(self, place: Place) -> Iterator[Transfer]:
        token, tls = self._token(place) if place["way"] == "token" else ("", None)
        transfer = Transfer(place["address"], token, tls, relay=self._server_files.relay)
        with contextlib.closing(transfer), self._server_files.aborting(transfer.abort):
            yield transfer

    def _token(self, place: Place) -> tuple[str, ssl.SSLContext]:
        element = place["element"]
        if element not in self._without_tokens:
            known = _AUTHORITIES.get(element, "")
            has = {"authorities": hashlib.sha256(known.encode()).hexdigest()}
            given: FileToken = self._server_files.call(place["ticket"] + TOKEN_SUFFIX, has)
            if "token" in given:
                _AUTHORITIES[element] = known = given.get("authorities", known)
                return given["token"], trusting(known)
        self._without_tokens.add(element)
        raise NotOffered

    def _chunks(self, file: IO[bytes]) -> Iterator[bytes]:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            self._server_files.check()
            yield chunk

    def _shared_chunks(self, path: str) -> Iterator[bytes]:
        try:
            # Opening a pipe would wait for ever.
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise BadCopy("it is not a file")
            with open(path, "rb") as file:
                yield from self._chunks(file)
        except (FileNotFoundError, NotADirectoryError):
            raise BadCopy("it is not there") from None
        except OSError as error:
            raise _of_folder(error) from None

    def _write_shared(self, file: IO[bytes], place: Place) -> None:
        path = place["address"]
        folder = os.path.dirname(path)
        part = f"{folder}/.{os.urandom(8).hex()}.part"
        try:
            is_servers = place.get("server_uid") == os.geteuid()
            folder_mode, mode = modes_below(place["root"]) if is_servers else (0o777, 0o666)
            _make_folders(folder, folder_mode)
            with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as copy:
                copy.writelines(self._chunks(file))
                copy.flush()
                os.fsync(copy.fileno())
            os.rename(part, path)
        except OSError as error:
            raise _of_folder(error) from None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(part)
        # Some network file systems can't sync a folder, and make a rename durable by themselves.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            os.fsync(descriptor)


class _Sink:
    """Hashes what is written, and lets no copy that is too long fill the disk."""

    def __init__(self, file: IO[bytes], item: StagedInput) -> None:
        self.hasher = hasher_for(item)
        self._file = file
        self._item = item

    def write(self, chunk: bytes) -> None:
        self.hasher.update(chunk)
        if self.hasher.size > self._item.get("size", self.hasher.size):
            verify(self._item, self.hasher)
        self._file.write(chunk)


def hasher_for(item: StagedInput) -> Hasher:
    return Hasher.like(item.get("sha256", ""))


def verify(item: StagedInput, found: Hasher) -> None:
    if found.size != item.get("size", found.size):
        raise BadCopy("checksum mismatch, and the size is wrong")
    if found.text != item.get("sha256", found.text):
        raise BadCopy("checksum mismatch")


def explain(misses: list[tuple[Place, Miss]]) -> str:
    """Each distinct cause with its storage element, and never an address."""
    causes = (f"{miss} (at {place['element']})" if place["element"] else str(miss) for place, miss in misses)
    return "; ".join(dict.fromkeys(causes))


def outcome_of(misses: list[tuple[Place, Miss]]) -> Outcome:
    """For a file that no place gave or took.

    The server is the last way to every element, and tells one that fails from one that lacks the file.
    """
    may_pass = any(place["way"] == "server" and isinstance(miss, Hiccup) for place, miss in misses)
    return "unavailable" if may_pass else "lost"


def _make_folders(path: str, mode: int) -> None:
    """`os.makedirs` gives the mode only to the last one."""
    if not os.path.exists(path):
        _make_folders(os.path.dirname(path), mode)
        os.makedirs(path, mode, exist_ok=True)


def _of_folder(error: OSError) -> Miss:
    lasting = isinstance(error, (PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError))
    return (Miss if lasting else Hiccup)(error.strerror)


@contextlib.contextmanager
def _as_miss() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        if refusal.code == "stale_attempt":
            raise Verdict.stopped() from None
        if refusal.status == 404:
            raise BadCopy("it is not there") from None
        raise (Hiccup if refusal.status >= 500 else Miss)(refusal.message) from None
    except WireError as error:
        raise (Hiccup if isinstance(error, Unreachable) else Miss)(str(error)) from None
