"""Does for a browser what the client does before it submits: reads the JDL, and packs its input files."""

import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import IO, Any, NamedTuple

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, NotFound, TooLarge
from dirac_wms.core.identity import Caller, Right
from dirac_wms.jdl import job_arrays
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.data.elements import Stores
from dirac_wms.services.jobdb.ledger import JobDb
from dirac_wms.services.receiver import checks
from dirac_wms.services.receiver.attachments import MOST_FILES, Attachment, Attachments, Placed
from dirac_wms.services.receiver.registration import uploaded
from dirac_wms.services.receiver.service import JobReceiver
from dirac_wms.services.sandboxes.outputs import Outputs
from dirac_wms.storage.sandboxes import SandboxStore
from dirac_wms.wire.errors import ArchiveError
from dirac_wms.wire.sandbox import Entry, name_parts, reading
from dirac_wms.wire.tar_writing import compressed, file_entry

_MISSING_NAMED = 10
_PATH_CHARACTERS = 1000
# A browser doesn't say which files are executable.
_PROGRAMS = (b"#!", b"\x7fELF")


class Draft(NamedTuple):
    dialect: str
    jobs: int | None  # None if the catalogue decides
    first: dict[str, Any]
    last: dict[str, Any]
    warnings: list[str]
    inputs: dict[str, list[Placed]]  # by the keys of `submit`
    unused: list[Attachment]
    reused: dict[str, str]  # the archives of an earlier job, by the same keys


class Drafts:
    def __init__(
        self,
        db: JobDb,
        store: SandboxStore,
        stores: Stores,
        outputs: Outputs,
        receiver: JobReceiver,
        settings: ServerSettings,
        caller: Caller,
    ) -> None:
        caller.require_right(Right.CREATE, "submitting")
        self._db = db
        self._store = store
        self._stores = stores
        self._outputs = outputs
        self._receiver = receiver
        self._settings = settings
        self._caller = caller

    def attach(self, path: str, size: int, content: IO[bytes]) -> Attachment:
        """Keeps `size` bytes from where `content` stands, for as long as any upload is kept."""
        path, start = clean_path(path), content.tell()
        is_program = content.read(min(size, 4)).startswith(_PROGRAMS)
        content.seek(start)
        return Attachment(
            path, size, self._keep(file_entry(posixpath.basename(path), size, content, is_program))
        )

    def inputs_of(self, job_id: int) -> dict[str, str]:
        """Those of a job's input archives that are still kept, and that the caller may use."""
        inputs = self._outputs.submitted(self._caller, job_id).inputs
        if len(inputs) > MOST_FILES:
            return {}
        own = self._own(inputs.values())
        return {key: sha256 for key, sha256 in inputs.items() if sha256 in own}

    def read(
        self, text: str, file_name: str, attached: Sequence[Attachment], earlier: Mapping[str, str]
    ) -> Draft:
        """An entry that no attachment fits has its archive from `earlier`."""
        description = jdl.parse(text, file_name)
        if description.needs_args:
            raise BadInput("the JDL has placeholders such as $1: write their values in")
        description.require_no_refusal()
        checks.check_data(self._caller, description, self._stores)
        inputs, reused, warnings = _place(description, Attachments(attached), earlier)
        if refusal := job_arrays.refusal(description, lambda name: self._head(name, inputs)):
            raise BadInput(refusal)
        used = {placed.attachment for files in inputs.values() for placed in files}
        return Draft(
            description.dialect,
            description.count,
            description.attributes(0),
            description.attributes((description.count or 1) - 1),
            [*description.warnings, *warnings],
            inputs,
            [attachment for attachment in attached if attachment not in used],
            reused,
        )

    def pack(self, draft: Draft) -> dict[str, str]:
        """The `inputs` of `submit`. The same files give the same hashes, so a repeat is recognised."""
        wanted = {placed.attachment for files in draft.inputs.values() for placed in files}
        own = self._own(attachment.sha256 for attachment in wanted)
        for attachment in sorted(wanted):
            if attachment.sha256 not in own:
                raise _gone(attachment)
        archives = {files: self._archive(files) for files in set(map(tuple, draft.inputs.values()))}
        return draft.reused | {key: archives[tuple(files)] for key, files in draft.inputs.items()}

    def _head(self, name: str, inputs: Mapping[str, list[Placed]]) -> bytes:
        for attachment in (one.attachment for files in inputs.values() for one in files if one.name == name):
            if attachment.sha256 in self._own([attachment.sha256]):
                with self._opened(attachment) as (_, _, content):
                    return content.read(job_arrays.HEAD_BYTES)
        return b""

    @contextmanager
    def _opened(self, attachment: Attachment) -> Iterator[Entry]:
        try:
            with self._store.open(attachment.sha256) as file, reading(file, attachment.size) as entries:
                if not (entry := next(entries, None)):
                    raise _gone(attachment)
                yield entry
        except (NotFound, ArchiveError):
            raise _gone(attachment) from None

    def _own(self, hashes: Iterable[str]) -> dict[str, int]:
        listed = list(hashes)
        return self._db.read(lambda tx: uploaded(tx, self._caller.owner, listed))

    def _archive(self, files: Sequence[Placed]) -> str:
        if len(files) == 1 and "/" not in files[0].name:
            return files[0].attachment.sha256
        if sum(placed.attachment.size for placed in files) > self._settings.max_sandbox_bytes:
            raise TooLarge(f"a sandbox may have at most {self._settings.max_sandbox_mb} MB")
        return self._keep(chunk for placed in files for chunk in self._renamed(placed))

    def _renamed(self, placed: Placed) -> Iterator[bytes]:
        with self._opened(placed.attachment) as (_, header, content):
            yield from file_entry(placed.name, header.size, content, bool(header.mode & 0o111))

    def _keep(self, entries: Iterable[bytes]) -> str:
        with self._store.begin() as upload:
            for chunk in compressed(entries):
                upload.write(chunk)
            self._receiver.keep_sandbox(self._caller, upload)
        return upload.sha256


def clean_path(path: str) -> str:
    try:
        parts = name_parts(path)
    except ArchiveError as error:
        raise BadInput(str(error)) from None
    if not parts or len(path) > _PATH_CHARACTERS or "\n" in path or "\r" in path:
        raise BadInput(f"{path[:200]!r} can't be a file's name")
    return "/".join(parts)


def _gone(attachment: Attachment) -> BadInput:
    return BadInput(f"the server no longer has {attachment.path}: add it again")


def _place(
    description: jdl.Description, attachments: Attachments, earlier: Mapping[str, str]
) -> tuple[dict[str, list[Placed]], dict[str, str], list[str]]:
    """The files of each entry, the earlier archives of the rest, and warnings."""
    inputs: dict[str, list[Placed]] = {}
    reused: dict[str, str] = {}
    missing: list[str] = []
    absent: list[str] = []
    listed: set[tuple[str, str]] = set()
    # Executables come last. A listed file of that name is the one that was meant.
    for entry in description.local_inputs():
        name = posixpath.basename(entry.written)
        if entry.executable and (entry.folder, name) in listed:
            continue
        if files := attachments.find(jdl.input_key(entry.folder, entry.written), not entry.executable):
            inputs[entry.key] = files
            listed.update((entry.folder, placed.name) for placed in files)
        elif entry.key in earlier:
            reused[entry.key] = earlier[entry.key]
        elif entry.executable:
            if not absent and not any(fnmatchcase(name, posixpath.basename(key)) for key in reused):
                absent = [entry.written]
        elif len(missing) < _MISSING_NAMED:
            missing.append(entry.written[:300])
        else:
            missing.append("more")
            break
    if missing:
        raise BadInput(f"InputSandbox names files that haven't been added: {', '.join(missing)}")
    _check_names(description, inputs)
    return (
        inputs,
        reused,
        [
            f"{name[:300]} isn't among the files, so it must be installed on the worker node"
            for name in absent
        ],
    )


def _check_names(description: jdl.Description, inputs: dict[str, list[Placed]]) -> None:
    def clash(keys: Iterable[str]) -> str:
        first: dict[str, Attachment] = {}
        for name, attachment in (placed for key in keys for placed in inputs.get(key, ())):
            if first.setdefault(name, attachment) != attachment:
                return f"{first[name].path} and {attachment.path} would both be {name} in the job's folder"
        return ""

    # A campaign's jobs may each have their own file of one name.
    for index in range(description.count or 1) if clash(inputs) else ():
        payload = description.payload(index, 0)
        if problem := clash(jdl.input_key(payload.folder, name) for name in payload.local_names):
            raise BadInput(problem)
