"""The part of `sync` that lets users see into and steer running jobs.

The pilot sends a status (`Word`) for each attempt that is not plainly running. The server replies with
commands (`Orders`) only where that status must change, so they stop once the pilot has obeyed them.
Acknowledgements are explicit, so an agent that relays them keeps only the latest of each: see `once_obeyed`.
"""

from typing import Literal, TypedDict

Stream = Literal["stdout", "stderr"]
CredentialKind = Literal["token", "proxy"]

# A followed log is asked for in windows of this size. Each starts at a multiple of it.
WINDOW_BYTES = 512 * 1024
MAX_WINDOWS = 16  # of one attempt
# What a payload may say. A name is that of a parameter or a barrier.
NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
STATUS_BYTES = 255
VALUE_BYTES = 1000
MAX_PARAMETERS = 100
MESSAGE_BYTES = 500
MAX_MEMBERS = 1000  # the subjobs at one barrier
MAX_BARRIERS = 1000  # that one subjob checks in at
MAX_OPEN_BARRIERS = 16  # that one attempt has had no answer from


class Window(TypedDict):
    id: int  # never used again, so one that is opened anew is filled anew
    stream: Stream
    start: int


class Chunk(TypedDict):
    window: int
    offset: int  # in the log
    data: str  # base64


class _Telling(TypedDict):
    serial: int


class Telling(_Telling, total=False):
    """Repeated as it is until orders say that it was `heard`. Only an attempt's end replaces it sooner."""

    status: str
    parameters: dict[str, str]  # all of them
    chunks: list[Chunk]


class CheckIn(TypedDict):
    ticket: int
    barrier: str
    message: str


class Answer(TypedDict):
    ticket: int
    messages: list[str]  # in the order of the subjobs
    refusal: str


class Credentials(TypedDict):
    version: str
    files: dict[CredentialKind, str]
    lack: str  # if there are none, why


class _About(TypedDict):
    job: int
    attempt: int


class Word(_About, total=False):
    """An attempt's live status. The pilot repeats it past the attempt's end, until `telling` is heard."""

    suspended: bool
    vacating: bool
    windows: list[int]  # those being filled
    telling: Telling
    check_ins: list[CheckIn]  # those with no answer yet
    credentials: str  # if the job asks for them: the version that it has, at first empty


class _Orders(_About):
    suspended: bool
    windows: list[Window]


class Orders(_Orders, total=False):
    """The server's commands for one attempt. They may hold a secret, so they are never logged."""

    heard: int
    vacate: str  # why it is to be evicted, once it has had the time to save a checkpoint
    answers: list[Answer]
    credentials: Credentials


class LiveRequest(TypedDict, total=False):
    """A caller that leaves this out of its call is given no orders. An empty one is enough."""

    words: list[Word]
    # Its tellings needn't be acknowledged before `wait_seconds` have passed. A steady stream of them
    # then costs one call each, and not a second one to hold in between.
    patient: bool


class LiveReply(TypedDict, total=False):
    orders: list[Orders]
    can_wait: bool  # the call is patient, and these only acknowledge


def once_obeyed(word: Word, orders: Orders) -> Word:
    """The status that an agent reports for a pilot that may not have seen `orders`, so they aren't resent.

    `orders` are all that have come for the attempt, each laid over the last as `{**older, **newer}`.
    """
    said = word.copy()
    said["suspended"] = orders["suspended"]
    said["windows"] = [window["id"] for window in orders["windows"]]
    if "telling" in word and word["telling"]["serial"] == orders.get("heard"):
        del said["telling"]
    if "check_ins" in word:
        answered = {answer["ticket"] for answer in orders.get("answers", ())}
        said["check_ins"] = [each for each in word["check_ins"] if each["ticket"] not in answered]
    if "credentials" in word and "credentials" in orders:
        said["credentials"] = orders["credentials"]["version"]
    return said
