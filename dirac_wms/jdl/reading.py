"""Reads a description from text, or from a file and the files of its nodes."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dirac_wms.core.errors import BadInput
from dirac_wms.core.limits import JDL_BYTES, JDL_NESTING
from dirac_wms.core.pacing import parsing, steps_parsed
from dirac_wms.core.text import decode
from dirac_wms.jdl import dialects, names
from dirac_wms.jdl.combined import by_values
from dirac_wms.jdl.combined.description import Combined
from dirac_wms.jdl.description import Description
from dirac_wms.jdl.fields import by_key, wrong
from dirac_wms.jdl.planning import plan
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.parser import parse_file
from dirac_wms.jdl.syntax.source import Invalid, Place, Source, Warnings, too_large
from dirac_wms.jdl.syntax.submit_args import Filler
from dirac_wms.jdl.translation import Translation
from dirac_wms.jdl.values import written


def parse(
    text: str, name: str = "job.jdl", dialect: str | None = None, edition: int = names.EDITION
) -> Description:
    """Never touches the file system, so a node with `file` is refused. Raises JdlError or TooLarge.

    A stored job is read in the `edition` in which it was submitted, so it keeps the meaning that it had.
    """
    with parsing():
        source, warnings = Source(name, text), Warnings()
        return _describe(text, parse_file(source, warnings), source, dialect, edition, warnings)


def load(path: str | os.PathLike[str], dialect: str | None = None, args: Sequence[str] = ()) -> Description:
    """Also reads node files, and fills `$1`, `$2` from `args`. Raises JdlError, TooLarge or BadInput."""
    loader = _Loader(Path(path), args)
    text, source, original = loader.read(Path(path))
    record = loader.filled(original)
    record = tree.Record(tuple(map(loader.with_nodes, record.entries)))
    start = Place(source, 0)
    if loader.filler.used:
        record = tree.Record((*record.entries, tree.Entry("JDLArguments", tree.literal(args), start)))
    elif args:
        loader.warnings.add(start, "--arg has no effect: there is no $1 in this file")
    if record != original:
        text = tree.show_file(record)
        # What the server would refuse for its size or depth is refused here.
        parse_file(Source(f"{path}, as it is sent", text), Warnings())
    return _describe(text, record, source, dialect, names.EDITION, loader.warnings)


def _describe(
    text: str, record: tree.Record, source: Source, dialect: str | None, edition: int, warnings: Warnings
) -> Description:
    entries, start = by_key(record.entries, warnings), Place(source, 0)
    chosen = dialects.choose(entries, dialect)
    translation = Translation(entries, chosen, edition, warnings)
    if by_values.is_asked(root := translation.root):
        return Combined(
            text, root, start, chosen, list(by_values.sources(root, chosen, warnings)), None, warnings
        )
    made = plan(root, start, chosen, warnings, translate=translation.node)
    if made.blocks:
        return Combined(text, root, start, chosen, made.blocks, made, warnings)
    return Description(
        text, translation.root, start, chosen, made, warnings.messages(), warnings.refusals(), steps_parsed()
    )


class _Loader:
    def __init__(self, root: Path, args: Sequence[str]) -> None:
        self._root = root
        self._args = args
        self._bytes_left = JDL_BYTES
        self.warnings = Warnings()
        self.filler = Filler(args, str(root))

    def read(self, path: Path) -> tuple[str, Source, tree.Record]:
        try:
            with path.open("rb") as file:
                # A pipe or a device has no size, so the read is bounded as well.
                size = os.fstat(file.fileno()).st_size
                data = b"" if size > self._bytes_left else file.read(size + 1)
                if len(data) > size:
                    data += file.read(self._bytes_left - size)
        except (OSError, ValueError) as error:
            raise BadInput(f"can't read {path}: {getattr(error, 'strerror', None) or error}") from None
        self._bytes_left -= max(size, len(data))
        if self._bytes_left < 0:
            raise too_large(str(self._root))
        text = decode(data)
        source = Source(str(path), text)
        return text, source, parse_file(source, self.warnings)

    def filled(self, record: tree.Record) -> tree.Record:
        return self.filler.record(record) if self._args else record

    def with_nodes(self, entry: tree.Entry) -> tree.Entry:
        if entry.name.lower() != "nodes":
            return entry
        return replace(entry, value=tree.rebuild(entry.value, self._inlined))

    def _inlined(self, node: tree.Node) -> tree.Node:
        """`node` with its file's attributes as its description. That file may in turn name a file."""
        if not isinstance(node, tree.Record):
            return node
        link, outer = _take_file(node)
        if link is None:
            return node
        place, folder = link.place, ""
        inner: list[tree.Entry] = []
        chain = {os.path.realpath(self._root): str(self._root)}
        while link:
            relative = posixpath.join(folder, _file_name(link))
            path, folder = self._root.parent / relative, posixpath.dirname(relative)
            if os.path.realpath(path) in chain:
                raise wrong(link, f"the files name each other: {' -> '.join([*chain.values(), str(path)])}")
            if len(chain) > JDL_NESTING:
                raise wrong(link, f"the files are nested more than {JDL_NESTING} deep")
            chain[os.path.realpath(path)] = str(path)
            try:
                record = self.read(path)[2]
            except BadInput as error:
                raise wrong(link, error.message) if type(error) is BadInput else error from None
            link, entries = _take_file(self.filled(record))
            inner[:0] = entries
        if posixpath.normpath(folder) != ".":
            outer.append(tree.Entry("NodeFolder", tree.Text(folder), place))
        return tree.Record((tree.Entry("description", tree.Record(tuple(inner)), place), *outer))


def _take_file(record: tree.Record) -> tuple[tree.Entry | None, list[tree.Entry]]:
    links = [entry for entry in record.entries if entry.name.lower() == "file"]
    return links[-1] if links else None, [entry for entry in record.entries if entry.name.lower() != "file"]


def _file_name(link: tree.Entry) -> str:
    try:
        return written(link.value).removeprefix("file://")
    except Invalid as cause:
        raise wrong(link, cause) from None
