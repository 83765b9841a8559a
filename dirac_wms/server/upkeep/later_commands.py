"""Repeats in a restored installation the hand-overs, bans and policies that came after its backup."""

import secrets
from collections.abc import Sequence
from functools import partial
from typing import Any

from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.backup.kinds import JOB_DB, PROVENANCE_DB
from dirac_wms.server.stores import open_store
from dirac_wms.server.upkeep.installation import Databases, Installation, record
from dirac_wms.services.auth.audit import redact
from dirac_wms.services.matching.sites import SiteState, save_state
from dirac_wms.services.wms import Wms


def repeat_commands(
    server: Installation, drafts: Databases, commands: Sequence[tuple[str, dict[str, Any]]]
) -> None:
    """`commands` are what `Tokens.note_command` has noted."""
    if not commands:
        return
    elements = server.elements()
    store = open_store(server.state, elements, server.settings)
    # No credential is left to decrypt, so any key does.
    key = secrets.token_bytes(32)
    wms = Wms(drafts[JOB_DB], store, elements, server.settings, drafts[PROVENANCE_DB], key)
    try:
        for name, arguments in commands:
            if _repeat(wms, name, arguments):
                wms.db.write(partial(record, action=f"db restore: {name}", **redact(arguments)))
    finally:
        wms.stop_work()


def _repeat(wms: Wms, name: str, given: dict[str, Any]) -> bool:
    """False if there was nothing to do."""
    if name == "hand-over":
        handed = wms.handover.repeat(given["giver"], given["heir"])
        return bool(handed["files"] or handed["jobs"])
    if name == "site":
        # The backup may not know the site, whose agent will register again.
        reason = ": ".join(filter(None, [f"by {given['by']}", given["reason"]]))
        wms.db.write(lambda tx: save_state(tx, given["site"], SiteState(given["state"]), reason))
    elif name == "policy":
        wms.policies.change(Caller(Role.OPERATOR, ""), given["changes"], given["site"], given["group"])
    return True
