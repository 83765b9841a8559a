"""The job monitor's filters, which live in its URL."""

from typing import Any

from dirac_wms.api.portal.request import Fields

# By their names in the URL, the arguments of `listJobs`.
ARGUMENTS = {
    **{name: name for name in ("name", "status", "site", "owner", "group", "since", "until", "cause")},
    "type": "jobType",
    "error": "errorId",
}
NAMES = (*ARGUMENTS, "parent", "archived")


def arguments_of(query: Fields) -> dict[str, Any]:
    arguments: dict[str, Any] = {argument: query.get(name) for name, argument in ARGUMENTS.items()}
    # A cause is compared as it is, with any blanks at its ends.
    arguments |= {"status": ",".join(query.all("status")), "cause": "".join(query.all("cause")[-1:])}
    return arguments | {"parent": query.number("parent"), "archived": is_archive(query)}


def is_archive(query: Fields) -> bool:
    return query.get("archived").lower() not in ("", "0", "false", "no")
