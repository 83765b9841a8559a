"""Checks that two attempts of a job with Speculate can't spoil each other's work."""

from collections.abc import Iterable

from dirac_wms.jdl.fields import Entries, setting, wrong
from dirac_wms.jdl.job import Fields, value_of

_IN_PLACE = "two attempts would work on the same files"
_CLASHES = {
    **dict.fromkeys(("WorkingDirectory", "StdOutputPath", "StdErrorPath", "SharedFileSystem"), _IN_PLACE),
    "NodeGroups": "a second attempt takes only a pilot's idle slot, and never several nodes",
}


def check(entries: Entries, kind: str, jobs: Iterable[Fields], lacks_args: bool) -> None:
    """`jobs` are the nodes, or else the pattern of all the subjobs."""
    if not setting(entries, "Speculate", lacks_args):
        return
    if kind == "job":
        raise wrong(entries["Speculate"], "only a subjob gets a second attempt, and this job has no siblings")
    for fields in jobs:
        for key, why in _CLASHES.items():
            if key in fields and (fields[key].slots or value_of(fields, key)):
                raise wrong(fields[key].entry, f"this can't be combined with Speculate: {why}")
