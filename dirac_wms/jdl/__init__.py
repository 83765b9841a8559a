"""Reads, checks and expands job descriptions, with the standard library only.

`dirac_wms.jdl.classads.evaluation` needs the ClassAd library, so it is not imported here.
"""

from dirac_wms.jdl.changes import check_changes
from dirac_wms.jdl.combined.description import Combined
from dirac_wms.jdl.description import Description
from dirac_wms.jdl.dialects import DIALECTS
from dirac_wms.jdl.inputs import LocalInput, input_key
from dirac_wms.jdl.names import EDITION
from dirac_wms.jdl.reading import load, parse
from dirac_wms.jdl.subjobs.expansion import FileSplit

__all__ = [
    "DIALECTS",
    "EDITION",
    "Combined",
    "Description",
    "FileSplit",
    "LocalInput",
    "check_changes",
    "input_key",
    "load",
    "parse",
]
