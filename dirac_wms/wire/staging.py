"""The part of the pilot's protocol that moves data, which is too long or too short-lived for an assignment.

Its calls are JSON posts with the pilot's token, and the attempt's key in KEY_HEADER. Each can be repeated,
and is refused with `stale_attempt` once the attempt has ended.
"""

from fnmatch import fnmatchcase
from typing import Literal, TypedDict

# POST {"after": 0} gives an InputPage. Presigned URLs last an hour: ask again after that.
INPUTS_PATH = "/api/v1/attempts/{job}/{attempt}/stage-in"
# POST {"files": [NewFile]} with all of the attempt's files gives {"places": [[Place]]}, in the same order.
# Any other refusal, such as a logical name that is taken, fails the job with its message.
OUTPUTS_PATH = "/api/v1/attempts/{job}/{attempt}/stage-out"
# After a place's `ticket`. POST {"authorities": DIGEST} gives a FileToken. The digest is the SHA-256 of those
# that the pilot has for that element, if any.
TOKEN_SUFFIX = "/token"
# After a place's `ticket`, once the file is written there. POST an Upload gives a Check.
CHECK_SUFFIX = "/check"
# Pilots from this level know both, and can verify a file by Adler-32.
CHECKING_LEVEL = 3
# With the scheme and the host, the `source` of a Fault for an InputSandbox's URL that can't be reached here.
URL_SOURCE = "url:"
# A merge packs the parts of what it can't merge under their name with this added.
PARTS_SUFFIX = ".tar"


class _PlaceExtras(TypedDict, total=False):
    ticket: str  # a path on our server, for a place of the way `token`, and any that is written directly
    # A pilot of the server's own account makes its files as private as the server does.
    root: str
    server_uid: int


class Place(_PlaceExtras):
    """One way to read or write a file. None holds a key of the storage element."""

    element: str
    # server: a GET or PUT of this path on our server, with the token and the key.
    # folder: an absolute path on the node. A writer makes the folders, and renames the file into place.
    # url: a GET or PUT of this presigned HTTP(S) URL, with no token.
    # command: a URL for the site's copy command for its scheme, such as xrdcp or globus-url-copy.
    # token: a GET or PUT of this HTTPS URL, with a FileToken.
    way: Literal["server", "folder", "url", "command", "token"]
    address: str


class FileToken(TypedDict, total=False):
    """Empty if there is none, and the file is to go through the server."""

    token: str  # a bearer token for one file and one direction, which lasts minutes
    authorities: str  # the CAs that vouch for the element, as PEM text, unless the pilot has them


class Upload(TypedDict):
    """What a storage element's own checksum can be compared with."""

    id: str  # new each time that the file is sent
    adler32: str
    md5: str


class Check(TypedDict, total=False):
    """Empty if the copy is sound. Only then may the pilot report it as Stored."""

    pending: bool  # ask again
    problem: str


class _StagedInput(TypedDict):
    name: str  # for messages
    # Relative to the attempt's folder: the file's path, or for an archive the folder to unpack it in.
    path: str


class StagedInput(_StagedInput, total=False):
    size: int
    sha256: str  # as `checksums` describes it; absent only for a URL in the input sandbox
    data: str  # the content in base64, instead of `places`
    places: list[Place]  # try them in order, until one gives the right checksum
    archive: bool
    members: list[str]  # take only these names or globs from the archive, each under its base name
    # data: goes in DIRAC_WMS_INPUT_LIST. For a merge, each input job has a folder, and they come in order:
    # its `data` (an archive stands for its files, sorted), then its `stdout` and `stderr`, even if empty.
    role: Literal["data", "stdout", "stderr", "sandbox"]
    source: str  # what to name in a Fault
    part: int  # for a merge, the index of the input job, or of the first subjob under it
    from_merge: bool  # that job is a lower merge
    made_as: list[str]  # of a subjob's catalogue file: the entries of its OutputData, as paths in its folder


class InputPage(TypedDict):
    items: list[StagedInput]
    next: int  # the next call's `after`, or 0


class NewFile(TypedDict):
    name: str  # its path in the attempt's folder; empty for the `output` archive
    size: int
    sha256: str


class Stored(TypedDict):
    """Where a NewFile went: the first of its places that worked."""

    name: str
    element: str


class Fault(TypedDict):
    """A place that gave the wrong checksum or surely lacks the file.

    One that didn't answer is no fault, unless it is a URL_SOURCE.
    """

    source: str
    element: str


class Merge(TypedDict, total=False):
    """With no `executable` in the assignment, the pilot merges each output by a recipe or by its format."""

    # Shell commands, run with DIRAC_WMS_OUTPUT and DIRAC_WMS_INPUT_LIST: by pattern, and then for any name.
    recipes: list[tuple[str, str]]
    recipe: str
    collect: bool  # the output is every file and folder that the merge leaves, instead of `outputs`
    max_bytes: int  # for its output and each log, in place of the sandbox limit
    # Another merge reads its output. If it sends none, that one is given this one's inputs instead.
    is_lower: bool
    is_associative: bool  # so a recipe may be given its own results
    has_outputs: bool  # the subjobs declare outputs, so no log is data
    subjobs: int  # how many lie under it
    left: list[str]  # the entries of the subjobs' OutputData that it isn't given


class _MergedFile(TypedDict):
    Method: str  # lines, table, json, json lines, hadd, recipe or parts
    Subjobs: list[list[int]]  # the first and the last index of each run of those that made it


class MergedFile(_MergedFile, total=False):
    Reason: str  # why it is left in parts
    Path: str  # of the tar that holds those
    NotAdded: list[str]  # the objects of a ROOT file that keep a cycle for each part


class MergeSummary(TypedDict):
    """What the pilot's own final merge did."""

    Files: dict[str, MergedFile]
    Unchanged: int  # files that one subjob alone made
    InCatalogue: list[str]  # as `left`


def recipe_for(order: Merge, name: str) -> str:
    """A pattern matches a name with or without its folders."""
    for pattern, recipe in order.get("recipes", ()):
        if fnmatchcase(name, pattern) or fnmatchcase(name.rpartition("/")[2], pattern):
            return recipe
    return order.get("recipe", "")
