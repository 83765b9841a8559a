"""Sends a job's mended JDL with its input files, once however often the request has to be repeated."""

import os
from collections.abc import Sequence
from contextlib import closing
from typing import cast

from dirac_wms import jdl
from dirac_wms.client.session import Session
from dirac_wms.client.transfer.archives import Archives
from dirac_wms.client.transfer.submission import Draft, find_inputs, packed, send
from dirac_wms.core.records import Mended


def mend_with_file(
    session: Session,
    job: int,
    path: str,
    scope: str,
    request_id: str,
    args: Sequence[str],
    dialect: str | None,
) -> Mended:
    draft = Draft(jdl.load(path, dialect, args), path)
    for warning in draft.description.warnings:
        session.listener.warned(warning)
    inputs, limit_bytes = find_inputs(draft), session.call("whoAmI")["maxSandboxBytes"]
    inputs.check_size(inputs.measure(), limit_bytes)
    with closing(Archives(session.listener)) as archives:
        request = packed(draft, inputs, archives, limit_bytes)
        request |= {"id": job, "scope": scope, "requestId": request_id or os.urandom(16).hex()}
        answer = cast(Mended, send(session, "mendJob", request, archives))
        while not answer["Done"]:
            session.listener.progressed(f"Mending job {job}", 0, 0)
            earlier, answer = answer["NotRedone"], send(session, "mendJob", request, archives)
            answer["NotRedone"] += [each for each in earlier if each not in answer["NotRedone"]]
    return answer
