"""Users' delegated credentials. They are stored encrypted, and leave only for their owners' jobs.

No message quotes any part of one.
"""

import math
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller
from dirac_wms.core.states import LEASED
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables import attempts, jobs, tokens
from dirac_wms.db.tables.live_tables import credentials
from dirac_wms.services.jobdb.access import require_access
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.ledger import SELECT_JOBS, JobDb, Ledger
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.wire.live import CredentialKind, Credentials

MAX_BYTES = 64 * 1024
_TOKEN = re.compile(r"[!-~]+")
_LATEST_SECONDS = 253_402_300_799  # the end of the year 9999


_NONCE_BYTES = 12
_REMEDY = "run `dirac-wms delegate`, and reschedule the job"

_OWN = credentials.c.owner == sa.bindparam("owner")
# One serves only while the token that delegated it is valid. Revoking that deletes it.
_ITS_TOKEN = tokens.c.id == credentials.c.token_id
_TOKEN_END = tokens.c.expires_at.label("token_expires_at")
_SELECT = (
    sa.select(credentials, _TOKEN_END).outerjoin(tokens, _ITS_TOKEN).where(_OWN).order_by(credentials.c.kind)
)
_DROP = credentials.delete().where(_OWN, credentials.c.kind.in_(KEYS))
_VERSIONS = (
    sa.select(jobs.c.id, credentials.c.version, _TOKEN_END)
    .join(credentials, credentials.c.owner == jobs.c.owner)
    .outerjoin(tokens, _ITS_TOKEN)
    .where(jobs.c.id.in_(KEYS))
)
_HOLDERS = (
    sa.select(attempts.c.holder_id)
    .distinct()
    .join(jobs, jobs.c.id == attempts.c.job_id)
    .where(jobs.c.state.in_(sorted(state.value for state in LEASED)), attempts.c.holder_id.is_not(None))
    .where(jobs.c.owner == sa.bindparam("owner"))
)


class Form(NamedTuple):
    kind: CredentialKind
    text: str
    expires_at: float | None


def read_credential(secret: str) -> Form:
    if len(secret) > MAX_BYTES:
        raise TooLarge(f"a credential may have at most {MAX_BYTES // 1024} kB")
    text = secret.removeprefix("\ufeff").replace("\r\n", "\n").strip()
    if "-----BEGIN " in text:
        return Form("proxy", f"{text}\n", _proxy_expiry(text.encode()))
    if not text:
        raise BadInput("the credential is empty")
    if not _TOKEN.fullmatch(text):
        raise BadInput(
            "the credential is neither an X.509 proxy in PEM nor a token, which is one word of ASCII"
        )
    return Form("token", text, _token_expiry(text))


def _token_expiry(token: str) -> float | None:
    """A JWT's own claim. Whoever is shown the token checks its signature."""
    import jwt

    try:
        seconds = float(jwt.decode(token, options={"verify_signature": False})["exp"])
    except (jwt.PyJWTError, ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
    return None if math.isnan(seconds) else min(max(seconds, 0), _LATEST_SECONDS)


def _proxy_expiry(pem: bytes) -> float:
    # Most servers never need these, and they are slow to load.
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        chain = x509.load_pem_x509_certificates(pem)
        key = load_pem_private_key(pem, None, unsafe_skip_rsa_key_validation=True)
        matches = key.public_key() == chain[0].public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise BadInput("an X.509 proxy file must hold certificates and a key with no password") from None
    if not matches:
        raise BadInput("the proxy's key doesn't belong to its first certificate")
    # Every kind of proxy is named as its issuer is, with one part more (RFC 3820, 3.4).
    if chain[0].subject.rdns[:-1] != chain[0].issuer.rdns:
        raise BadInput("this is a long-lived certificate with its key: delegate a proxy that is made from it")
    return min(certificate.not_valid_after_utc.timestamp() for certificate in chain)


class CredentialRecord(TypedDict):
    Owner: str
    Kind: str
    Delegated: str
    Expires: str | None
    Expired: bool


class Delegation:
    """Each owner has at most one token and one proxy."""

    def __init__(self, db: JobDb, descriptions: Descriptions, key: bytes) -> None:
        self._db = db
        self._descriptions = descriptions
        self._key = key

    def delegate(self, caller: Caller, secret: str) -> CredentialRecord:
        kind, text, expires_at = read_credential(secret)
        sealed = self._seal(caller.owner, kind, text)

        def store(ledger: Ledger) -> CredentialRecord:
            tx = ledger.tx
            if expires_at is not None and expires_at <= tx.now:
                raise BadInput(f"this {kind} expired at {iso_time(expires_at)}")
            ledger.exclude_others()
            require_access(tx, caller)
            _remove(ledger, caller.owner, [kind])
            tx.insert_row(
                credentials,
                owner=caller.owner,
                kind=kind,
                version=secrets.token_hex(8),
                sealed=sealed,
                delegated_at=tx.now,
                expires_at=expires_at,
                token_id=caller.token_id,
            )
            return next(
                _record(row, tx.now) for row in tx.rows(_SELECT, owner=caller.owner) if row.kind == kind
            )

        return self._db.change(store)

    def records(self, caller: Caller) -> list[CredentialRecord]:
        return self._db.read(
            lambda tx: [_record(row, tx.now) for row in tx.rows(_SELECT, owner=caller.owner)]
        )

    def revoke(self, caller: Caller, kinds: Sequence[str], owner: str = "") -> int:
        if owner not in ("", caller.owner) and not caller.is_operator:
            raise NotPermitted("only an operator can revoke another user's credentials")
        return self._db.change(lambda ledger: _remove(ledger, owner or caller.owner, kinds))

    def for_job(self, job_id: int) -> Credentials:
        """For the pilot that holds it. Call it outside any transaction."""

        def read(tx: Transaction) -> tuple[Job, Sequence[Any], float]:
            job = Job.from_row(tx.row(SELECT_JOBS, keys=[job_id]))
            return job, tx.rows(_SELECT, owner=job.owner), tx.now

        job, rows, now = self._db.read(read)
        given: Credentials = {"version": _version(rows, now), "files": {}, "lack": ""}
        if not self._asks(job):
            return {**given, "lack": "The job doesn't ask for a delegated credential"}
        lack = "The job's owner has delegated no credential"
        for row in rows:
            if _has_lapsed(row, now):
                lack = f"The login that delegated the {row.kind} expired at {iso_time(row.token_expires_at)}"
            elif row.expires_at is not None and row.expires_at <= now:
                lack = f"The delegated {row.kind} expired at {iso_time(row.expires_at)}"
            elif text := self._unseal(job.owner, row.kind, row.sealed):
                given["files"][row.kind] = text
            else:
                lack = f"The delegated {row.kind} can't be decrypted with this server's credential key"
        return given if given["files"] else {**given, "lack": f"{lack}: {_REMEDY}"}

    def _asks(self, job: Job) -> bool:
        try:
            return self._descriptions.payload(job).credential
        except BadInput:
            return False

    def _seal(self, owner: str, kind: str, text: str) -> bytes:
        """The owner's name is authenticated too, so a row that is copied to another owner is useless."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = secrets.token_bytes(_NONCE_BYTES)
        return nonce + AESGCM(self._key).encrypt(nonce, text.encode(), f"{kind} {owner}".encode())

    def _unseal(self, owner: str, kind: str, sealed: bytes) -> str:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce, body = sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:]
        try:
            return AESGCM(self._key).decrypt(nonce, body, f"{kind} {owner}".encode()).decode()
        except (InvalidTag, ValueError):
            return ""


def current_versions(tx: Transaction, job_ids: Sequence[int]) -> dict[int, str]:
    """By job, the version of its owner's credentials."""
    parts = defaultdict(list)
    for row in tx.rows_in(_VERSIONS, job_ids):
        parts[row.id].append(row)
    return {job_id: _version(parts[job_id], tx.now) for job_id in job_ids}


def wake_holders(ledger: Ledger, owner: str) -> None:
    """Has the pilots that hold this owner's jobs look at the credentials again."""
    ledger.notification.pilots.update(row.holder_id for row in ledger.tx.rows(_HOLDERS, owner=owner))


def _has_lapsed(row: Any, now: float) -> bool:
    return row.token_expires_at is not None and row.token_expires_at <= now


def _version(rows: Iterable[Any], now: float) -> str:
    return "+".join(sorted(row.version for row in rows if not _has_lapsed(row, now))) or "none"


def _remove(ledger: Ledger, owner: str, kinds: Sequence[str]) -> int:
    wake_holders(ledger, owner)
    return ledger.tx.change_in(_DROP, kinds, owner=owner)


def _record(row: Any, now: float) -> CredentialRecord:
    end = min(filter(None, (row.expires_at, row.token_expires_at)), default=None)
    return {
        "Owner": row.owner,
        "Kind": row.kind,
        "Delegated": iso_time(row.delegated_at),
        "Expires": None if end is None else iso_time(end),
        "Expired": end is not None and end <= now,
    }
