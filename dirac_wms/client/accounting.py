"""Asks who used what."""

from collections.abc import Sequence
from typing import Any

from dirac_wms.client.session import Session


def report(
    session: Session,
    by: Sequence[str] = (),
    *,
    since: str = "",
    until: str = "",
    owner: str = "",
    group: str = "",
    site: str = "",
    job_type: str = "",
    parent: int = 0,
) -> dict[str, Any]:
    """`Since`, `Until`, `By`, `Rows` and `Total`, as the operation `getAccounting` gives them."""
    filters = {"owner": owner, "group": group, "site": site, "jobType": job_type, "parent": parent}
    return dict(session.call("getAccounting", by=list(by), since=since, until=until, **filters))
