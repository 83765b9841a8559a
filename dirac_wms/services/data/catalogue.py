"""The file catalogue, as users work with it."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

import sqlalchemy as sa

from dirac_wms.core import logical_names
from dirac_wms.core import metadata as rules
from dirac_wms.core.errors import BadInput, Conflict, NotFound, NotPermitted, TooLarge, Unavailable
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import METADATA_VALUES
from dirac_wms.core.metadata import Metadata
from dirac_wms.core.records import DataRecord, ReplicaRecord, outdated_error, why_outdated
from dirac_wms.db.database import KEYS, Transaction, chunks
from dirac_wms.db.tables import copies
from dirac_wms.jdl.classads.metadata_query import parse_query
from dirac_wms.services.common.steps import Steps, at_once
from dirac_wms.services.data import groups, replicas, uploads
from dirac_wms.services.data.copier import want_copies
from dirac_wms.services.data.elements import Stores, measure, read_through
from dirac_wms.services.data.file_search import ANY_FILE, readable_by, scan_files, unmatched
from dirac_wms.services.data.metadata import search
from dirac_wms.services.data.metadata.rows import add_metadata, change_metadata, drop_metadata, metadata_of
from dirac_wms.services.data.output_names import claims
from dirac_wms.services.data.output_names.outdated import outdated, outdated_among
from dirac_wms.services.data.pattern_sets import PatternSet
from dirac_wms.services.data.redone import outdated_jobs
from dirac_wms.services.data.replicas import Arrival, DataFile, Health
from dirac_wms.services.data.writable_names import require_writable
from dirac_wms.services.jobdb.access import require_access
from dirac_wms.services.jobdb.ledger import JobDb, Ledger
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.storage.element import SERVER
from dirac_wms.storage.sandboxes import Upload
from dirac_wms.wire.checksums import Hasher, is_adler32, shown, text_of

T = TypeVar("T")
Given = Mapping[str, object] | None  # metadata that is yet to be checked

_FILES_A_PAGE = 1000
# What one page of a query may cost, in steps: some ten million comparisons.
_MOST_QUERY_COST = 2_500_000
_COPIES = sa.select(copies).where(copies.c.file_id.in_(KEYS)).order_by(copies.c.element)


class DataPage(TypedDict):
    items: list[DataRecord]
    next: str


class Catalogue:
    def __init__(self, db: JobDb, stores: Stores) -> None:
        self._db = db
        self._stores = stores

    def check_put(
        self, caller: Caller, name: str, element: str, sha256: str, overwrite: bool, upload_id: str = ""
    ) -> None:
        """Refuses what `put` would, before the content is sent."""
        self._stores.check(element or SERVER)
        new = _new_file(caller, name, 0, sha256)

        def check(tx: Transaction) -> None:
            _place(tx, caller, [new])
            upload = uploads.find(tx, caller, upload_id) if upload_id else None
            if upload:
                uploads.require_room(upload, new.name)
            replicas.require_no_clash(tx, [new.name])
            old = replicas.files_named(tx, [new.name]).get(new.name)
            _check_free(caller, new, old, upload.overwrite if upload else overwrite)
            if old and upload and not upload.overwrite:
                _require_same_values(tx, [old], uploads.metadata_given(upload))

        self._db.read(check)

    def put(
        self, caller: Caller, name: str, element: str, upload: Upload, overwrite: bool, metadata: Given = None
    ) -> DataRecord:
        """The same content under the same name again is no error, so a lost reply can be repeated."""
        given = rules.checked(metadata)
        return self._store(
            caller,
            name,
            element,
            upload,
            lambda ledger, new: _enter_one(ledger, caller, new, overwrite, given),
        )

    def begin_upload(
        self, caller: Caller, upload_id: str, target: str, overwrite: bool, metadata: Given = None
    ) -> None:
        given = rules.checked(metadata)
        self._db.write(lambda tx: uploads.begin(tx, caller, upload_id, target, overwrite, given))

    def renew_upload(self, caller: Caller, upload_id: str) -> None:
        self._db.write(lambda tx: uploads.renew(tx, caller, upload_id))

    def add_to_upload(self, caller: Caller, upload_id: str, name: str, element: str, upload: Upload) -> None:
        """Nobody sees the file before `finish_upload`."""
        self._store(
            caller, name, element, upload, lambda ledger, new: uploads.add(ledger, caller, upload_id, new)
        )

    def finish_upload(self, caller: Caller, upload_id: str, count: int) -> None:
        self._db.change(
            lambda ledger: _enter(ledger, caller, *uploads.finish(ledger, caller, upload_id, count))
        )

    def cancel_upload(self, caller: Caller, upload_id: str) -> None:
        self._db.change(lambda ledger: uploads.cancel(ledger, caller, upload_id))

    def upload_records(self, caller: Caller, upload_id: str, after: str) -> DataPage:
        return self._db.read(lambda tx: _page(tx, uploads.names(tx, caller, upload_id, after, _FILES_A_PAGE)))

    def _store(
        self, caller: Caller, name: str, element: str, upload: Upload, keep: Callable[[Ledger, Arrival], T]
    ) -> T:
        element = self._stores.check(element or SERVER)
        new = _new_file(caller, name, upload.size, upload.sha256)
        path = replicas.managed_path(caller.group, caller.owner, new.name)
        loose_id = self._db.write(
            lambda tx: replicas.note_loose(tx, element, path, tx.now + replicas.LOOSE_SECONDS)
        )
        upload.flush()
        self._stores[element].write(path, upload.path, upload.sha256)

        def publish(ledger: Ledger) -> T:
            ledger.tx.change_in(replicas.DROP_LOOSE, [loose_id])
            return keep(ledger, Arrival(new, element, path))

        return self._db.change(publish)

    def register(
        self, caller: Caller, name: str, element: str, path: str, sha256: str, metadata: Given = None
    ) -> DataRecord:
        """Enters a file that is on a storage element already.

        The server reads it, unless the element's own Adler-32 will do and no SHA-256 is to be compared.
        """
        new, path, given = _new_file(caller, name, 0, ""), _own_path(caller, path), rules.checked(metadata)
        store = self._stores[self._stores.check(element)]
        # It may be another replica of this file.
        old = self._db.read(lambda tx: replicas.files_named(tx, [new.name])).get(new.name)
        unread = store.registers_unread and not sha256 and (not old or is_adler32(old.sha256))
        found = store.stated(path) if unread else None
        found = found or measure(store.open(path), Hasher("sha256", "adler32")).checksums
        if sha256 and sha256.lower() != found["sha256"]:
            raise BadInput(f"the checksum of {path} on {element} is {found['sha256']}, not {sha256}")
        new.sha256, new.size = text_of(found, like=old.sha256 if old else ""), found["size"]
        return self._db.change(
            lambda ledger: _enter_one(
                ledger, caller, Arrival(new, element, path, managed=False), overwrite=False, metadata=given
            )
        )

    def records(
        self,
        caller: Caller,
        pattern: str,
        after: str = "",
        where: str = "",
        warn: Callable[[str], object] = str,
        current: bool = False,
    ) -> DataPage:
        """A plain name is that file, or else everything below that folder.

        `warn` hears of a key in the query `where` that none of these files has. With `current` none of them
        may be outdated, whether or not it matches, since the file that is to replace it may.
        """
        pattern, query = logical_names.clean(pattern, patterns=True), parse_query(where) if where else None
        is_plain = not logical_names.is_pattern(pattern)
        file = (
            self._db.read(lambda tx: replicas.files_named(tx, [pattern])).get(pattern) if is_plain else None
        )
        names = [pattern] if file and _may_read(caller, file) else []

        def note(row: Any, _: object) -> bool:
            names.append(row.name)
            return len(names) == _FILES_A_PAGE

        written, read_once = names[:] or [f"{pattern}/" if is_plain else pattern], self._db.read
        files = at_once(PatternSet.of(written))
        which = ANY_FILE if caller.is_operator else readable_by(caller.owner, caller.group)
        if current and not after and (old := at_once(outdated_among(read_once, files, which))):
            raise outdated_error(old)
        has_files = bool(names or after)
        if query and names:
            names = [row.name for row in _bounded(search.named_matches(read_once, names, which, query))]
        elif query:
            _bounded(search.scan_matches(read_once, files, which, query, note, after))
        elif not names:
            at_once(scan_files(read_once, files, which, note, after))
        has_files = bool(has_files or names or (query and not at_once(unmatched(read_once, written, which))))
        keys = query.keys if query and has_files and not after else ()
        if key := _bounded(search.unknown_key(read_once, files, which, keys)):
            warn(f"no file in {pattern} has {key}")

        def read(tx: Transaction) -> DataPage:
            if not has_files:
                groups.require_not_foreign(tx, caller, [pattern])
                if file:
                    raise _unreadable(pattern)
                if query:
                    raise NotFound(f"the catalogue has no file that matches {pattern}")
            page, old = _page(tx, names), outdated(tx, names)
            for record in (record for record in page["items"] if record["Name"] in old):
                record["OutdatedBy"] = old[record["Name"]]
            return page

        return self._db.read(read)

    def find(self, caller: Caller, name: str) -> DataFile:
        name = logical_names.clean(name)
        return self._db.read(
            lambda tx: _readable(tx, caller, name, replicas.files_named(tx, [name]).get(name))
        )

    def require_current(self, caller: Caller, name: str) -> None:
        """For a reader who hasn't asked for an outdated file."""
        name = self.find(caller, name).name
        for job_id in self._db.read(lambda tx: outdated(tx, [name])).values():
            raise Conflict(f"{why_outdated(name, job_id)}. Ask for it with `outdated`", name=name)

    def read(self, caller: Caller, name: str, element: str = "") -> Generator[bytes, None, None]:
        """From the first replica that opens. One that proves wrong is passed over the next time."""
        file = self.find(caller, name)
        problems = []
        for replica in (replica for replica in file.usable if element in ("", replica.element)):
            try:
                return self._verified(file, replica)
            except (NotFound, Unavailable) as error:
                problems.append(error)
        detail = "; ".join(problem.message for problem in problems)
        if any(isinstance(problem, Unavailable) for problem in problems):
            raise Unavailable(f"{name} can't be read just now: {detail}")
        raise NotFound(
            f"{name} has no good replica{f' on {element}' if element else ''}{detail and f': {detail}'}"
        )

    def remove(self, caller: Caller, names: Sequence[str], element: str = "") -> int:
        """Whole files, or with `element` one replica of each, but not the last good one. All, or none."""
        cleaned = sorted({logical_names.clean(name) for name in names})
        element = element and self._stores.check(element)

        def remove(ledger: Ledger) -> None:
            files = replicas.files_named(ledger.tx, cleaned, lock=True)
            for name in cleaned:
                file = _owned(caller, _readable(ledger.tx, caller, name, files.get(name)))
                if element and all(replica.element != element for replica in file.replicas):
                    raise NotFound(f"{name} has no replica on {element}")
                if element and file.elements == {element}:
                    raise Conflict(f"{element} has the last good replica of {name}: remove the file instead")
            for file in files.values() if element else ():
                replicas.drop_replicas(ledger, file, [r for r in file.replicas if r.element == element])
            replicas.retire_files(ledger, [] if element else list(files.values()))

        self._db.change(remove)
        return len(cleaned)

    def set_metadata(
        self, caller: Caller, names: Sequence[str], metadata: Given, unset: Sequence[str] = ()
    ) -> int:
        """Of all these files, or of none. Their other keys stay."""
        cleaned, given = sorted({logical_names.clean(name) for name in names}), rules.checked(metadata)
        gone = list(rules.checked((key, True) for key in unset))
        for key in (key for key in gone if key.lower() in rules.by_key(given)):
            raise BadInput(f"the metadata key {key} can't be both set and unset")
        if len(cleaned) * max(len(given) + len(gone), 1) > METADATA_VALUES:
            raise TooLarge(f"one call may change at most {METADATA_VALUES:,} values: name fewer files")

        def change(ledger: Ledger) -> None:
            tx = ledger.tx
            there = replicas.files_named(tx, cleaned, lock=True)
            files = [_owned(caller, _readable(tx, caller, name, there.get(name))) for name in cleaned]
            change_metadata(tx, {file.id: file.name for file in files}, given, gone)
            # A job that inherits from one is checked again, and an open-ended campaign may now take it.
            for name in cleaned:
                replicas.announce(ledger, name)

        self._db.change(change)
        return len(cleaned)

    def remove_gaps(self, caller: Caller, pattern: str) -> int:
        """Forgets that the caller's failed and killed jobs were to write these names."""
        pattern, owner = (
            logical_names.clean(pattern, patterns=True),
            None if caller.is_operator else caller.owner,
        )
        total, after = 0, ""

        def forget(ledger: Ledger) -> tuple[int, str]:
            ledger.exclude_others()
            return claims.forget_gaps(ledger.tx, owner, pattern, after)

        while True:
            count, after = self._db.change(forget)
            total += count
            if not after:
                break
        total = max(total, at_once(outdated_jobs.let_stand(self._db, owner, pattern)))
        if not total:
            raise NotFound(f"no job of yours has ended without writing {pattern}")
        return total

    def replicate(self, caller: Caller, names: Sequence[str], element: str) -> int:
        """Asks the Replica Manager for copies, and returns how many are needed."""
        cleaned, element = [logical_names.clean(name) for name in names], self._stores.check(element)

        def ask(ledger: Ledger) -> int:
            files = replicas.files_named(ledger.tx, cleaned)
            wanted = [_readable(ledger.tx, caller, name, files.get(name)) for name in cleaned]
            return want_copies(ledger, wanted, element, retry_failed=True)

        return self._db.change(ask)

    def _verified(self, file: DataFile, replica: replicas.Replica) -> Generator[bytes, None, None]:
        def complain() -> None:
            self._db.change(lambda ledger: replicas.suspect(ledger, file.id, replica.element))

        try:
            opened = self._stores[replica.element].open(replica.path)
        except NotFound:
            complain()
            raise
        return read_through(opened, file.sha256, complain)


def _bounded(steps: Steps[T]) -> T:
    return at_once(search.bounded(steps, _MOST_QUERY_COST))


def _new_file(caller: Caller, name: str, size: int, sha256: str) -> DataFile:
    return DataFile(0, logical_names.clean_new(name), caller.owner, caller.group, size, sha256)


def _place(tx: Transaction, caller: Caller, new: Sequence[DataFile]) -> None:
    """Only an operator stores files in another group's folder, and they are then that group's to read."""
    names = [file.name for file in new]
    if not caller.is_operator:
        inherited = require_writable(tx, caller.owner, caller.group, names)
        for file in new:
            file.owner_group = inherited.get(file.name, caller.group)
        return
    foreign = groups.foreign_names(tx, caller.group, names)
    for file in new:
        file.owner_group = foreign.get(file.name, caller.group)
        groups.require_not_top(file.name, file.owner_group)


def _own_path(caller: Caller, path: str) -> str:
    prefix = f"{logical_names.home(caller.group, caller.owner)[1:]}/"
    parts = [part for part in path.split("/") if part]
    path = "/".join(parts)
    if not parts or not path.isprintable() or not {".", "..", replicas.MANAGED}.isdisjoint(parts):
        raise BadInput(
            f"the path {path[:200]!r} must be printable, with no `.`, `..` or `{replicas.MANAGED}` in it"
        )
    if not path.startswith(prefix) and not caller.is_operator:
        raise NotPermitted(f"you can register only paths under {prefix} on a storage element, not {path}")
    return path


def _may_read(caller: Caller, file: DataFile) -> bool:
    return caller.is_operator or file.readable_by(caller.owner, caller.group)


def _readable(tx: Transaction, caller: Caller, name: str, file: DataFile | None) -> DataFile:
    if file and _may_read(caller, file):
        return file
    groups.require_not_foreign(tx, caller, [name])
    raise _unreadable(name) if file else NotFound(f"the catalogue has no file {name}")


def _unreadable(name: str) -> NotPermitted:
    return NotPermitted(f"{name} belongs to another group")


def _owned(caller: Caller, file: DataFile) -> DataFile:
    if file.owner != caller.owner and not caller.is_operator:
        raise NotPermitted(f"{file.name} belongs to another user")
    return file


def _check_free(caller: Caller, new: DataFile, old: DataFile | None, overwrite: bool) -> None:
    if old and not _may_read(caller, old):
        raise NotPermitted(groups.taken_by_another(new.name, caller.group))
    if old and _owned(caller, old).sha256 != new.sha256 and not overwrite:
        if is_adler32(old.sha256) != is_adler32(new.sha256):
            raise Conflict(f"{new.name} exists already, and has another kind of checksum")
        raise Conflict(f"{new.name} exists already, with other content")


def _require_same_values(tx: Transaction, files: Sequence[DataFile], new: Metadata) -> None:
    for some in chunks(files) if new else ():
        known = metadata_of(tx, [file.id for file in some])
        for file in some:
            old = rules.by_key(known[file.id])
            for key, value in new.items():
                if not rules.is_same(had := old.get(key.lower(), value), value):
                    raise Conflict(f"{file.name} exists already, with {key} = {rules.show_value(had)}")


def _enter(
    ledger: Ledger, caller: Caller, arrivals: Sequence[Arrival], overwrite: bool, metadata: Metadata
) -> None:
    """With `overwrite` each file gets just this metadata, whether or not its content changes."""
    names = [arrival.file.name for arrival in arrivals]
    _place(ledger.tx, caller, [arrival.file for arrival in arrivals])
    there, new, same = replicas.files_named(ledger.tx, names, lock=True), [], []
    replicas.require_no_clash(ledger.tx, names)
    for arrival in arrivals:
        file, element, path, managed = arrival
        _check_free(caller, file, old := there.get(file.name), overwrite)
        if old and old.sha256 == file.sha256:
            replicas.add_replica(ledger, there.pop(file.name), element, path, managed)
            same.append(old)
        else:
            new.append(arrival)
    replicas.retire_files(ledger, list(there.values()))
    replicas.add_files(ledger, new)
    add_metadata(ledger.tx, [arrival.file.id for arrival in new], metadata)
    if overwrite:
        drop_metadata(ledger.tx, [file.id for file in same])
    _require_same_values(ledger.tx, same, metadata)
    change_metadata(ledger.tx, {file.id: file.name for file in same}, metadata)
    # Sending and storing a file can take long enough for the token to be revoked.
    ledger.exclude_others()
    require_access(ledger.tx, caller)


def _enter_one(
    ledger: Ledger, caller: Caller, arrival: Arrival, overwrite: bool, metadata: Metadata
) -> DataRecord:
    _enter(ledger, caller, [arrival], overwrite, metadata)
    return _page(ledger.tx, [arrival.file.name])["items"][0]


def _page(tx: Transaction, names: Sequence[str]) -> DataPage:
    items = data_records(tx, list(replicas.files_named(tx, names).values()))
    return {"items": items, "next": names[-1] if len(names) == _FILES_A_PAGE else ""}


def data_records(tx: Transaction, files: Sequence[DataFile]) -> list[DataRecord]:
    places: dict[int, dict[str, ReplicaRecord]] = {
        file.id: {
            r.element: {"Element": r.element, "State": r.state, "Path": r.path, "Error": ""}
            for r in file.replicas
        }
        for file in files
    }
    for row in tx.rows_in(_COPIES, list(places)):
        if row.element not in places[row.file_id] or places[row.file_id][row.element]["State"] == Health.BAD:
            state = "failed" if row.due_at is None else "copying"
            places[row.file_id][row.element] = {
                "Element": row.element,
                "State": state,
                "Path": "",
                "Error": row.error,
            }
    metadata = metadata_of(tx, list(places))
    return [
        {
            "Name": file.name,
            "Size": file.size,
            **shown(file.sha256),  # type: ignore[typeddict-item]  # OutdatedBy is for listings
            "Owner": file.owner,
            "Group": file.owner_group,
            "Readers": file.readers,
            "JobID": file.job_id or None,
            "Created": iso_time(file.created_at),
            "Metadata": metadata[file.id],
            "Replicas": list(places[file.id].values()),
        }
        for file in files
    ]
