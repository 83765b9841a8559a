"""What only the server can check about a submission: its sites, storage and the jobs that it names."""

from dirac_wms import jdl
from dirac_wms.core import logical_names
from dirac_wms.core.errors import BadInput, TooLarge
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import JOB_FILES
from dirac_wms.core.pacing import paced
from dirac_wms.core.spec import Needs, Payload
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.data.output_names.naming import Namer
from dirac_wms.services.matching.resources import CeShape, KnownCes

_URL_SCHEMES = ("gsiftp://", "root://", "roots://")


def check_data(caller: Caller, description: jdl.Description, stores: Stores) -> None:
    """It looks at every node, but only at the ends of a sequence. A wrong subjob between them fails alone."""
    for part in description.parts:
        _check_part(caller, part, stores)


def _check_part(caller: Caller, description: jdl.Description, stores: Stores) -> None:
    namer = Namer(caller.owner, caller.group, 1, description)
    is_split = description.kind == "files"
    if is_split and not description.file_split.input_data:
        raise BadInput("a job that is split by files needs InputData: name the files, or a pattern")
    for name in paced(description.file_split.input_data) if is_split else ():
        logical_names.clean_new(name, patterns=True)
    for index in paced(description.ends):
        _check_payload(namer, description.payload(index, 1, [] if is_split else None), stores)
    if description.merge:
        _check_payload(namer, description.merge_payload(1), stores)


def _check_payload(namer: Namer, payload: Payload, stores: Stores) -> None:
    if len(payload.input_data) > JOB_FILES:
        raise TooLarge(f"one job may read at most {JOB_FILES:,} files: split it with FilesPerJob")
    for name in paced(payload.input_data):
        logical_names.clean_new(name, patterns=True)
    for entry in paced(payload.remote_inputs):
        if logical_names.is_logical(entry):
            logical_names.clean_new(entry)
        elif not entry.startswith(_URL_SCHEMES):
            raise BadInput(
                f"InputSandbox names {entry[:200]!r}, but only LFN:, {', '.join(_URL_SCHEMES)} can be fetched"
            )
    if payload.output_data:
        stores.for_output(payload.output_se)
        namer.names(1, 0, payload)


def _allowed(needs: Needs, known: KnownCes) -> list[CeShape]:
    return [
        shape
        for site, shape in known
        if needs.ce_name in ("", site, f"{site}/{shape.name}") and (not needs.sites or site in needs.sites)
    ]


def event_counts(description: jdl.Combined, known: KnownCes) -> tuple[int, ...]:
    """By block, how many subjobs it needs on these CEs if it is split by events, or else 0."""
    return tuple(
        part.count_within(time_limit_seconds(part.needs(0), known)) if part.kind == "events" else 0
        for part, _ in paced(description.blocks)
    )


def time_limit_seconds(needs: Needs, known: KnownCes) -> int:
    """Of the CE that allows these jobs the most, or 0 if there is none or it isn't known."""
    limits = [int(shape.seconds) for shape in _allowed(needs, known)]
    return max(limits, default=0) if all(limits) else 0
