"""Fails a pattern that matches two results of the same work."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput
from dirac_wms.db.database import Transaction, chunks
from dirac_wms.services.common.steps import CHUNK, Read, Steps, read_chunks, selected
from dirac_wms.services.data import lineage
from dirac_wms.services.data.output_names.coverage import covers_of, overlapping
from dirac_wms.services.data.output_names.naming import Cover, lies_under
from dirac_wms.services.data.output_names.producers import (
    final_merges,
    in_one_submission,
    load_producers,
    merged_by,
    originals,
)
from dirac_wms.services.jobdb import samples


def require_once(read: Read, read_archive: Read, pattern: str, rows: Sequence[Any]) -> Steps[None]:
    """`rows` are the pattern's matches."""
    if len(results := (yield from selected(lambda row: row.job_id, rows))) < 2:
        return

    def makers(tx: Transaction, some: Sequence[Any]) -> list[tuple[str, int]]:
        first = originals(tx, (row.job_id for row in some))
        return [(row.name, first[row.job_id]) for row in some]

    made = dict((yield from read_chunks(read, makers, results)))
    for search in (
        _with_merged(read, made),
        _sent_twice(read, made),
        _split_and_whole(read, read_archive, made),
    ):
        if both := (yield from search):
            raise BadInput(
                f"the input {pattern} matches both {both}, which would count twice: "
                "narrow the pattern to one or the other, or remove one with `data rm`"
            )


def _with_merged(read: Read, made: Mapping[str, int]) -> Steps[str]:
    names = {job_id: name for name, job_id in made.items()}
    for merge_id, merged in (
        yield from read_chunks(read, lambda tx, some: merged_by(tx, some).items(), list(names))
    ):
        both, parts = f"the merged file {names[merge_id]} and", merged.job_ids
        earlier = read(lambda tx: load_producers(tx, samples.earlier_parts(tx, merged.root_id)))  # noqa: B023
        for part in earlier.values():
            for job_id in (yield from selected(part.has, list(names))):
                return f"{both} its part {names[job_id]}"
        for job_id in (yield from selected(names.__contains__, parts)):
            return f"{both} its part {names[job_id]}"

        def rivals(tx: Transaction, some: Sequence[int]) -> list[int]:
            rows = overlapping(tx, merged.root_id, covers_of(tx, list(some)))  # noqa: B023
            others = [*(row.job_id for row in rows), *final_merges(tx, rows)]
            return [job_id for job_id in others if job_id in names]

        for job_id in (yield from read_chunks(read, rivals, parts)):
            return f"{both} {names[job_id]}, another result of the same work"
    return ""


def _sent_twice(read: Read, made: Mapping[str, int]) -> Steps[str]:
    """Results of one place for the same events, files or parameter, which the first release allowed.

    Or for work that was split in two ways, which nothing shows to be different.
    """
    first_id, last_id = min(made.values()), max(made.values())
    if read(lambda tx: in_one_submission(tx, first_id, last_id)):
        return ""
    names = defaultdict(list)
    for name, job_id in made.items():
        names[job_id].append(name)
        yield 1
    # In this order, if any two covers overlap then two neighbours do.
    before, name_before = Cover("", "", 0, 0), ""
    for cover in sorted((yield from read_chunks(read, covers_of, list(names)))):
        yield 2 + len(names[cover.job_id]) // 10
        if name := next((each for each in names[cover.job_id] if lies_under(cover.outline, each)), ""):
            is_within = before.events and cover.events and cover.span[0] in before.span
            is_same = cover.start == before.start and not cover.is_marker
            if cover.outline == before.outline and (is_within or is_same):
                return f"{name_before} and {name}, results of the same work"
            if cover.outline == before.outline and _split_by(cover) != _split_by(before):
                return f"{name_before} and {name}, results in one place of work that was split in two ways"
            before, name_before = cover, name
    return ""


def _split_by(cover: Cover) -> tuple[bool, ...]:
    return bool(cover.events), cover.is_file, cover.is_node, cover.is_marker


def _split_and_whole(read: Read, read_archive: Read, made: Mapping[str, int]) -> Steps[str]:
    """Files of one base name, where that in a folder above was made from the other or from its input.

    Where a split and a plain job wrote to one place, only their catalogue input can show that they differ.
    """
    pairs = yield from _nested(made)
    job_ids = sorted({made[name] for pair in pairs for name in pair})
    inputs, covered, places = (defaultdict[int, set[str]](set) for _ in range(3))
    # A job is in the archive before it leaves the Job DB.
    for source in (read, read_archive):
        found = yield from read_chunks(
            source, lambda tx, some: lineage.uses(tx, some, "read").items(), job_ids
        )
        for (job_id, _), uses in found:
            inputs[job_id].update(use.name for use in uses)
            yield len(uses)
    for cover in (yield from read_chunks(read, covers_of, job_ids)):
        covered[cover.job_id].add(cover.start)
        places[cover.job_id].add(cover.outline)
        yield 1
    for upper, lower in pairs:
        whole, part = inputs[made[upper]], inputs[made[lower]]
        # Jobs may well share one input, such as a calibration, but not one that the work was split by.
        if lower in whole or (part and part <= whole) or not whole.isdisjoint(covered[made[lower]]):
            return f"{upper} and {lower}, results of the same input"
        is_alike = made[upper] not in places and any(
            _is_place_of(o, upper) for o in places.get(made[lower], ())
        )
        if is_alike and not (whole and part):
            return f"{upper} and {lower}, a plain job's result and a split's in the same place"
        yield 2
    return ""


def _is_place_of(outline: str, name: str) -> bool:
    """Whether a split with this outline has the name's folder as its OutputPath."""
    return outline.startswith(f"{logical_names.folder(name)}**/") and logical_names.matches(outline, name)


def _nested(made: Mapping[str, int]) -> Steps[list[tuple[str, str]]]:
    depths, pairs = set[int](), list[tuple[str, str]]()
    for some in chunks(list(made), CHUNK):
        depths.update(name.count("/") for name in some)
        yield len(some) // 10
    for lower, job_id in made.items() if len(depths) > 1 else ():
        base = logical_names.base_name(lower)
        above = (folder + base for folder in logical_names.folders_above(lower))
        pairs += ((upper, lower) for upper in above if made.get(upper, job_id) != job_id)
        yield lower.count("/")
    return pairs
