"""The Python API. Only the names below are public, and `dirac_wms` has them too."""

from typing import TYPE_CHECKING

from dirac_wms.client.client import Client
from dirac_wms.client.records import Changes, FetchedFile, JobOutput, Listener, Progress
from dirac_wms.core.errors import (
    BadInput,
    Conflict,
    JdlError,
    JobFailed,
    NotAuthenticated,
    NotFound,
    NotPermitted,
    TimedOut,
    TooLarge,
    Unavailable,
    WmsError,
)
from dirac_wms.core.records import DataRecord, JobRecord

# The command line needs none of these, and starts faster without them.
_LAZY = {
    "Event": "events",
    "Job": "job",
    "JobHandle": "handle",
    "Subscription": "events",
    "local_server": "local",
    "placeholder": "jdl_writer",
}
if TYPE_CHECKING:
    from dirac_wms.client.events import Event, Subscription
    from dirac_wms.client.handle import JobHandle
    from dirac_wms.client.jdl_writer import placeholder
    from dirac_wms.client.job import Job
    from dirac_wms.client.local import local_server
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'dirac_wms.client' has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"dirac_wms.client.{_LAZY[name]}"), name)

    def __dir__():
        return [*globals(), *_LAZY]


__all__ = [
    "BadInput",
    "Changes",
    "Client",
    "Conflict",
    "DataRecord",
    "Event",
    "FetchedFile",
    "JdlError",
    "Job",
    "JobFailed",
    "JobHandle",
    "JobOutput",
    "JobRecord",
    "Listener",
    "NotAuthenticated",
    "NotFound",
    "NotPermitted",
    "Progress",
    "Subscription",
    "TimedOut",
    "TooLarge",
    "Unavailable",
    "WmsError",
    "local_server",
    "placeholder",
]
