"""OpenEnded: a split by files that goes on taking files. What contradicts it is refused here."""

from dirac_wms.core import logical_names
from dirac_wms.core.limits import GROWING_SUBJOBS
from dirac_wms.jdl.fields import Entries, setting
from dirac_wms.jdl.subjobs.expansion import Expansion, FileSplit
from dirac_wms.jdl.syntax.source import Warnings, brief

_GROUP_WAIT_SECONDS = 600
_CONTRADICTIONS = {
    "ReplaceOutput": "it can't know whether it will cover all that it would replace. Use `dirac-wms redo`, "
    "`dirac-wms mend` or another OutputPath",
    "MaxWaitTime": "files may arrive at any time. Deadline ends a campaign at a set time",
    "ExpiryTime": "files may arrive at any time. Deadline ends a campaign at a set time",
}


def opened(split: FileSplit, entries: Entries, lacks_args: bool) -> tuple[FileSplit, int]:
    """The split, and the most subjobs that it may gain, which is 0 unless it is open-ended."""
    if not setting(entries, "OpenEnded", lacks_args):
        return split, 0
    seconds = setting(entries, "GroupWaitTime", lacks_args)
    split = split._replace(is_open=True, wait_seconds=_GROUP_WAIT_SECONDS if seconds is None else seconds)
    return split, setting(entries, "MaxSubjobs", lacks_args) or GROWING_SUBJOBS


def check(entries: Entries, expansion: Expansion, lacks_args: bool, warnings: Warnings) -> None:
    if not setting(entries, "OpenEnded", lacks_args):
        for key in ("GroupWaitTime", *["MaxSubjobs"] * (not expansion.room)):
            if key in entries and not lacks_args:
                warnings.refuse(
                    entries[key].place, f"{entries[key].name} has no effect without OpenEnded = true"
                )
        return
    entry = entries["OpenEnded"]
    if not expansion.file_split:
        rivals = (
            e.name for key, e in entries.items() if key.lower().startswith(("parameters", "nodes", "split"))
        )
        rival = next(rivals, "")
        cause = f"can't be combined with {rival}: it needs" if rival else "needs"
        warnings.refuse(
            entry.place, f"{entry.name} {cause} a split by files, with FilesPerJob or BytesPerJob"
        )
        return
    for key, why in _CONTRADICTIONS.items():
        if setting(entries, key, lacks_args):
            warnings.refuse(
                entries[key].place, f"{entry.name} can't be combined with {entries[key].name}: {why}"
            )
    for name in (name for name in expansion.file_split.input_data if not logical_names.is_pattern(name)):
        cause = f"with {entry.name}, each entry of InputData must be a pattern, and {brief(name)} is one file"
        warnings.refuse(entries["InputData"].place, f"{cause}. A folder ends with /")
        break
