"""The files that pilots fetch as they start: one set for the collaboration, and one for each site.

A set is checked when it is published, so that a mistake is refused here and not on every worker.
"""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, TypedDict

import msgspec
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotFound, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller, check_name
from dirac_wms.core.limits import MB, QUANTITY
from dirac_wms.core.secrets_in_files import refuse_secrets
from dirac_wms.db.database import KEYS, Transaction
from dirac_wms.db.tables.startup_tables import pilot_file_parts, pilot_files, pilot_sets
from dirac_wms.services.auth import revocations
from dirac_wms.services.auth.tokens import Tokens
from dirac_wms.services.common.duties import Duty
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching.rules import POLICY_NAMES, Isolation, checked_expressions
from dirac_wms.wire import startup
from dirac_wms.wire.messages import Attribute
from dirac_wms.wire.startup import FILE_BYTES, Kind, Listed, Manifest, Sets

_ATTRIBUTES_BYTES = 256 * 1024
_LIFETIMES = {name.lower() for name in startup.LIFETIMES}

# A pilot that waits in a batch queue still names the files that were current when it was made.
UNUSED_SECONDS = 30 * 24 * 3600
_PART_BYTES = MB

_SIZES = sa.select(pilot_files.c.sha256, pilot_files.c.size).where(pilot_files.c.sha256.in_(KEYS))
_TOUCH = pilot_files.update().where(pilot_files.c.sha256.in_(KEYS))
_PART = sa.select(pilot_file_parts.c.data).where(
    pilot_file_parts.c.sha256 == sa.bindparam("hash"), pilot_file_parts.c.part == sa.bindparam("number")
)
_THIS_SET = pilot_sets.c.site == sa.bindparam("at")
_SETS = sa.select(pilot_sets).where(pilot_sets.c.sha256 != "").order_by(pilot_sets.c.site)
_MANIFESTS = _SETS.with_only_columns(pilot_sets.c.sha256).where(pilot_sets.c.site.in_(KEYS))


class Listing(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    sha256: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    kind: startup.Kind = "regular"
    attribute: str = ""


def check_files(files: Sequence[Listing]) -> None:
    if len(files) > startup.FILES_IN_A_SET:
        raise TooLarge(f"a set may have at most {startup.FILES_IN_A_SET} files")
    for file in files:
        name = file.name
        if not name.isprintable() or "/" in name or not name.strip(".") or len(name.encode()) > 200:
            raise BadInput(f"a file can't be called {name[:100]!r}: give it a short name with no `/`")
        if file.attribute:
            _check_name(file.attribute)
    taken = Counter(startup.unpacked_name(file.name) if file.kind == "untar" else file.name for file in files)
    if repeated := [name for name, count in taken.items() if count > 1]:
        raise BadInput(f"two of the files would be called {repeated[0]}")


def checked_values(
    attributes: Mapping[str, Attribute], expressions: Mapping[str, str]
) -> tuple[dict[str, Attribute], dict[str, str]]:
    """The same, with a policy that was given as an attribute among the expressions."""
    if len(msgspec.json.encode([attributes, expressions])) > _ATTRIBUTES_BYTES:
        raise TooLarge(f"a set's attributes may have at most {_ATTRIBUTES_BYTES // 1024} kB")
    seen = set()
    for name in (*attributes, *expressions):
        _check_name(name)
        if name.lower() in seen:
            raise BadInput(f"{name} is set twice")
        seen.add(name.lower())
        value = attributes.get(name)
        if name.lower() in _LIFETIMES and not (type(value) is int and 0 <= value <= QUANTITY):
            raise BadInput(f"{name} must be an attribute with a whole number of seconds")
        is_wish = str(value).upper() in (Isolation.OPTIONAL, Isolation.REQUIRED)
        if name.lower() == startup.ISOLATION.lower() and not is_wish:
            raise BadInput(f"in a set, {name} must be OPTIONAL or REQUIRED: for NEVER, use `policy set`")
    policies = {name: str(value) for name, value in attributes.items() if name.lower() in POLICY_NAMES}
    plain = {name: value for name, value in attributes.items() if name not in policies}
    for name, value in plain.items():
        if isinstance(value, str) and not value.isprintable():
            raise BadInput(f"{name} must be one line of text")
    # Scripts see each on one line.
    texts = {name: " ".join(text.splitlines()).strip() for name, text in {**expressions, **policies}.items()}
    checked_expressions(texts)
    return plain, texts


def _check_name(name: str) -> None:
    if not re.fullmatch(startup.NAME_PATTERN, name):
        raise BadInput(f"{name[:100]!r} can't name an attribute: use letters, digits and `_`")


class FileRecord(TypedDict):
    Name: str
    Kind: Kind
    Size: int
    SHA256: str
    Attribute: str


class SetRecord(TypedDict):
    Site: str  # empty for the collaboration's
    SHA256: str
    Files: list[FileRecord]
    Attributes: dict[str, Attribute]
    Expressions: dict[str, str]
    PublishedBy: str
    Published: str


class PilotFiles:
    def __init__(self, db: JobDb, tokens: Tokens) -> None:
        self._db = db
        self._tokens = tokens
        self.url = ""  # of the plain port, once that listens
        self.duties = [Duty("pilot file collector", self.collect, 3600)]

    def put(self, data: bytes) -> str:
        """Anyone can fetch it from now on. Unless a set lists it, it goes after UNUSED_SECONDS."""
        if len(data) > FILE_BYTES:
            raise TooLarge(f"a pilot's file may have at most {FILE_BYTES // MB} MB")
        refuse_secrets(data)
        return self._db.write(lambda tx: _keep(tx, data))

    def publish(
        self,
        caller: Caller,
        site: str,
        files: Sequence[Listing],
        attributes: Mapping[str, Attribute],
        expressions: Mapping[str, str],
    ) -> str:
        """Replaces a set, and returns its manifest's hash. An empty one is removed, and has none."""
        if site:
            caller.require_site(check_name("the site", site))
        elif not caller.is_operator:
            raise NotPermitted("only an operator may publish the collaboration's files: name your site")
        check_files(files)
        plain, texts = checked_values(attributes, expressions)

        def replace(tx: Transaction) -> str:
            old = tx.rows(_SETS.where(_THIS_SET).with_for_update(), at=site)
            # Touching them first keeps the collector from taking one meanwhile.
            tx.change_in(_TOUCH, sorted({*_named_by(old), *(file.sha256 for file in files)}), used_at=tx.now)
            tx.execute(pilot_sets.delete().where(_THIS_SET), at=site)
            if not (files or plain or texts):
                # The row stays, to say from when on what earlier pilots found is out of date.
                tx.insert_row(
                    pilot_sets,
                    site=site,
                    sha256="",
                    manifest="",
                    published_by=caller.owner,
                    published_at=tx.now,
                )
                return ""
            manifest: Manifest = {
                "role": "site" if site else "collaboration",
                "files": _listed(tx, files),
                "attributes": plain,
                "expressions": texts,
            }
            data = msgspec.json.encode(manifest, order="sorted")
            refuse_secrets(data)
            sha256 = _keep(tx, data)
            tx.insert_row(
                pilot_sets,
                site=site,
                sha256=sha256,
                manifest=data.decode(),
                published_by=caller.owner,
                published_at=tx.now,
            )
            return sha256

        sha256 = self._db.write(replace)
        self._note(site, sha256, caller.owner, [file.sha256 for file in files])
        return sha256

    def _note(self, site: str, manifest: str, by: str, files: Sequence[str]) -> None:
        """With its files, so that a restore brings this set back and not the one that it has replaced."""
        self._tokens.note_command("start-up files", site=site, manifest=manifest, by=by)
        if shared := self._tokens.shared_folder:
            for sha256 in filter(None, [manifest, *files]):
                revocations.note_file(shared, sha256, partial(self.content, sha256))

    def content(self, sha256: str) -> bytes:
        return b"".join(self.open(sha256)[0])

    def records(self, caller: Caller, site: str) -> list[SetRecord]:
        """The collaboration's set, and those of this site or else of all the caller's."""
        query = _SETS
        if site:
            caller.require_site(site)
        if site or not caller.is_operator:
            query = query.where(pilot_sets.c.site.in_(["", *([site] if site else caller.sites)]))
        return [_record(row) for row in self._db.read(lambda tx: tx.rows(query))]

    def sets(self, caller: Caller, site: str) -> Sets:
        caller.require_site(site)
        rows = self._db.read(lambda tx: tx.rows_in(_MANIFESTS, ["", site]))
        return {"url": self.url, "manifests": [row.sha256 for row in rows]}

    def open(self, sha256: str) -> tuple[Generator[bytes, None, None], int]:
        """The content, which is read part by part, and its size."""
        found = self._db.read(lambda tx: tx.rows_in(_SIZES, [sha256]))
        if not found:
            raise NotFound(f"no pilot's file has the hash {sha256}")
        size = found[0].size
        return (self._part(sha256, number) for number in range(math.ceil(size / _PART_BYTES))), size

    def collect(self) -> bool:
        def unused(tx: Transaction) -> list[str]:
            query = sa.select(pilot_files.c.sha256).where(pilot_files.c.used_at < tx.now - UNUSED_SECONDS)
            old = {row.sha256 for row in tx.rows(query)}
            return sorted(old - set(_named_by(tx.rows(_SETS)))) if old else []

        def remove(tx: Transaction) -> bool:
            still_old = pilot_files.c.used_at < tx.now - UNUSED_SECONDS
            gone = tx.execute(pilot_files.delete().where(pilot_files.c.sha256 == hashes[0], still_old))
            if is_gone := bool(gone.rowcount):
                tx.execute(pilot_file_parts.delete().where(pilot_file_parts.c.sha256 == hashes[0]))
            return is_gone

        hashes = self._db.read(unused)
        is_removed = self._db.write(remove) if hashes else False
        if is_removed and (shared := self._tokens.shared_folder):
            revocations.forget_file(shared, hashes[0])
        return len(hashes) > 1

    def _part(self, sha256: str, number: int) -> bytes:
        return bytes(self._db.read(lambda tx: tx.scalar(_PART, hash=sha256, number=number)))


def _keep(tx: Transaction, data: bytes) -> str:
    sha256 = hashlib.sha256(data).hexdigest()
    if not tx.change_in(_TOUCH, [sha256], used_at=tx.now):
        tx.insert_row(pilot_files, sha256=sha256, size=len(data), used_at=tx.now)
        for number, start in enumerate(range(0, len(data), _PART_BYTES)):
            tx.insert_row(
                pilot_file_parts, sha256=sha256, part=number, data=data[start : start + _PART_BYTES]
            )
    return sha256


def _listed(tx: Transaction, files: Sequence[Listing]) -> list[Listed]:
    sizes = {row.sha256: row.size for row in tx.rows_in(_SIZES, [file.sha256 for file in files])}
    if missing := [file.name for file in files if file.sha256 not in sizes]:
        raise BadInput(f"the server doesn't have {missing[0]}: send it with putPilotFile first")
    return [
        Listed(name=f.name, kind=f.kind, sha256=f.sha256, size=sizes[f.sha256], attribute=f.attribute)
        for f in files
    ]


def _named_by(sets: Iterable[Any]) -> Generator[str, None, None]:
    for row in sets:
        yield row.sha256
        yield from (file["sha256"] for file in msgspec.json.decode(row.manifest, type=Manifest)["files"])


def _record(row: Any) -> SetRecord:
    manifest = msgspec.json.decode(row.manifest, type=Manifest)
    return {
        "Site": row.site,
        "SHA256": row.sha256,
        "Files": [
            FileRecord(
                Name=f["name"], Kind=f["kind"], Size=f["size"], SHA256=f["sha256"], Attribute=f["attribute"]
            )
            for f in manifest["files"]
        ],
        "Attributes": manifest["attributes"],
        "Expressions": manifest["expressions"],
        "PublishedBy": row.published_by,
        "Published": iso_time(row.published_at),
    }
