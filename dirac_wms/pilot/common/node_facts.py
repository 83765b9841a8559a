"""The attributes, variables and wrappers that the start-up scripts have set for this node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dirac_wms.wire.messages import Attribute


class Findings(NamedTuple):
    attributes: Mapping[str, Attribute] = {}
    expressions: Mapping[str, str] = {}
    environment: Mapping[str, str] = {}  # for every payload
    wrappers: Sequence[str] = ()  # paths of shell scripts to source before each payload
    folders: Sequence[str] = ()  # that hold no secret, and that every payload must be able to read
    withdrawn: Sequence[str] = ()  # attributes of the CE that scripts have deleted
    fault: str = ""  # why the node failed its validation
