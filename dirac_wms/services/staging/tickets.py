"""Signed permits for one attempt to read or write one file, through the server or with its help."""

import base64
import hmac
import secrets
from functools import cached_property

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import NotPermitted
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import signing_keys
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.staging.transfers import Claim
from dirac_wms.wire.staging import Place

PATH = "/api/v1/attempts/{job}/{attempt}/tickets/{ticket}"


class Ticket(msgspec.Struct, array_like=True, frozen=True):
    element: str  # empty for the sandbox store
    path: str
    sha256: str
    size: int
    write: bool = False


class Tickets:
    def __init__(self, db: JobDb) -> None:
        self._db = db

    def place(self, claim: Claim, ticket: Ticket) -> Place:
        body = msgspec.json.encode(ticket)
        text = base64.urlsafe_b64encode(self._sign(claim, body) + body).decode().rstrip("=")
        address = PATH.format(job=claim.job_id, attempt=claim.number, ticket=text)
        return {"element": ticket.element or "sandboxes", "way": "server", "address": address}

    def redeem(self, claim: Claim, text: str, write: bool | None) -> Ticket:
        """The attempt must still be open. With None, a ticket of either direction will do."""
        self._db.read(claim.verify_open)
        data = base64.urlsafe_b64decode(text + "A" * (len(text) % 4 == 1) + "==")
        if hmac.compare_digest(data[:32], self._sign(claim, data[32:])):
            ticket = msgspec.json.decode(data[32:], type=Ticket)
            if write in (None, ticket.write):
                return ticket
        raise NotPermitted("this ticket was not given to this attempt for this use")

    def _sign(self, claim: Claim, body: bytes) -> bytes:
        return hmac.digest(self._key, f"{claim.job_id} {claim.number} ".encode() + body, "sha256")

    @cached_property
    def _key(self) -> bytes:
        def fetch(tx: Transaction) -> str:
            value: str | None = tx.scalar(
                sa.select(signing_keys.c.value).where(signing_keys.c.name == "tickets")
            )
            if not value:
                tx.insert_row(signing_keys, name="tickets", value=(value := secrets.token_hex(32)))
            return value

        return self._db.write(fetch).encode()
