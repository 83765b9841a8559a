"""What nodes take from split nodes, and which earlier nodes write the files that a node is split by."""

import posixpath
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from glob import has_magic
from graphlib import TopologicalSorter
from typing import NamedTuple

from dirac_wms.core import logical_names
from dirac_wms.core.pacing import pace
from dirac_wms.jdl import outputs
from dirac_wms.jdl.description import Description
from dirac_wms.jdl.job import Fields
from dirac_wms.jdl.placeholders import PLACEHOLDER
from dirac_wms.jdl.subjobs.merging import local_names
from dirac_wms.jdl.syntax.source import Warnings

# Only the server knows whose folder it is.
_ANY_HOME = "/*/user/*"
_OWN_SUBFOLDERS = {"events": "events-*", "files": "**"}
_APART = "submit the reader as a campaign of its own, whose pattern then waits for the files"


class Node(NamedTuple):
    name: str
    part: Description
    start: int  # the index of its first job in that part

    @property
    def is_split(self) -> bool:
        return not self.part.node_names


def check(nodes: Sequence[Node], before: Sequence[Sequence[int]], warnings: Warnings) -> None:
    for node, awaited in zip(nodes, before, strict=True):
        # Filling such a gap later would leave this node's result made from only a part, with no sign of it.
        for other in (nodes[number] for number in awaited):
            if other.part.merge and other.part.merge.min_success_fraction < 1:
                cause = f"MinSuccessFraction of {other.name} can't be combined with Dependencies on it"
                way = f"leave it out, or submit {node.name} by itself with DependsOn"
                warnings.refuse(other.part.entries["MinSuccessFraction"].place, f"{cause}: {way}")
        for number, name in node.part.node_inputs(node.start):
            giver, place = nodes[number], node.part.fields(node.start)["InputSandbox"].entry.place
            cause = f"InputSandbox of {node.name} takes {name} from {giver.name}, which is split"
            if giver.is_split and not giver.part.merge:
                warnings.refuse(place, f"{cause} and has no merge: give it Merge = true")
            elif giver.is_split and PLACEHOLDER.search(name):
                warnings.refuse(place, f"{cause}: its merge has no file of a name with a placeholder")
            elif giver.is_split and not _is_in_sandbox(giver.part, name):
                warnings.refuse(place, f"{cause}: list it in that node's MergeOutputSandbox")


def _is_in_sandbox(part: Description, name: str) -> bool:
    """False only if the merge surely leaves that name out of its output sandbox."""
    merge = part.merge_payload(0)
    if name in (merge.stdout, merge.stderr) or has_magic(name):
        return True
    name, base = posixpath.normpath(name), posixpath.basename(name)
    if not part.merge_job.names_outputs:
        return not any(fnmatchcase(base, posixpath.basename(entry)) for entry in merge.output_data)
    # Either may be a folder that holds the other.
    return any(
        entry in (".", base) or fnmatchcase(f"{name}/", f"{entry}/*") or entry.startswith(f"{name}/")
        for entry in local_names(merge.output_sandbox)
    )


def suppliers(
    nodes: Sequence[Node], before: Sequence[Sequence[int]], warnings: Warnings
) -> dict[int, list[int]]:
    """For each node that is split by files, the nodes that may write those. It comes after all of them.

    A node's subjobs are counted before any node runs, so the names of these files must be known by then.
    """
    earlier: dict[int, set[int]] = {}
    for number in TopologicalSorter(dict(enumerate(before))).static_order():
        pace(len(before[number]))
        earlier[number] = set(before[number]).union(*(earlier[each] for each in before[number]))
    readers = [number for number in earlier if nodes[number].part.kind == "files"]
    writers = [(n, each) for n, node in enumerate(nodes) for each in _writers(node)] if readers else []
    found: dict[int, list[int]] = {}
    for number in readers:
        reader, found[number] = nodes[number], []
        written = [logical_names.clean(name, patterns=True) for name in reader.part.file_split.input_data]
        for other, writer in writers:
            if other == number or number in earlier[other] or not _meets(written, writer.outlines):
                continue
            cause = _unknown(reader, writer, written) if other in earlier[number] else _unordered(writer)
            if cause:
                place = reader.part.fields(0)["InputData"].entry.place
                match = f"InputData of {reader.name} can match {writer.attribute} of {writer.node.name}"
                warnings.refuse(place, f"{match}, {cause}")
            if other not in found[number]:
                found[number].append(other)
    return found


class _Writer(NamedTuple):
    """A node's jobs, or its merge."""

    node: Node
    attribute: str
    fields: Fields
    subfolder: str

    @property
    def outlines(self) -> list[str]:
        return self.outlines_of(globs_only=False)

    def outlines_of(self, globs_only: bool) -> list[str]:
        path, entries = outputs.outline(self.fields, globs_only)
        folder = posixpath.join(_ANY_HOME, path or "[0-9]*", self.subfolder)
        whole = (
            entry if logical_names.is_logical(entry) else f"{folder}/{posixpath.basename(entry)}"
            for entry in entries
        )
        return [logical_names.clean(name, patterns=True) for name in whole]


def _writers(node: Node) -> Iterator[_Writer]:
    part = node.part
    if "OutputData" in (fields := part.fields(node.start)):
        subfolder = part.payload(
            node.start, 0, ["/a/file"] if part.kind == "files" else None
        ).output_subfolder
        if node.is_split and subfolder != part.within.subfolder:
            subfolder = posixpath.join(part.within.subfolder, _OWN_SUBFOLDERS.get(part.kind, "*"))
        yield _Writer(node, "OutputData", fields, subfolder)
    if node.is_split and part.merge and "OutputData" in part.merge_job.fields:
        yield _Writer(node, "MergeOutputData", part.merge_job.fields, part.within.merge_subfolder)


def _meets(written: Sequence[str], outlines: Sequence[str]) -> bool:
    pace(len(written) * len(outlines))
    return any(logical_names.overlap(entry, outline) for outline in outlines for entry in written)


def _unordered(writer: _Writer) -> str:
    return f"which it doesn't wait for: put {writer.node.name} before it in Dependencies, or narrow InputData"


def _unknown(reader: Node, writer: _Writer, written: Sequence[str]) -> str:
    """Why the reader's groups can't be told in advance, if they can't."""
    split = reader.part.file_split
    patterns = list(filter(logical_names.is_pattern, written))
    if _meets(patterns, writer.outlines_of(globs_only=True)):
        return f"whose glob leaves the number of files open: name the files there, or {_APART}"
    if outputs.names_ids(writer.fields):
        return "whose names have %j: take that out"
    if split.bytes_per_job:
        return f"whose sizes BytesPerJob can't know in advance: use FilesPerJob, or {_APART}"
    if split.query:
        return f"whose metadata InputDataQuery can't know in advance: leave it out, or {_APART}"
    return ""
