"""Jobs that are split: by events, by input files, or by AliEn's production range."""

import math
import posixpath
import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial

from dirac_wms.core.campaigns import splitting
from dirac_wms.core.limits import GROWING_SUBJOBS, MB, QUANTITY, SUBJOBS
from dirac_wms.jdl.fields import Entries, Field, setting, wrong
from dirac_wms.jdl.placeholders import ARGUMENT, FIRST, Context, Placeholders, Slot
from dirac_wms.jdl.subjobs import open_ended, seeds
from dirac_wms.jdl.subjobs.expansion import (
    AS_WRITTEN,
    EventDivision,
    Events,
    Expansion,
    FileSplit,
    checked_count,
    subjob_slots,
)
from dirac_wms.jdl.syntax import tree
from dirac_wms.jdl.syntax.source import Warnings, brief
from dirac_wms.jdl.values import PATH_CHARACTERS

# About half of these may go on probes.
_LEAST_ROOM = 100
_PRODUCTION = re.compile(r"production *: *([0-9]{1,18}) *- *([0-9]{1,18})")
_COUNTER = re.compile(r"#alien_(?:counter|split)(?:_(0?[0-9]{1,2})i)?#", re.IGNORECASE)
_FILE = re.compile(r"#alien(first|last|all)?(filename|fulldir|dir)(?:/([^/]+)/([^/]*)/)?#", re.IGNORECASE)


def by_events(
    entries: Entries, count: int | None, warnings: Warnings, division: EventDivision = AS_WRITTEN
) -> Expansion:
    """With `count`, there are that many subjobs, and not as many as the targets give."""
    total, fixed = setting(entries, "NbEvents"), setting(entries, "EventsPerJob")
    seconds = setting(entries, "CPUPerEvent") or Fraction(0)
    if not total:
        raise wrong(entries["Splittable"], "splitting by events needs NbEvents")
    origin = setting(entries, "FirstEvent") or 0
    part = division.extension or splitting.Extension((), origin, total, 0)
    start, total = part.first_event, part.events
    size, target_seconds, target_bytes = targets(entries)
    wall = Field(entries["WallTime"], Placeholders()).get(FIRST) if "WallTime" in entries else None

    def count_within(limit_seconds: int) -> int:
        limit = min(filter(None, (limit_seconds, wall)), default=0)
        most = fixed or splitting.events_per_subjob(seconds, size, target_seconds, target_bytes, limit)
        return splitting.subjob_count(total, most)

    cut, room, spare = None, 0, part.seeds
    from_zero: Callable[[int], splitting.EventRange]
    if fixed or seconds:
        natural = checked_count(count_within(0), entries["NbEvents"])
        count = count or natural
        if count > total:
            raise wrong(entries["NbEvents"], f"{total} events are too few for {count} subjobs")
        from_zero = partial(splitting.even_range, total, count)
        if fixed and count == natural:
            from_zero = partial(splitting.fixed_range, total, fixed)
    else:
        cut, room = division.cut or splitting.Cut.first(total), min(total, _room(entries))
        count, from_zero, spare = cut.count if cut.events == total else None, cut.range_of, spare | cut.seeds

    def range_of(index: int) -> splitting.EventRange:
        first, events = from_zero(index)
        return splitting.EventRange(start + first, events)

    def seed_of(index: int) -> int:
        return spare.get(index) or seeds.seed_of(range_of(index).first)

    first_event = Slot(lambda context: str(range_of(context[0]).first), distinct=True)
    seed = Slot(lambda context: str(seed_of(context[0])), distinct=True)
    slots = subjob_slots(room or count, seed, part.first_index) | {
        "%(firstevent)s": first_event,
        "%(nbevents)s": Slot(lambda context: str(range_of(context[0]).events)),
    }
    # The server gives spare seeds to the subjobs of an extension, and to those that it sizes by measurement.
    if not part.earlier:
        _check_seeds(entries, 0 if cut else count or 0, seed_of, warnings)
    events = Events(
        total,
        range_of,
        lambda limit: min(SUBJOBS, count_within(limit)),
        min(QUANTITY, math.ceil(range_of(0).events * seconds)),
        splitting.EventRange(start, total),
        splitting.EventRange(origin, start + total - origin),
        seed_of,
        cut,
    )
    return Expansion("events", count, Placeholders(slots), events=events, cover=(first_event,), room=room)


def _room(entries: Entries) -> int:
    room: int = setting(entries, "MaxSubjobs") or GROWING_SUBJOBS
    if room < _LEAST_ROOM:
        raise wrong(
            entries["MaxSubjobs"], f"sizing by measurement needs {_LEAST_ROOM} or more, for its probes"
        )
    return room


def targets(entries: Entries) -> tuple[Fraction, int, int]:
    """The bytes of an event, or 0, and the seconds and bytes that a subjob should keep within."""
    return (
        (setting(entries, "SizePerEvent") or Fraction(0)) * 1024,
        setting(entries, "TargetRunTime") or splitting.TARGET_SECONDS,
        (setting(entries, "TargetOutputSize") or 0) * MB or splitting.TARGET_BYTES,
    )


def _check_seeds(entries: Entries, count: int, seed_of: Callable[[int], int], warnings: Warnings) -> None:
    first, total = setting(entries, "FirstEvent") or 0, setting(entries, "NbEvents")
    if total > seeds.LARGEST and len(set(map(seed_of, range(count)))) < count:
        warnings.refuse(entries["NbEvents"].place, "two subjobs would get one seed: set another EventsPerJob")
    elif first and first + total > seeds.LARGEST:
        warnings.add(
            entries["FirstEvent"].place,
            f"seeds start again after {seeds.LARGEST:,} events, so these subjobs may share one with those "
            "of earlier events. `dirac-wms extend` adds events to a sample with seeds that it hasn't used",
        )


def with_own_events(entries: Entries, division: EventDivision) -> Entries:
    """An extension shows its own FirstEvent and NbEvents, and its expressions see them."""
    if not (part := division.extension):
        return entries
    own, place = {"FirstEvent": part.first_event, "NbEvents": part.events}, entries["NbEvents"].place
    return {**entries, **{name: tree.Entry(name, tree.literal(value), place) for name, value in own.items()}}


def _alien_slots(first: int, files: bool) -> Callable[[str], Slot | None]:
    def slot(text: str) -> Slot | None:
        if counter := _COUNTER.fullmatch(text):
            form = f"{counter[1] or ''}d"
            return Slot(lambda context: format(first + context[0], form), distinct=True)
        if files and (found := _FILE.fullmatch(text)):
            return Slot(partial(_file_names, found), longest=PATH_CHARACTERS)
        return None

    return slot


def _file_names(found: re.Match[str], context: Context) -> str:
    files = context[2]
    if not files:
        return found[0]
    chosen = {"all": files, "last": files[-1:]}.get((found[1] or "").lower(), files[:1])
    if found[2].lower() == "dir":
        chosen = list(map(posixpath.dirname, chosen))
    if found[2].lower() != "fulldir":
        chosen = list(map(posixpath.basename, chosen))
    return ",".join(name.replace(found[3], found[4]) if found[3] else name for name in chosen)


def by_split(entries: Entries, count: int | None, lacks_args: bool, warnings: Warnings) -> Expansion:
    """What Split, FilesPerJob and BytesPerJob ask for. `count` is the number of groups of files, if known."""
    mode = (setting(entries, "Split") or "").strip().lower()
    waits = lacks_args and bool(ARGUMENT.search(mode))
    if mode.startswith("production"):
        found = _PRODUCTION.fullmatch(mode)
        if not (found or waits):
            raise wrong(entries["Split"], f"expected a range like production:1-100, but found {brief(mode)}")
        first = int(found[1]) if found else 1
        count = checked_count(int(found[2]) - first + 1, entries["Split"]) if found else None
        slots = subjob_slots(count, seeds.seed_slot(lambda index: first + index))
        counter = Slot(lambda context: str(first + context[0]), distinct=True)
        return Expansion(
            "production", count, Placeholders(slots, _alien_slots(first, False)), cover=(counter,)
        )
    if mode not in ("", "file", "se") and not waits:
        raise wrong(entries["Split"], f"can't split by {brief(mode)}; use file, se or production:a-b")
    input_data = setting(entries, "InputData") or ()
    if not input_data:
        asker = next(entries[key] for key in ("Split", "FilesPerJob", "BytesPerJob") if key in entries)
        if "InputDataCollection" not in entries:
            raise wrong(asker, "splitting by files needs InputData")
        warnings.refuse(asker.place, "there is nothing to split until InputData names the files")
    files = setting(entries, "FilesPerJob", lacks_args) or int(mode == "file")
    query = setting(entries, "InputDataQuery", lacks_args) or ""
    split = FileSplit(input_data, files, setting(entries, "BytesPerJob", lacks_args) or 0, query)
    seed = seeds.consecutive_seeds((input_data, query) if query else input_data)
    split, room = open_ended.opened(split, entries, lacks_args)
    # `%n` must keep its width when the count is known at last.
    placeholders = Placeholders(subjob_slots(room or count, seed), _alien_slots(1, True))
    if query and Field(entries["InputDataQuery"], placeholders).slots:
        raise wrong(entries["InputDataQuery"], "it chooses the files to split, so it can have no placeholder")
    return Expansion("files", count, placeholders, file_split=split, room=room)
