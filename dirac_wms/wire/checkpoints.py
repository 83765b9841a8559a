"""The part of the pilot's protocol that moves checkpoints. To the server, one is an opaque file.

Each call takes the pilot's token and the attempt's key, can be repeated, and is refused with `stale_attempt`
once the attempt has ended.
"""

from typing import TypedDict

# POST a Resumption once the inputs are in. It gives the Saved to start from, or an empty object.
RESUME_PATH = "/api/v1/attempts/{job}/{attempt}/resume"
# GET: the job's checkpoint. 404 when it is lost or has been replaced.
# PUT, with the fields of an Offer as the query: a new one.
CHECKPOINT_PATH = "/api/v1/attempts/{job}/{attempt}/checkpoint/{sha256}"

_LONGEST_SAVING_SECONDS = 300.0


class _Checkpointing(TypedDict):
    files: list[str]  # files, folders and globs; only a glob may match nothing
    exit_code: int


class Checkpointing(_Checkpointing, total=False):
    # Set by the pilot, which starts each round itself. A command made without it repeats until the end.
    is_one_round: bool


class Resumption(TypedDict):
    made_from: str  # a digest of the program, its arguments and all of its input
    damaged: str  # the SHA-256 of a checkpoint that couldn't be had or read, or empty


class Saved(TypedDict):
    sha256: str
    serial: int  # how many the job has made, counted through the attempts that led to it
    content: str  # a digest of the CheckpointFiles alone


class Offer(TypedDict):
    serial: int
    content: str
    made_from: str
    seconds: float  # that this attempt's payload has run for


def saving_seconds(life_seconds: float) -> float:
    """So long before a pilot leaves, its payloads that make checkpoints get TERM."""
    return min(_LONGEST_SAVING_SECONDS, life_seconds / 10)
