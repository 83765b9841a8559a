"""Lists the shares, the limits and the grid queues. A user sees no other owner in them."""

from collections import Counter
from typing import Any, TypedDict

import msgspec

from dirac_wms.core.identity import Caller
from dirac_wms.core.spec import Needs
from dirac_wms.db.database import Transaction
from dirac_wms.services.jobdb.counts import Who
from dirac_wms.services.jobdb.queues import Backlog, Queue
from dirac_wms.services.jobdb.records import iso_time
from dirac_wms.services.matching.filter import Filter
from dirac_wms.services.scheduling.limits import Allowance, Load
from dirac_wms.services.scheduling.reservations import allowance_for, load_reservations
from dirac_wms.services.scheduling.share_state import Account, ShareState, ShareStateReader, place
from dirac_wms.services.why.ce_verdicts import Prospect, fits, prospects

_PLAIN = msgspec.to_builtins(Needs())
_BOOKKEEPING = ("policy_names",)
# Somebody with no job and no weight drops off the list once their use has faded below this.
_FORGOTTEN_CORE_SECONDS = 0.001


class ShareRecord(TypedDict):
    Group: str  # empty for an owner's weight in any group
    Owner: str  # empty for the group itself
    Weight: float
    Share: float  # the part that is due to it, among the groups, or its group's owners, that can use it now
    Used: float  # the part of their faded use that is its
    CoreHours: float  # faded
    RunningCores: int
    Waiting: int


class LimitRecord(TypedDict):
    Group: str
    Owner: str
    Site: str
    JobType: str
    MaxJobs: int | None
    MaxCores: int | None
    Jobs: int
    Cores: int


class QueueRecord(TypedDict):
    QueueID: int
    Owner: str
    Group: str
    Priority: int
    Waiting: int
    WaitingCores: int
    WaitingSince: str | None
    Active: int
    Sites: list[str]  # those with a CE that fits
    Limits: list[str]  # those that keep its jobs back now, at some of these sites or at all
    Needs: dict[str, Any]


class Overview:
    def __init__(self, share_state: ShareStateReader, match: Filter) -> None:
        self._share_state = share_state
        self._match = match

    def shares(self, caller: Caller) -> list[ShareRecord]:
        def read(tx: Transaction, share_state: ShareState) -> list[ShareRecord]:
            self._match.refresh(tx)
            known = prospects(tx)
            able = {(b.queue.group, b.queue.owner) for b in share_state.backlogs.values() if b.active}
            for who, owner in share_state.owners.items():
                if who not in able and any(self._can_start(share_state, b.queue, known) for b in owner.line):
                    able.add(who)
            return _shares(share_state, tx.now, able | {(group, "") for group, _ in able})

        return [record for record in self._share_state.look(read) if _may_see(caller, record["Owner"])]

    def _can_start(self, share_state: ShareState, queue: Queue, known: list[Prospect]) -> bool:
        one_job = Load(1, queue.needs.cores)
        # Weights are often set before any agent has been started.
        return not known or any(
            fits(self._match, queue, ce)
            and all(limit.holds(one_job) for limit in share_state.limits.covering(queue, ce.next_pilot.site))
            for ce in known
        )

    def limits(self, caller: Caller) -> list[LimitRecord]:
        def read(_: Transaction, share_state: ShareState) -> list[LimitRecord]:
            load = share_state.allowance().load
            return [
                {
                    "Group": limit.group,
                    "Owner": limit.owner,
                    "Site": limit.site,
                    "JobType": limit.job_type,
                    "MaxJobs": limit.max_jobs,
                    "MaxCores": limit.max_cores,
                    "Jobs": load(limit).jobs,
                    "Cores": load(limit).cores,
                }
                for limit in sorted(share_state.limits.all, key=lambda limit: limit[:4])
                if _may_see(caller, limit.owner)
            ]

        return self._share_state.look(read)

    def queues(self, caller: Caller) -> list[QueueRecord]:
        """Each owner's are in the order in which they are served."""

        def read(tx: Transaction, share_state: ShareState) -> list[QueueRecord]:
            self._match.refresh(tx)
            known, reserved = prospects(tx), load_reservations(tx)
            shown = [b for b in share_state.backlogs.values() if _may_see(caller, b.queue.owner)]
            shown.sort(key=lambda b: (b.queue.group, b.queue.owner, place(b)))
            return [self._queue(b, known, allowance_for(b.queue, share_state, reserved)) for b in shown]

        return self._share_state.look(read)

    def _queue(self, backlog: Backlog, known: list[Prospect], allowance: Allowance) -> QueueRecord:
        queue = backlog.queue
        sites = sorted({ce.next_pilot.site for ce in known if fits(self._match, queue, ce)})
        blocking = {limit for site in ("", *sites) for limit in allowance.in_the_way(queue, site)}
        return {
            "QueueID": queue.id,
            "Owner": queue.owner,
            "Group": queue.group,
            "Priority": queue.needs.priority,
            "Waiting": backlog.waiting,
            "WaitingCores": backlog.waiting * queue.needs.cores,
            "WaitingSince": iso_time(backlog.waiting_since) if backlog.waiting else None,
            "Active": backlog.active,
            "Sites": sites,
            "Limits": sorted(map(str, blocking)) if backlog.waiting else [],
            "Needs": {
                name: value
                for name, value in msgspec.to_builtins(queue.needs).items()
                if (value != _PLAIN[name] and name not in _BOOKKEEPING) or name in ("cores", "priority")
            },
        }


def _may_see(caller: Caller, owner: str) -> bool:
    return caller.is_operator or owner in ("", caller.owner)


def _shares(share_state: ShareState, now: float, able: set[Who]) -> list[ShareRecord]:
    """`able` are those with a job that is leased, or that could start somewhere."""
    waiting, busy = Counter[Who](), set[Who]()
    for backlog in share_state.backlogs.values():
        for who in ((backlog.queue.group, backlog.queue.owner), (backlog.queue.group, "")):
            waiting[who] += backlog.waiting
            busy.add(who)
    accounts = {who: Account(who[1] or who[0], weight) for who, weight in share_state.weights.items()}
    accounts |= {(name, ""): group for name, group in share_state.groups.items()} | share_state.owners
    used = {who: account.use.by(now, share_state.half_life_seconds) for who, account in accounts.items()}
    due_in_all, used_in_all = _by_rivals({who: accounts[who].weight for who in able}), _by_rivals(used)
    return [
        {
            "Group": who[0],
            "Owner": who[1],
            "Weight": account.weight,
            "Share": round(account.weight / due_in_all[_rivals(who)], 4) if who in able else 0.0,
            "Used": round(used[who] / used_in_all[_rivals(who)], 4) if used[who] else 0.0,
            "CoreHours": round(used[who] / 3600, 6),
            "RunningCores": account.use.cores,
            "Waiting": waiting[who],
        }
        for who, account in sorted(accounts.items())
        if who in busy or who in share_state.weights or used[who] >= _FORGOTTEN_CORE_SECONDS
    ]


def _rivals(who: Who) -> str | None:
    """An owner is compared within their group, and a group with all groups."""
    return who[0] if who[1] else None


def _by_rivals(amounts: dict[Who, float]) -> dict[str | None, float]:
    totals: dict[str | None, float] = {}
    for who, amount in amounts.items():
        totals[_rivals(who)] = totals.get(_rivals(who), 0.0) + amount
    return totals
