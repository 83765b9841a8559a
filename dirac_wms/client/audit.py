"""Reads the audit trail."""

from collections.abc import Iterator
from typing import Any

from dirac_wms.client.client import Client
from dirac_wms.core.limits import PAGE_ROWS


def audit_trail(
    client: Client, owner: str = "", action: str = "", last_seconds: float = 0, limit: int = 100
) -> Iterator[dict[str, Any]]:
    """Newest first. For operators."""
    before = 0
    while limit > 0:
        rows = min(limit, PAGE_ROWS)
        page = client.session.call(
            "listAudit", owner=owner, action=action, lastSeconds=last_seconds, before=before, limit=rows
        )
        yield from page
        if len(page) < rows:
            return
        before, limit = page[-1]["EntryID"], limit - rows
