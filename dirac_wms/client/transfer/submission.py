"""Turns JDL into stored jobs, each exactly once however often a request has to be repeated."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from dirac_wms import jdl
from dirac_wms.client.session import Session
from dirac_wms.client.transfer.archives import Archives
from dirac_wms.client.transfer.inputs import Inputs
from dirac_wms.core.errors import BadInput, Conflict, MissingSandboxes, Unavailable
from dirac_wms.core.limits import MB, NAME_CHARACTERS, SANDBOX_BYTES
from dirac_wms.core.records import JobRecord
from dirac_wms.jdl import job_arrays

# No server's limit is lower, so smaller input needs no round trip to ask for it.
_LOWEST_LIMIT_BYTES = MB
# The second round covers a store that lost an archive between the upload and the submission.
_UPLOAD_ROUNDS = 2


class Draft(NamedTuple):
    """A checked job. Its input files are in `folder`, or with none are found as for the file `name`."""

    description: jdl.Description
    name: str
    folder: Path | None = None


def submit_text(
    session: Session,
    text: str,
    folder: str | os.PathLike[str] = ".",
    *,
    name: str = "job.jdl",
    request_id: str = "",
    hold: bool = False,
    dialect: str | None = None,
) -> JobRecord:
    """Relative input files are taken from `folder` alone. Messages call the text `name`."""
    draft = Draft(jdl.parse(text, name, dialect), name, Path(folder).absolute())
    (job,) = submit_drafts(session, [draft], request_id, hold)
    return job


def submit_files(
    session: Session,
    paths: Sequence[str | os.PathLike[str]],
    request_id: str,
    hold: bool,
    args: Sequence[str],
    dialect: str | None,
) -> Iterator[JobRecord]:
    drafts = (Draft(jdl.load(os.fspath(path), dialect, args), os.fspath(path)) for path in paths)
    return submit_drafts(session, drafts, request_id, hold)


def submit_drafts(
    session: Session,
    drafts: Iterable[Draft],
    request_id: str,
    hold: bool,
    warnings: Sequence[str] | None = None,
) -> Iterator[JobRecord]:
    """The listener hears `warnings`, if they are given, in place of the reader's."""
    files = []
    for draft in drafts:
        for warning in draft.description.warnings if warnings is None else warnings:
            session.listener.warned(warning)
        files.append((draft, find_inputs(draft)))
    request_id = request_id or os.urandom(16).hex()
    request_ids = [request_id] + [f"{request_id}#{number}" for number in range(2, len(files) + 1)]
    if len(request_ids[-1]) > NAME_CHARACTERS:
        raise BadInput(f"a request id may have at most {NAME_CHARACTERS} characters")
    sizes = [inputs.measure() for _, inputs in files]
    limit_bytes = SANDBOX_BYTES
    if any(sum(by_key.values()) > _LOWEST_LIMIT_BYTES for by_key in sizes):
        limit_bytes = session.call("whoAmI")["maxSandboxBytes"]
    for (_, inputs), by_key in zip(files, sizes, strict=True):
        inputs.check_size(by_key, limit_bytes)
    with closing(Archives(session.listener)) as archives:
        requests = [
            packed(draft, inputs, archives, limit_bytes) | {"requestId": request_ids[index], "hold": hold}
            for index, (draft, inputs) in enumerate(files)
        ]
        for index, request in enumerate(requests):
            try:
                receipt = _send_or_find(session, request, files[index][1], archives, limit_bytes)
            except Unavailable as error:
                raise Unavailable(
                    f"{error.message}; to be sure that nothing is submitted twice, "
                    f"repeat this with the request id {request_id}",
                    request_id=request_id,
                ) from None
            for warning in receipt["warnings"]:
                session.listener.warned(warning)
            if len(requests) > 1:
                session.listener.progressed("Submitting", index + 1, len(requests))
            yield cast(JobRecord, receipt["job"])


def packed(draft: Draft, inputs: Inputs, archives: Archives, limit_bytes: int) -> dict[str, Any]:
    """The arguments that give the server a JDL and its input files."""
    return {
        "jdl": draft.description.text,
        "dialect": draft.description.dialect,
        "fileName": os.path.basename(draft.name).encode(errors="replace").decode(),
        "inputs": (hashes := inputs.pack(archives, limit_bytes, metadata=True)),
        **({"inputDigest": archives.digest(hashes)} if hashes else {}),
    }


def find_inputs(draft: Draft) -> Inputs:
    """Raises BadInput for all that can be refused without a server."""
    draft.description.require_no_refusal()
    inputs = Inputs(*draft)
    if refusals := input_refusals(draft, inputs):
        raise BadInput("\n".join(refusals))
    return inputs


def input_refusals(draft: Draft, inputs: Inputs) -> list[str]:
    if draft.description.needs_args:
        return [f"{draft.name} has placeholders such as $1: give each a value with --arg"]
    refusals = list(inputs.missing)
    try:
        inputs.check_names()
    except BadInput as error:
        refusals.append(error.message)
    if refusal := job_arrays.refusal(draft.description, lambda name: _head(name, inputs)):
        refusals.append(f"{draft.name}: {refusal}")
    return refusals


def _head(name: str, inputs: Inputs) -> bytes:
    """A file that can't be read is reported when it is packed."""
    for path in (path for files in inputs.found.values() for path, own in files if own == name):
        if path.is_file():
            with suppress(OSError), path.open("rb") as file:
                return file.read(job_arrays.HEAD_BYTES)
    return b""


def _send_or_find(
    session: Session, request: dict[str, Any], inputs: Inputs, archives: Archives, limit_bytes: int
) -> Any:
    try:
        return send(session, "submit", request, archives)
    except Conflict as error:
        if not (request["inputs"] and "request id" in error.message):
            raise
    # A request that was stored without a digest is known by the hashes of archives without times.
    return send(
        session,
        "submit",
        {**request, "inputs": inputs.pack(archives, limit_bytes), "inputDigest": ""},
        archives,
    )


def send(session: Session, operation: str, request: dict[str, Any], archives: Archives) -> Any:
    for _ in range(_UPLOAD_ROUNDS):
        try:
            return session.call(operation, **request)
        except MissingSandboxes as error:
            archives.upload(session, cast(list[str], error.details.get("sha256", [])))
    return session.call(operation, **request)
