"""Checks the attributes with which a job saves checkpoints."""

import posixpath

from dirac_wms.jdl.fields import wrong
from dirac_wms.jdl.job import Fields, value_of

_FILES, _CODE = "CheckpointFiles", "CheckpointExitCode"
_IN_PLACE = "what a job writes there is no part of a checkpoint, and would be written twice"
_CLASHES = {
    **dict.fromkeys(("WorkingDirectory", "StdOutputPath", "StdErrorPath"), _IN_PLACE),
    "NodeGroups": "such a job runs only in direct mode, where no checkpoint is saved",
}


def check(fields: Fields) -> None:
    files, code = value_of(fields, _FILES), value_of(fields, _CODE)
    if files and not code:
        raise wrong(
            fields[_FILES].entry, f"this needs {_CODE}, with which the program says that it has saved"
        )
    if not code:
        return
    if not files:
        raise wrong(fields[_CODE].entry, f"this needs {_FILES}, which names what to save")
    for key, cause in _CLASHES.items():
        if value_of(fields, key):
            raise wrong(fields[_FILES].entry, f"this can't be combined with {key}: {cause}")
    logs = {value_of(fields, "StdOutput") or "std.out", value_of(fields, "StdError") or "std.err"}
    if set(map(posixpath.normpath, files)) <= set(map(posixpath.normpath, logs)):
        raise wrong(fields[_FILES].entry, "the logs are always saved: name the files that hold the state")
