"""Repeats in a restored installation the hand-overs and changes of rules that came after its backup."""

import contextlib
import logging
import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from dirac_wms.core.errors import NotFound
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.backup.kinds import JOB_DB, PROVENANCE_DB
from dirac_wms.server.stores import open_store
from dirac_wms.server.upkeep.installation import Databases, Installation, record
from dirac_wms.services.auth import revocations
from dirac_wms.services.auth.audit import redact
from dirac_wms.services.matching.sites import SiteState, save_state
from dirac_wms.services.pilots.pilot_files import Listing, PilotFiles
from dirac_wms.services.wms import Wms
from dirac_wms.wire.startup import Manifest

log = logging.getLogger(__name__)

_SET = "start-up files"
_LOST = "was changed after the backup, and its files are lost: run `pilots publish` again"


def repeat_commands(
    server: Installation,
    drafts: Databases,
    commands: Sequence[tuple[str, dict[str, Any]]],
    noted_in: Sequence[Path],
) -> None:
    """`commands` are what `Tokens.note_command` has noted, and `noted_in` may have their files."""
    if not commands:
        return
    elements = server.elements()
    store = open_store(server.state, elements, server.settings)
    # No credential is left to decrypt, so any key does.
    key = secrets.token_bytes(32)
    wms = Wms(drafts[JOB_DB], store, elements, server.settings, drafts[PROVENANCE_DB], key)
    try:
        last_sets = {arguments["site"]: arguments for name, arguments in commands if name == _SET}
        for name, arguments in commands:
            if name == _SET and arguments is not last_sets[arguments["site"]]:
                continue
            if _repeat(wms, name, arguments, noted_in):
                wms.db.write(partial(record, action=f"db restore: {name}", **redact(arguments)))
    finally:
        wms.stop_work()


def _repeat(wms: Wms, name: str, given: dict[str, Any], noted_in: Sequence[Path]) -> bool:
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
    elif name == "share":
        wms.shares.set_weight(**given)
    elif name == "limit":
        # One that is lifted may be unknown to the backup.
        with contextlib.suppress(NotFound):
            wms.shares.set_limit(**given, checks_site=False)
    elif name == _SET:
        _publish(
            wms.pilot_files, Caller(Role.OPERATOR, given["by"]), given["site"], given["manifest"], noted_in
        )
    return True


def _publish(sets: PilotFiles, caller: Caller, site: str, sha256: str, noted_in: Sequence[Path]) -> None:
    """A set whose files are lost becomes one that fails, since jobs may go wrong without its scripts."""

    def content(sha256: str) -> bytes:
        data = revocations.noted_file(noted_in, sha256)
        return sets.content(sha256) if data is None else data

    if not sha256:
        sets.publish(caller, site, [], {}, {})
        return
    try:
        manifest = msgspec.json.decode(content(sha256), type=Manifest)
        files = [
            Listing(file["name"], sets.put(content(file["sha256"])), file["kind"], file["attribute"])
            for file in manifest["files"]
        ]
    except NotFound:
        log.warning("The set of start-up files of %s %s", site or "the collaboration", _LOST)
        whose = "site" if site else "collaboration"
        script = f'#!/bin/sh\ncat <<"END"\nThe {whose}\'s set of start-up files {_LOST}\nEND\nexit 1\n'
        sets.publish(caller, site, [Listing("lost-in-restore.sh", sets.put(script.encode()), "exec")], {}, {})
    else:
        sets.publish(caller, site, files, manifest["attributes"], manifest["expressions"])
