"""The kinds of Computing Element, one module for each."""

from dirac_wms.agents.ces.base import ComputingElement
from dirac_wms.agents.ces.local import LocalCe
from dirac_wms.core.errors import BadInput

_TYPES: dict[str, type[ComputingElement]] = {"local": LocalCe}


def ce_class(name: str) -> type[ComputingElement]:
    if name not in _TYPES:
        raise BadInput(f"unknown CE type {name[:100]!r}; the known types are: {', '.join(sorted(_TYPES))}")
    return _TYPES[name]
