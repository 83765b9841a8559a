"""Checks the attributes with which a job works in place, on a shared file system."""

from dirac_wms.jdl.fields import wrong
from dirac_wms.jdl.job import Fields, value_of

_STREAMS = ("StdInputPath", "StdOutputPath", "StdErrorPath")


def check(fields: Fields) -> None:
    for key in ("WorkingDirectory", *_STREAMS):
        if not (path := value_of(fields, key)):
            continue
        entry = fields[key].entry
        if not value_of(fields, "SharedFileSystem"):
            raise wrong(entry, "this needs SharedFileSystem, the name of the file system that has the path")
        if key not in _STREAMS and not path.startswith("/"):
            raise wrong(entry, "this must be an absolute path")
        if not (path.startswith("/") or value_of(fields, "WorkingDirectory")):
            raise wrong(entry, "a relative path needs a WorkingDirectory")
    if value_of(fields, "StdInputPath") and value_of(fields, "StdInput"):
        raise wrong(fields["StdInputPath"].entry, "this can't be combined with StdInput")
