"""Whether a CE's settings and type can work in direct mode. The agent and `doctor` both ask."""

from typing import Any, NamedTuple

from dirac_wms.agents.batch.base import BatchSystem


class Misfit(NamedTuple):
    cause: str
    advice: str


def misfit(system: BatchSystem[Any]) -> Misfit | None:
    settings, kind = system.settings, system.settings.type
    if not system.shared_folder:
        return Misfit(
            f"direct mode needs a shared file system, which the type {kind} lacks", "Use `mode: pilot`."
        )
    if settings.copies_files:
        return Misfit(
            "direct mode runs jobs in the spool, so no `ssh`, `run_as` or `work_folder`",
            "Use `mode: pilot`, or run the agent on a submit host that shares a disk with the workers.",
        )
    if settings.account_map and not system.other_accounts:
        return Misfit(
            f"the type {kind} can't submit as another account",
            "Remove `account_map`, or use the batch system's own type.",
        )
    if settings.account_map and not settings.spool:
        return Misfit(
            "`account_map` needs a `spool` that the accounts can reach",
            "Set `spool` to a shared folder outside the agent's home.",
        )
    if settings.account_map and settings.isolation.method == "sudo":
        return Misfit(
            "`account_map` already runs each job as its owner, so the isolation method sudo has no use",
            "Remove `isolation.method` and `isolation.account_map`.",
        )
    return None
