"""The files that subjobs made under one name, and the tar that holds those which aren't merged."""

from __future__ import annotations

import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.wire.sandbox import DAMAGE
from dirac_wms.wire.tar_writing import file_header

# The first and the last index of each run of consecutive subjobs.
Subjobs = tuple[tuple[int, int], ...]


class Part(NamedTuple):
    path: str
    subjobs: Subjobs  # more than one if a lower merge has added their files already


def subjobs_of(parts: Iterable[Part]) -> Subjobs:
    runs: list[tuple[int, int]] = []
    for first, last in (run for part in parts for run in part.subjobs):
        if runs and runs[-1][1] + 1 == first:
            runs[-1] = (runs[-1][0], last)
        else:
            runs.append((first, last))
    return tuple(runs)


def pack(named: Iterable[tuple[str, Part]], sink: IO[bytes], with_times: bool) -> None:
    """Each goes in a folder named by its first subjob's index. Without times, the bytes are repeatable."""
    with tarfile.open(fileobj=sink, mode="w", format=tarfile.PAX_FORMAT, encoding="utf-8") as archive:
        for name, (path, subjobs) in named:
            first, status = subjobs[0][0], os.stat(path)
            header = file_header(f"{first:06}/{name}", status.st_size, bool(status.st_mode & 0o111))
            header.mtime = status.st_mtime if with_times else 0
            if subjobs != ((first, first),):
                header.pax_headers = {"comment": json.dumps(subjobs)}
            with open(path, "rb") as file:
                archive.addfile(header, file)
            _forget_headers(archive)


def unpack(path: str, folder: str) -> Iterator[tuple[str, Part]]:
    """Takes apart what `pack` wrote, into a new folder inside `folder`, and deletes it."""
    place = os.path.relpath(tempfile.mkdtemp(dir=folder))
    try:
        with tarfile.open(path, "r:", encoding="utf-8") as archive:
            for number, header in enumerate(iter(archive.next, None)):
                first, _, name = header.name.partition("/")
                runs = json.loads(header.pax_headers.get("comment", "0")) or [[int(first)] * 2]
                content = archive.extractfile(header)
                if content is None or name.startswith("/") or ".." in name.split("/"):
                    raise ValueError(f"it holds {header.name}")
                # A recipe may go by the name of an input.
                os.mkdir(f"{place}/{number}")
                part = Part(f"{place}/{number}/{os.path.basename(name)}", tuple(map(tuple, runs)))
                with open(part.path, "wb") as file:
                    shutil.copyfileobj(content, file)
                os.chmod(part.path, header.mode & 0o755)
                os.utime(part.path, (header.mtime, header.mtime))
                _forget_headers(archive)
                yield name, part
    except DAMAGE as error:
        raise Verdict("failed", f"Can't read the output of a lower merge: {error}") from None
    os.unlink(path)


def _forget_headers(archive: tarfile.TarFile) -> None:
    """tarfile remembers every one, which a single pass has no use for."""
    vars(archive)["members"].clear()
