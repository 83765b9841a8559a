"""Reads a batch job's state from its Job, its Pod and their events. It does no I/O."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from dirac_wms.agents.batch.base import State, Status
from dirac_wms.agents.batch.kubernetes.api import Object, quantity
from dirac_wms.agents.batch.kubernetes.manifests import CONTAINER

# An autoscaler that hasn't spoken for a Pod by then is absent, or has no node for it.
AUTOSCALER_SECONDS = 120

_BAD_CONTAINER = (
    *("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"),
    *("CreateContainerConfigError", "CreateContainerError"),
)
# From the Cluster Autoscaler and Karpenter.
_NODE_IS_COMING, _NO_NODE_IS_COMING = ("TriggeredScaleUp", "Nominated"), "NotTriggerScaleUp"
_AUTOSCALER_WAITS = re.compile(r"max .*reached|in backoff|not ready for scale-up")
# A Secret is made just after its Job, so a few mounts may fail.
FAILED_MOUNTS = 5

_CAUSES = re.compile(r"0/\d+ nodes are available: (.*?)\.(?: |$)")
# The taints of a node that is cordoned, unwell or starting go away, as may one that isn't named.
_NEVER_FITS = re.compile(
    r"didn't match Pod's node affinity/selector|persistentvolumeclaim .* not found"
    r"|untolerated taint \{(?!node\.(cloudprovider\.)?kubernetes\.io/)"
)
# The scheduler says this if a Pod wouldn't fit even on the empty nodes.
_TOO_LARGE = re.compile(r"preemption: 0/(\d+) nodes are available: \1 Preemption is not helpful")
_QUOTA = re.compile(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)")
_REFUSED = re.compile(r"is forbidden|is invalid|denied (the )?request")


class _Wait(NamedTuple):
    reason: str
    stuck: bool = False


def status(name: str, job: Object | None, pod: Object | None, events: Sequence[Object], now: float) -> Status:
    """`events` are the Pod's, or the Job's if there is no Pod. They only explain a wait."""
    if pod:
        if ending := _ending(pod):
            return Status(State.ENDED, name, name, *ending)
        if "running" in _container_state(pod):
            return Status(State.RUNNING, name, name, _disruption(pod))
        if is_being_deleted(pod):
            # Its status lags, so until its grace is over a pilot may be there, handing its jobs back.
            # On a node that has failed it may then be listed for days.
            grace_end = datetime.fromisoformat(pod["metadata"]["deletionTimestamp"]).timestamp()
            may_run = job is not None and now < grace_end
            return Status(State.QUEUED if may_run else State.ENDED, name, name, _disruption(pod))
        wait = _pods_wait(pod, events, now)
        # Only `submit` makes that one, so no wait can bring it.
        if wait.stuck and f'secret "{name}" not found' in wait.reason:
            return Status(State.ENDED, name, name, f"its submission broke off: {wait.reason}")
    elif not job:
        return Status(State.MISSING)
    elif end := _condition(job, "Failed") or _condition(job, "Complete"):
        # These two would only mislead, since the pilot didn't end by itself.
        is_plain = end.get("reason", "") in ("", "BackoffLimitExceeded", "CompletionsReached")
        return Status(State.ENDED, name, name, "its Pod was evicted or deleted" if is_plain else _words(end))
    else:
        wait = _jobs_wait(job, events)
    return Status(State.QUEUED, name, name, wait.reason, stuck=wait.stuck)


def awaits_pod(job: Object) -> bool:
    counts = ("active", "terminating", "succeeded", "failed", "uncountedTerminatedPods")
    return not any(map(job.get("status", {}).get, counts)) and not _condition(job, "Failed")


def is_being_deleted(pod: Object) -> bool:
    return bool(pod["metadata"].get("deletionTimestamp"))


def fits_no_node(pod: Object) -> bool:
    """Whether the scheduler says that none of today's nodes could take it, however long it waited."""
    message = _condition(pod, "PodScheduled", "False").get("message", "")
    if not (causes := _CAUSES.match(message)):
        return False
    return all(
        _NEVER_FITS.search(cause) or ("Insufficient" in cause and _TOO_LARGE.search(message))
        for cause in re.split(r", (?=\d+ )", causes[1])
    )


def _ending(pod: Object) -> tuple[str, int | None] | None:
    """A sidecar that the cluster adds may keep the Pod running after the pilot's container."""
    ended, own = _container_state(pod).get("terminated", {}), pod.get("status", {})
    if not ended and own.get("phase") not in ("Succeeded", "Failed"):
        return None
    if cause := _words(own) or _disruption(pod):
        return cause, None
    by_itself = ended.get("reason") in ("Completed", "Error")
    return _words(ended) or own["phase"], ended["exitCode"] if by_itself else None


def _disruption(pod: Object) -> str:
    deleted = "its Pod was deleted" if is_being_deleted(pod) else ""
    return _words(_condition(pod, "DisruptionTarget")) or deleted


def _jobs_wait(job: Object, events: Sequence[Object]) -> _Wait:
    if suspended := _condition(job, "Suspended"):
        return _Wait(_words(suspended))
    refusal = _latest(events, "FailedCreate")
    message = refusal.get("message", "")
    if quota := _QUOTA.search(message):
        # A quota that is merely used up frees as other Pods end.
        return _Wait(_words(refusal), _exceeds(quota[1], quota[2]))
    return _Wait(_words(refusal) or "it has no Pod yet", bool(_REFUSED.search(message)))


def _exceeds(requested: str, limited: str) -> bool:
    """Each is like `requests.cpu=2,requests.memory=4Gi`."""
    asked, limits = (dict(re.findall(r"([^=,]+)=([^,]+)", text)) for text in (requested, limited))
    try:
        return any(quantity(asked.get(name, "0")) > quantity(limit) for name, limit in limits.items())
    except ValueError:
        return False


def _pods_wait(pod: Object, events: Sequence[Object], now: float) -> _Wait:
    if unscheduled := _condition(pod, "PodScheduled", "False"):
        reason = _words(unscheduled)
        if autoscaler := _latest(events, *_NODE_IS_COMING, _NO_NODE_IS_COMING):
            said = _words(autoscaler)
            is_hopeless = autoscaler["reason"] == _NO_NODE_IS_COMING and not _AUTOSCALER_WAITS.search(said)
            return _Wait(f"{said}; {reason}", is_hopeless and fits_no_node(pod))
        age = now - datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp()
        return _Wait(reason, age >= AUTOSCALER_SECONDS and fits_no_node(pod))
    own = pod.get("status", {})
    for container in (*own.get("initContainerStatuses", ()), *own.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") in _BAD_CONTAINER:
            return _Wait(_words(waiting), stuck=True)
    if fault := _latest(events, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"):
        is_absent = re.search(r'(secret|configmap) "[^"]*" not found', fault.get("message", ""))
        return _Wait(_words(fault), bool(is_absent) and fault.get("count", 1) >= FAILED_MOUNTS)
    return _Wait(_words(_container_state(pod).get("waiting", {})) or "Pending")


def _container_state(pod: Object) -> Object:
    containers = pod.get("status", {}).get("containerStatuses", ())
    return next((each.get("state", {}) for each in containers if each["name"] == CONTAINER), {})


def _condition(subject: Object, kind: str, value: str = "True") -> Object:
    conditions = subject.get("status", {}).get("conditions", ())
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, value)), {})


def _latest(events: Sequence[Object], *reasons: str) -> Object:
    found = [each for each in events if each.get("reason") in reasons]
    return max(found, key=lambda each: each.get("lastTimestamp") or each.get("eventTime") or "", default={})


def _words(subject: Object) -> str:
    return " ".join(": ".join(filter(None, (subject.get("reason"), subject.get("message")))).split())
