"""Finds the files on this machine that a job description names."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import TypeVar

from dirac_wms import jdl
from dirac_wms.client.transfer.archives import Archives
from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.spec import Payload
from dirac_wms.wire.errors import ArchiveError, ArchiveTooLarge
from dirac_wms.wire.globs import find, is_glob
from dirac_wms.wire.sandbox import measure, size_in_words

T = TypeVar("T")

# A campaign submitted from the wrong folder may lack a million files, and looking for all takes a minute.
_MISSING_NAMED = 20


class Inputs:
    """`found` maps each entry's key to its paths, each with the name that it has in the job's folder.

    `missing` has a message for each of the first InputSandbox entries that match nothing. Relative paths are
    looked for in `folder`, or with none beside the JDL file and then in the current folder.
    """

    def __init__(
        self, description: jdl.Description, jdl_path: str | os.PathLike[str], folder: Path | None = None
    ) -> None:
        self._folder = folder
        self._description = description
        self._source = os.fspath(jdl_path)
        self.found: dict[str, list[tuple[Path, str]]] = {}
        self.missing: list[str] = []
        executables = []
        listed_names: set[tuple[str, str]] = set()
        for entry in description.local_inputs():
            if entry.executable:
                executables.append(entry)
            elif paths := self._matches(entry):
                self.found[entry.key] = [(path, _base_name(path)) for path in paths]
                listed_names.update((entry.folder, name) for _, name in self.found[entry.key])
            elif len(self.missing) < _MISSING_NAMED:
                where = (
                    f"not in {folder}" if folder else "neither beside the JDL file nor in the current folder"
                )
                self.missing.append(
                    f"{self._source}: InputSandbox names {entry.written[:300]!r}, which is {where}"
                )
            else:
                self.missing.append(f"{self._source}: more input files are missing")
                return
        for entry in executables:
            # A listed file of that name is the one that was meant, whatever else lies here.
            if (entry.folder, os.path.basename(entry.written)) not in listed_names:
                for path in _executable(entry.written, self._folders(entry)):
                    self.found[entry.key] = [(path, path.name)]

    def check_names(self) -> None:
        """Refuses two different files that would have one name in one job's folder."""
        if self._clash(list(self.found)):
            for keys in self._keys_by_job():
                if clash := self._clash(keys):
                    raise BadInput(f"{self._source}: {clash}")
        # The subjobs of a campaign are alike, and the pilot refuses what is missed here.
        for index in self._description.ends:
            if self._description.names_inputs(index):
                self._check_remote_names(self._description.payload(index, 0))

    def measure(self) -> dict[str, int]:
        """The bytes under each key, without reading any."""
        return self._for_each(lambda entries: measure(entries, sys.maxsize))

    def pack(self, archives: Archives, limit_bytes: int, metadata: bool = False) -> dict[str, str]:
        """The hash of each key's archive."""
        return self._for_each(lambda entries: archives.add(entries, limit_bytes, metadata))

    def check_size(self, sizes: dict[str, int], limit_bytes: int) -> None:
        """The limit is for each job, and a campaign's jobs may each have their own files."""
        if sum(sizes.values()) <= limit_bytes:
            return
        for keys in self._keys_by_job():
            size = sum({tuple(self.found[key]): sizes[key] for key in keys}.values())
            if size > limit_bytes:
                largest = max(keys, key=sizes.__getitem__)
                raise TooLarge(
                    f"{self._source}: the input sandbox has {size_in_words(size)}, and the limit is "
                    f"{size_in_words(limit_bytes)}; its largest entry is {largest!r}"
                )

    def _check_remote_names(self, payload: Payload) -> None:
        if not (payload.remote_inputs or payload.node_inputs):
            return
        sources = {name: str(path) for key in self._keys(payload) for path, name in self.found[key]}
        remote = [(entry, entry) for entry in dict.fromkeys(payload.remote_inputs)]
        remote += [(name, f"{name} of node {node + 1}") for node, name in dict.fromkeys(payload.node_inputs)]
        for written, source in remote:
            name = PurePosixPath(written).name
            if name and not is_glob(name) and sources.setdefault(name, source) != source:
                raise BadInput(
                    f"{self._source}: {sources[name]} and {source} would both be {name!r} in the job's folder"
                )

    def _matches(self, entry: jdl.LocalInput) -> list[Path]:
        try:
            return _matches(entry.written, self._folders(entry))
        except ArchiveTooLarge as error:
            raise TooLarge(f"{self._source}: the input {entry.key!r} can't be shipped: {error}") from None

    def _folders(self, entry: jdl.LocalInput) -> tuple[Path, ...]:
        if self._folder:
            return (self._folder / entry.folder,)
        return Path(self._source).parent / entry.folder, Path()

    def _for_each(self, action: Callable[[list[tuple[Path, str]]], T]) -> dict[str, T]:
        results = {}
        for key, entries in self.found.items():
            try:
                results[key] = action(entries)
            except ArchiveError as error:
                kind = TooLarge if isinstance(error, ArchiveTooLarge) else BadInput
                raise kind(f"{self._source}: the input {key!r} can't be shipped: {error}") from None
        return results

    def _keys_by_job(self) -> Iterator[list[str]]:
        for index in range(self._description.count or 1):
            yield self._keys(self._description.payload(index, 0))

    def _keys(self, payload: Payload) -> list[str]:
        names = dict.fromkeys(payload.local_names)
        return [key for name in names if (key := jdl.input_key(payload.folder, name)) in self.found]

    def _clash(self, keys: list[str]) -> str:
        first: dict[str, Path] = {}
        for key in keys:
            for path, name in self.found[key]:
                other = first.setdefault(name, path)
                if other is not path and not other.samefile(path):
                    return f"{other} and {path} would both be {name!r} in the job's folder"
        return ""


def _executable(written: str, folders: tuple[Path, ...]) -> list[Path]:
    if os.path.isabs(written):
        return []
    return [folder / written for folder in folders if os.path.isfile(folder / written)][:1]


def _matches(written: str, folders: tuple[Path, ...]) -> list[Path]:
    """A name such as `run[1].dat` is that file if there is one, and only otherwise a pattern."""
    if not written or "\0" in written:
        return []
    name = os.path.expanduser(written.removeprefix("file://"))
    for folder in folders:
        if os.path.exists(folder / name):
            return [folder / name]
        if paths := find(name, os.fspath(folder)):
            return list(map(Path, paths))
    return []


def _base_name(path: Path) -> str:
    return os.path.basename(os.path.abspath(path))
