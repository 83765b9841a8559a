"""Weights, and limits on running jobs and cores."""

from typing import Any, Literal

from dirac_wms.client.session import Session

Ceiling = int | Literal["none"] | None


def list_shares(session: Session) -> list[dict[str, Any]]:
    return list(session.call("listShares"))


def set_share(session: Session, weight: float | None, *, group: str = "", owner: str = "") -> None:
    """None brings the default back."""
    session.call("setShare", group=group, owner=owner, weight=weight)


def list_limits(session: Session) -> list[dict[str, Any]]:
    return list(session.call("listLimits"))


def set_limit(
    session: Session,
    *,
    group: str = "",
    owner: str = "",
    site: str = "",
    job_type: str = "",
    max_jobs: Ceiling = None,
    max_cores: Ceiling = None,
) -> None:
    """`none` lifts that part of the limit, and None leaves it as it is."""
    names = {"group": group, "owner": owner, "site": site, "jobType": job_type}
    session.call("setLimit", **names, maxJobs=max_jobs, maxCores=max_cores)
