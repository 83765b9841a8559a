"""The part of the filter that says whose jobs are confined, and where a credential may go."""

from collections.abc import Iterator

from dirac_wms.services.jobdb.queues import Queue
from dirac_wms.services.matching.refusals import Refusal, RefusalKind
from dirac_wms.services.matching.resources import Resource
from dirac_wms.services.matching.rules import Isolation, Policy
from dirac_wms.wire.shared import FileSystem
from dirac_wms.wire.trust import is_trusted

_SETTING = "isolation.trusted_owners"


def must_confine(owner: str, resource: Resource, policy: Policy) -> bool:
    """A policy can only add to what the site asks for."""
    return not resource.shape.trusts(owner) or policy.isolation is Isolation.REQUIRED


def may_work_on(system: FileSystem, owner: str, resource: Resource, policy: Policy) -> bool:
    """A sandbox that showed the whole machine would confine nothing."""
    is_sandboxed = resource.shape.isolation != "sudo" and must_confine(owner, resource, policy)
    return not (is_sandboxed and "/" in system["paths"])


def refusals(queue: Queue, resource: Resource, policy: Policy) -> Iterator[Refusal]:
    if must_confine(queue.owner, resource, policy):
        yield from _confinement_refusals(queue, resource, policy)
    if queue.needs.credential:
        yield from credential_refusals(queue, resource, policy)


def credential_refusals(queue: Queue, resource: Resource, policy: Policy) -> Iterator[Refusal]:
    """Why the owner's delegated credential may not go there. A site and its unconfined jobs can read it."""
    needs, shape, site = queue.needs, resource.shape, resource.site
    is_bound = site in needs.sites or needs.ce_name in (site, resource.ce_name)
    if not (is_bound or shape.started_by == queue.owner or is_trusted(site, policy.credential_sites)):
        text = f"its credential may not go to {site}, which is in neither Site nor the policy CredentialSites"
        yield Refusal(RefusalKind.CREDENTIAL, text)
    others = {*(shape.trusted_owners or ())} - {queue.owner, shape.started_by}
    if others and not shape.require_isolation:
        text = f"other owners' jobs could read its credential there, since the CE has them in {_SETTING}"
        yield Refusal(RefusalKind.ISOLATION, text)


def _confinement_refusals(queue: Queue, resource: Resource, policy: Policy) -> Iterator[Refusal]:
    shape = resource.shape
    if shape.require_isolation or shape.isolation == "sudo":
        cause = "the CE confines every job"
    elif policy.isolation is Isolation.REQUIRED:
        cause = "the policy has Isolation=REQUIRED"
    else:
        cause = f"{queue.owner} is not in the CE's {_SETTING}"
    if resource.isolation_fault:
        text = f"it must be confined, since {cause}, and can't be there ({resource.isolation_fault})"
        yield Refusal(RefusalKind.ISOLATION, text)
    elif policy.isolation is Isolation.NEVER:
        yield Refusal(
            RefusalKind.ISOLATION, f"the policy has Isolation=NEVER, but it would be confined, since {cause}"
        )
    if queue.needs.container and resource.attributes.get("ConfinedApptainer") is False:
        text = f"it must be confined, since {cause}, and Apptainer doesn't work for confined jobs there"
        if resource.attributes.get("HasApptainer") is True:
            yield Refusal(RefusalKind.ISOLATION, text)
    for system in shape.file_systems:
        if system["name"] == queue.needs.file_system and not may_work_on(
            system, queue.owner, resource, policy
        ):
            text = f"{system['name']} is a whole machine, where no confined job may work, and {cause}"
            yield Refusal(RefusalKind.ISOLATION, text)
