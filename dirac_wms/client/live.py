"""Following and steering running jobs, and delegating credentials to them."""

import binascii
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, cast

from dirac_wms.client.client import Client
from dirac_wms.client.records import Changes, Ids, selection


class Piece(NamedTuple):
    attempt: int  # 0 while no payload has started
    data: bytes
    skipped: int  # bytes before `data` that were not kept
    status: str  # the job's


def follow(client: Client, job: int, stream: Literal["stdout", "stderr"] = "stdout") -> Iterator[Piece]:
    """A job's log from its start, through every later attempt, until the job ends.

    A piece comes every few seconds at least, so some are empty. The last has the job's final status.
    """
    attempt = offset = started = 0
    seconds = 0
    while True:
        piece = client.session.call(
            "getJobLogPiece", id=job, stream=stream, attempt=attempt, offset=offset, timeoutSeconds=seconds
        )
        attempt, offset, seconds = piece["attempt"], piece["offset"], 5
        started = attempt if piece["started"] else started
        yield Piece(started, binascii.a2b_base64(piece["data"]), piece["skipped"], piece["status"])
        if piece["ended"]:
            return


def suspend(client: Client, ids: Ids = (), *, group: str = "") -> Changes:
    return _command(client, "suspendJobs", ids, group)


def resume(client: Client, ids: Ids = (), *, group: str = "") -> Changes:
    return _command(client, "resumeJobs", ids, group)


def delegate(client: Client, secret: str) -> dict[str, Any]:
    """`secret` is a token, or the content of an X.509 proxy file."""
    return dict(client.session.call("delegateCredential", secret=secret))


def credentials(client: Client) -> list[dict[str, Any]]:
    return list(client.session.call("listCredentials"))


def revoke(client: Client, kind: Literal["", "token", "proxy"] = "", owner: str = "") -> int:
    """Returns how many there were. Only an operator may name another `owner`."""
    return int(client.session.call("revokeCredentials", kind=kind, owner=owner))


def _command(client: Client, operation: str, ids: Ids, group: str) -> Changes:
    return cast(Changes, client.session.call(operation, **selection(ids, group)))
