"""Turns JDL files into stored jobs, each exactly once however often a request has to be repeated."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, cast

from dirac_wms import jdl
from dirac_wms.client.archives import Archives
from dirac_wms.client.inputs import Inputs
from dirac_wms.client.records import JobRecord
from dirac_wms.client.session import Session
from dirac_wms.core.errors import BadInput, MissingSandboxes, Unavailable
from dirac_wms.core.limits import MB, NAME_CHARACTERS, SANDBOX_BYTES

# No server's limit is lower, so smaller input needs no round trip to ask for it.
_LOWEST_LIMIT_BYTES = MB
# The second round covers a store that lost an archive between the upload and the submission.
_UPLOAD_ROUNDS = 2


def submit_files(
    session: Session,
    paths: Sequence[str | os.PathLike[str]],
    request_id: str,
    hold: bool,
    args: Sequence[str],
    dialect: str | None,
) -> Iterator[JobRecord]:
    request_id = request_id or os.urandom(16).hex()
    request_ids = [request_id] + [f"{request_id}#{number}" for number in range(2, len(paths) + 1)]
    if len(request_ids[-1]) > NAME_CHARACTERS:
        raise BadInput(f"a request id may have at most {NAME_CHARACTERS} characters")
    files = [_read(session, path, args, dialect) for path in paths]
    sizes = [inputs.measure() for _, inputs in files]
    limit_bytes = SANDBOX_BYTES
    if any(sum(by_key.values()) > _LOWEST_LIMIT_BYTES for by_key in sizes):
        limit_bytes = session.call("whoAmI")["maxSandboxBytes"]
    for (_, inputs), by_key in zip(files, sizes, strict=True):
        inputs.check_size(by_key, limit_bytes)
    with closing(Archives(session.listener)) as archives:
        requests = [
            {
                "jdl": description.text,
                "dialect": description.dialect,
                "fileName": os.path.basename(path).encode(errors="replace").decode(),
                "inputs": inputs.pack(archives, limit_bytes),
                "requestId": request_ids[index],
                "hold": hold,
            }
            for index, (path, (description, inputs)) in enumerate(zip(paths, files, strict=True))
        ]
        for index, request in enumerate(requests):
            try:
                receipt = _send(session, request, archives)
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


def _read(
    session: Session, path: str | os.PathLike[str], args: Sequence[str], dialect: str | None
) -> tuple[jdl.Description, Inputs]:
    description = jdl.load(os.fspath(path), dialect, args)
    for warning in description.warnings:
        session.listener.warned(warning)
    if description.needs_args:
        raise BadInput(f"{os.fspath(path)} has placeholders such as $1: give each a value with --arg")
    inputs = Inputs(description, path)
    if inputs.missing:
        raise BadInput("\n".join(inputs.missing))
    inputs.check_names()
    return description, inputs


def _send(session: Session, request: dict[str, Any], archives: Archives) -> Any:
    for _ in range(_UPLOAD_ROUNDS):
        try:
            return session.call("submit", **request)
        except MissingSandboxes as error:
            archives.upload(session, cast(list[str], error.details.get("sha256", [])))
    return session.call("submit", **request)
