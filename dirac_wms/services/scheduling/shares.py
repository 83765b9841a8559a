"""Operators' changes to the weights and limits. They hold from the next match on, on every server."""

from typing import Literal

import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.core.identity import check_name
from dirac_wms.core.limits import QUANTITY
from dirac_wms.core.settings import unknown_name
from dirac_wms.db.database import Transaction
from dirac_wms.db.tables import attempts, ces, pilots
from dirac_wms.db.tables.share_tables import limits, site_loads, weights
from dirac_wms.services.common.settings import ServerSettings
from dirac_wms.services.jobdb.counts import mark_rules_changed
from dirac_wms.services.jobdb.ledger import JobDb, Ledger

MIN_WEIGHT, MAX_WEIGHT = 0.001, 1_000_000

# A number, `none` to lift it, or None to leave it as it is.
Ceiling = int | Literal["none"] | None

_LEASED = (
    sa.select(attempts.c.queue_id, sa.func.count())
    .join_from(attempts, pilots, attempts.c.holder_id == pilots.c.id)
    .where(attempts.c.holder_id > 0, pilots.c.site == sa.bindparam("at"))
    .group_by(attempts.c.queue_id)
)


class Shares:
    def __init__(self, db: JobDb, settings: ServerSettings) -> None:
        self._db = db
        db.bookkeeper.half_life_seconds = settings.share_half_life_seconds

    def set_weight(self, group: str, owner: str, weight: float | None) -> None:
        """With no owner it is the group's, and with no group the owner's in any group. None takes it away."""
        _check_names("a weight", group=group, owner=owner)
        if weight is not None and not MIN_WEIGHT <= weight <= MAX_WEIGHT:
            hint = "; to stop somebody's jobs, set a limit of 0" if weight == 0 else ""
            raise BadInput(f"the weight must be from {MIN_WEIGHT} to {MAX_WEIGHT:,}, not {weight:g}{hint}")

        def change(ledger: Ledger) -> None:
            _begin(ledger)
            ledger.tx.execute(
                weights.delete().where(weights.c.owner_group == group, weights.c.owner == owner)
            )
            if weight is not None:
                ledger.tx.insert_row(weights, owner_group=group, owner=owner, weight=weight)

        self._db.change(change)

    def set_limit(
        self,
        group: str = "",
        owner: str = "",
        site: str = "",
        job_type: str = "",
        max_jobs: Ceiling = None,
        max_cores: Ceiling = None,
        checks_site: bool = True,
    ) -> None:
        """Jobs that run already go on, even if they are more than it allows."""
        _check_names("a limit", group=group, owner=owner, site=site, job_type=job_type)
        if max_jobs is None and max_cores is None:
            raise BadInput("a limit needs a number of jobs or of cores")
        for what, most in (("jobs", max_jobs), ("cores", max_cores)):
            if isinstance(most, int) and not 0 <= most <= QUANTITY:
                raise BadInput(f"the limit on {what} must be from 0 to {QUANTITY:,}, not {most}")
        alike = sa.select(limits).where(
            limits.c.owner_group == group, limits.c.owner == owner, limits.c.site == site
        )

        def change(ledger: Ledger) -> None:
            tx = ledger.tx
            _begin(ledger)
            old = next((row for row in tx.rows(alike) if row.job_type.lower() == job_type.lower()), None)
            if old:
                tx.execute(limits.delete().where(limits.c.id == old.id))
            elif (
                checks_site
                and site
                and site not in (known := {row[0] for row in tx.rows(sa.select(ces.c.site))})
            ):
                raise NotFound(unknown_name("site", site, known))
            most = _settle(max_jobs, old and old.max_jobs), _settle(max_cores, old and old.max_cores)
            if most != (None, None):
                tx.insert_row(
                    limits,
                    owner_group=group,
                    owner=owner,
                    site=site,
                    job_type=job_type,
                    max_jobs=most[0],
                    max_cores=most[1],
                )
            elif not old:
                raise NotFound("there is no such limit to lift: `limits` lists those in force")
            if site:
                _count_at(tx, site)

        self._db.change(change)


def _begin(ledger: Ledger) -> None:
    mark_rules_changed(ledger.tx, ledger.exclude_others())
    ledger.notification.waiting = ledger.notification.capacity = True


def _check_names(what: str, **names: str) -> None:
    kinds = [kind.replace("_", " ") for kind in names]
    if not any(names.values()):
        raise BadInput(f"{what} must name its {', '.join(kinds[:-1])} or {kinds[-1]}")
    for kind, name in zip(kinds, names.values(), strict=True):
        # A job type is free text.
        if name and kind != "job type":
            check_name(f"the {kind}", name)


def _settle(new: Ceiling, old: int | None) -> int | None:
    return old if new is None else None if new == "none" else new


def _count_at(tx: Transaction, site: str) -> None:
    """From here on the Bookkeeper keeps the counts, for as long as a limit names the site."""
    tx.execute(site_loads.delete().where(site_loads.c.site == site))
    if tx.row(sa.select(limits.c.id).where(limits.c.site == site)):
        rows = [{"queue_id": queue_id, "jobs": count} for queue_id, count in tx.rows(_LEASED, at=site)]
        tx.insert(site_loads, rows, site=site)
