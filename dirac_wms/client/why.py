"""Why a job waits."""

import os
from collections.abc import Sequence
from typing import Any

from dirac_wms.client.session import Session


def why_job(session: Session, job_id: int) -> dict[str, Any]:
    return dict(session.call("getWhy", id=job_id))


def why_file(
    session: Session, path: str | os.PathLike[str], args: Sequence[str] = (), dialect: str | None = None
) -> dict[str, Any]:
    """What its jobs would wait for. Nothing is submitted."""
    from dirac_wms import jdl

    description = jdl.load(os.fspath(path), dialect, args)
    for warning in description.warnings:
        session.listener.warned(warning)
    name = os.path.basename(path).encode(errors="replace").decode()
    return dict(session.call("getWhy", jdl=description.text, dialect=description.dialect, fileName=name))
