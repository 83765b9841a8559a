"""Does for a browser what the client does before it submits: reads the JDL, and packs its input files."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import IO, Any, NamedTuple

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, NotFound, TooLarge
from dirac_wms.core.identity import Caller, Right
from dirac_wms.core.pacing import pace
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
from dirac_wms.wire.tar_writing import compressed, file_entry, folder_entry

_MISSING_NAMED = 10
_PATH_CHARACTERS = 1000
_BYTES_A_STEP = 1000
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
    amended: dict[str, str]  # those in which `inputs` replace only some of the files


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
        """An entry has the files of its archive in `earlier`, except those that attachments replace."""
        description = jdl.parse(text, file_name)
        if description.needs_args:
            raise BadInput("the JDL has placeholders such as $1: write their values in")
        description.require_no_refusal()
        checks.check_data(self._caller, description, self._stores)
        inputs, reused, warnings = _place(description, Attachments(attached), earlier)
        amended = self._amend(inputs, reused, attached, earlier)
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
            amended,
        )

    def pack(self, draft: Draft) -> dict[str, str]:
        """The `inputs` of `submit`. The same files give the same hashes, so a repeat is recognised."""
        wanted = {placed.attachment for files in draft.inputs.values() for placed in files}
        own = self._own(attachment.sha256 for attachment in wanted)
        for attachment in sorted(wanted):
            if attachment.sha256 not in own:
                raise _gone(attachment)
        contents = {key: (tuple(files), draft.amended.get(key, "")) for key, files in draft.inputs.items()}
        archives = {content: self._archive(*content) for content in set(contents.values())}
        return draft.reused | {key: archives[content] for key, content in contents.items()}

    def _amend(
        self,
        inputs: dict[str, list[Placed]],
        reused: dict[str, str],
        attached: Sequence[Attachment],
        earlier: Mapping[str, str],
    ) -> dict[str, str]:
        """Adds to `inputs` the attachments that no entry names, but that stand for a file inside one."""
        used = {placed.attachment for files in inputs.values() for placed in files}
        spare = [attachment for attachment in attached if attachment not in used]
        keys = [key for key in earlier if key in inputs or (spare and key in reused)]
        own = self._own(earlier[key] for key in keys)
        held = {sha256: {e.name for e in self._entries(sha256) if e.header.isreg()} for sha256 in own}
        names = {key: held[earlier[key]] for key in keys if earlier[key] in held}
        by_base = defaultdict(list)
        for key, members in names.items():
            for name in members:
                by_base[posixpath.basename(name)].append((key, name))
        for attachment in spare:
            near = by_base[posixpath.basename(attachment.path)]
            fits = sorted(pair for pair in near if f"/{pair[1]}".endswith(f"/{attachment.path}"))
            if len({(earlier[key], name) for key, name in fits}) > 1:
                choices = " or ".join(f"{name} of {key}" for key, name in fits[:2])
                raise BadInput(f"{attachment.path} could be {choices}: add the folder that holds it")
            for key, name in fits:
                reused.pop(key, None)
                if all(placed.name != name for placed in inputs.setdefault(key, [])):
                    inputs[key].append(Placed(name, attachment))
        return {
            key: earlier[key]
            for key, files in inputs.items()
            if names.get(key, set()).difference(placed.name for placed in files)
        }

    def _entries(self, sha256: str) -> Iterator[Entry]:
        try:
            with self._store.open(sha256) as file, reading(file, self._settings.max_sandbox_bytes) as entries:
                for entry in entries:
                    pace(1 + entry.header.size // _BYTES_A_STEP)
                    yield entry
        except (NotFound, ArchiveError) as error:
            raise BadInput(f"the earlier job's files can't be read, so untick them: {error}") from None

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

    def _archive(self, files: Sequence[Placed], amended: str) -> str:
        if len(files) == 1 and "/" not in files[0].name and not amended:
            return files[0].attachment.sha256
        return self._keep(self._joined(files, amended))

    def _joined(self, files: Sequence[Placed], amended: str) -> Iterator[bytes]:
        """All get one time, or `make` would take a mended source for older than what was made from it."""
        replaced, size = {placed.name for placed in files}, sum(placed.attachment.size for placed in files)
        for name, header, content in self._entries(amended) if amended else ():
            if header.isdir() and name:
                yield folder_entry(name)
            elif header.isreg() and name not in replaced:
                size += header.size
                yield from file_entry(name, header.size, content, bool(header.mode & 0o111))
        if size > self._settings.max_sandbox_bytes:
            raise TooLarge(f"a sandbox may have at most {self._settings.max_sandbox_mb} MB")
        for placed in files:
            yield from self._renamed(placed)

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
