"""Finds the class for a CE type. Only the adapters that are used get imported."""

import importlib
from importlib.metadata import entry_points
from typing import Any

from dirac_wms.agents.batch.base import BatchSystem
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput

ENTRY_POINTS = "dirac_wms.ces"
BUILT_IN = (
    *("slurm", "htcondor", "sge", "drmaa"),
    *("pbs", "torque", "lsf", "loadleveler", "bqs", "custom"),
    *("htcondor-ce", "gram", "arc", "grid", "kubernetes"),
)


def system_class(name: str) -> type[BatchSystem[Any]]:
    added = {point.name.lower(): point for point in entry_points(group=ENTRY_POINTS)}
    if name not in BUILT_IN and name not in added:
        known = ", ".join(sorted({"local", *BUILT_IN, *added}))
        raise BadInput(f"unknown CE type {name[:100]!r}; the known types are: {known}")
    try:
        if name in BUILT_IN:
            found = importlib.import_module(f"dirac_wms.agents.batch.{name.replace('-', '_')}").System
        else:
            found = added[name].load()
    except (ImportError, AttributeError) as error:
        raise BadInput(f"the CE type {name!r} can't be loaded: {error}") from None
    if not (isinstance(found, type) and issubclass(found, BatchSystem)):
        raise BadInput(f"the entry point for the CE type {name!r} is not a BatchSystem")
    return found


def open_system(settings: CeSettings) -> BatchSystem[Any]:
    return system_class(settings.type)(settings)
