"""The sets of files that a pilot starts with, and the route by which it sends its log."""

from __future__ import annotations

from typing import Literal, TypedDict

from dirac_wms.wire.messages import Attribute

# GET, with no token: a file or a manifest. pilot/bootstrap.py, which imports nothing, spells it too.
FILE_PATH = "/pilot-files/{sha256}"
# POST {"text": ...}, with the pilot's token.
LOG_PATH = "/api/v1/pilot-log"
LOG_CHARACTERS = 128 * 1024

FILE_BYTES = 32 * 1024 * 1024
FILES_IN_A_SET = 200

# The node attribute that says why a pilot takes no job, and how its value begins.
FAULT_ATTRIBUTE = "PilotFault"
FAULT_PREFIX = "Validation failed: "
# These are always ClassAd text, however they are given.
STARTS = ("START", "GLIDEIN_Start", "GLIDECLIENT_Start", "GLIDECLIENT_Group_Start")
PREEMPTS = ("PREEMPT", "GLIDEIN_Preempt")
POLICIES = (*STARTS, *PREEMPTS)
# These are always whole seconds.
MAX_WALLTIME, JOB_MAX_TIME, MAX_IDLE = "GLIDEIN_Max_Walltime", "GLIDEIN_Job_Max_Time", "GLIDEIN_Max_Idle"
LIFETIMES = (MAX_WALLTIME, JOB_MAX_TIME, MAX_IDLE)
# By this message the server knows a job that has outlasted its pilot.
TIME_RAN_OUT = "The pilot's time ran out"
ISOLATION = "GLIDEIN_Glexec_Use"
NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_]{0,254}"

Kind = Literal["regular", "exec", "wrapper", "untar"]


class Listed(TypedDict):
    name: str
    kind: Kind
    sha256: str
    size: int
    attribute: str  # if not empty, the name under which scripts find the file's path, or its unpacked folder


class Manifest(TypedDict):
    """It is itself a file, in JSON, so its hash vouches for every byte of its set."""

    role: Literal["pilot", "collaboration", "site"]
    files: list[Listed]
    attributes: dict[str, Attribute]
    expressions: dict[str, str]


class Sets(TypedDict):
    """Those that a site's next pilot gets."""

    url: str  # of the plain port, or empty if the server has none
    manifests: list[str]  # the collaboration's and then the site's, where there is one


class PilotSets(Sets, total=False):
    privatePaths: list[str]  # the server's own files and backups, which no confined payload may see
    storage: list[str]  # each `scheme://host[:port]` that pilots' transfers go to, and so a relay may


def unpacked_name(name: str) -> str:
    """The folder, beside the other files, that an `untar` file becomes."""
    for ending in (".tar.gz", ".tar.bz2", ".tar.xz", ".tgz", ".tar"):
        if name.lower().endswith(ending) and name[: -len(ending)].strip("."):
            return name[: -len(ending)]
    return f"{name}.d"


def both_ends(text: str, most: int) -> str:
    """A log's start says how the pilot began, and its end why it left."""
    if len(text) <= most:
        return text
    gap = "\n[... a part is left out ...]\n"
    half = (most - len(gap)) // 2
    return text[:half] + gap + text[-half:]
