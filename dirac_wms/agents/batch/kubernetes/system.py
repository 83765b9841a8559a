"""The adapter. A Job is created first, and then the Secret that it owns and that its Pod waits for."""

import re
import time
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path

import yaml

from dirac_wms.agents.batch import delivery
from dirac_wms.agents.batch.base import LOG_BYTES, SCRIPT_NAME, BatchJob, BatchSystem, JobRef, State, Status
from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain
from dirac_wms.agents.batch.kubernetes import capacity, manifests, states
from dirac_wms.agents.batch.kubernetes.advice import advice
from dirac_wms.agents.batch.kubernetes.api import EVENTS, JOBS, PODS, SECRETS, Api, Object, Refusal
from dirac_wms.agents.batch.kubernetes.options import Options
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.core.limits import MB
from dirac_wms.core.pilot_sizes import USUAL_CORE_MEMORY_MB
from dirac_wms.wire.messages import Resources

_OURS = ",".join(f"{name}={value}" for name, value in manifests.OUR_LABEL.items())
_NAMESPACE = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
# Most of a namespace's events, and they explain no wait.
_ROUTINE_EVENTS = ("Scheduled", "Pulled", "Created", "Started", "Killing", "SuccessfulCreate", "Completed")
# As in config/kubernetes-role.yaml: the verb, the API group and the resource.
_NEEDED = (
    *((verb, "batch", "jobs") for verb in ("create", "list", "delete")),
    ("create", "", "secrets"),
    ("list", "", "pods"),
    ("get", "", "pods/log"),
    ("list", "", "events"),
)
# Kubernetes counts a log's end only in lines.
_LOG_LINES = 2000


class System(BatchSystem[Options]):
    """A job's batch id is its name, which is also that of its Job and of its Secret."""

    options_type = Options

    def __init__(self, settings: CeSettings) -> None:
        super().__init__(settings)
        delivery.refuse_settings(
            settings, "account", "node_types", "work_folder", "directives", "environment"
        )
        if settings.queue and not _NAMESPACE.fullmatch(settings.queue):
            raise BadInput(f"CE {settings.name}: `queue` is a namespace, unlike {settings.queue[:100]!r}")
        # All of /run is hidden anyway, unless the site binds it.
        settings.isolation.keep_private([manifests.PRIVATE_FOLDER])
        self._manifests = manifests.Manifests(settings, self.options)
        self._api = Api(settings, self.options)

    def preview(self, job: BatchJob) -> str:
        script = delivery.script(job, self.settings.shell, self.program(job))
        manifest = yaml.safe_dump(self._manifests.job(job), sort_keys=False)
        return (
            f"{manifest}---\n# The Secret {job.name} holds the job's files, and this {SCRIPT_NAME}:\n{script}"
        )

    def submit(self, job: BatchJob) -> str:
        files = delivery.parcels(job, self.settings.shell, self.program(job))
        manifests.check_size(files)
        # In this order no Secret is ever without an owner, wherever the agent stops.
        uid = self._api.create(JOBS, self._manifests.job(job))["metadata"]["uid"]
        try:
            self._api.create(SECRETS, self._manifests.secret(job, files, uid))
        except Rejected as refusal:
            try:
                self._delete(job.name, uid)
            except BatchError:
                raise Uncertain(refusal.message) from None
            raise
        return job.name

    def status(self, jobs: Sequence[JobRef]) -> list[Status]:
        if not jobs:
            return []
        listed, pods, now = self._jobs(), self._pods(), time.time()

        def read(job: JobRef, events: dict[str, list[Object]]) -> Status:
            if not _is_ours(job):
                return Status(State.MISSING)
            own, pod = listed.get(job.name), pods.get(job.name)
            uid = subject["metadata"]["uid"] if (subject := pod or own) else ""
            return states.status(job.name, own, pod, events.get(uid, ()), now)

        found = [read(job, {}) for job in jobs]
        if all(each.state is not State.QUEUED for each in found):
            return found
        events = self._events()
        return [read(job, events) for job in jobs]

    def cancel(self, jobs: Sequence[JobRef]) -> None:
        listed = self._jobs() if jobs else {}
        for job in jobs:
            if _is_ours(job) and job.name in listed:
                self._delete(job.name, listed[job.name]["metadata"]["uid"])

    def count_queued(self) -> int:
        """A stranger's Pod that is held back, or that fits no node, is in no pilot's way."""
        unplaced = self._api.list(PODS, fieldSelector="status.phase=Pending,spec.nodeName=")
        return sum(map(states.awaits_pod, self._jobs().values())) + sum(
            manifests.OUR_LABEL.items() <= pod["metadata"].get("labels", {}).items()
            or not (pod["spec"].get("schedulingGates") or states.fits_no_node(pod))
            for pod in unplaced
            if not states.is_being_deleted(pod)
        )

    def count_cpus(self) -> int:
        return capacity.total_cpus(self._api, self._sample_pod(self.settings.gpus or 0))

    def largest_node(self) -> Resources:
        most = capacity.largest_pod(self._api, self._sample_pod(gpus=1), self.options.gpu_resource)
        if not most:
            return delivery.presumed_node()
        if share := most["memory_mb"] // most["cores"]:
            self._manifests.core_memory_mb = min(share, USUAL_CORE_MEMORY_MB)
        if most["disk_mb"]:
            most["disk_mb"] = max(1, most["disk_mb"] - self.settings.cache_mb)
        return most

    def check_access(self) -> str:
        version, namespace = self._api.get("/version").get("gitVersion"), self._api.namespace
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        me = self._api.create("/apis/authentication.k8s.io/v1/selfsubjectreviews", review)
        user = me["status"]["userInfo"]["username"]
        denied = [f"{verb} {what}" for verb, group, what in _NEEDED if not self._may(verb, group, what)]
        if denied:
            raise Rejected(f"{user} may not {', '.join(denied)} in the namespace {namespace}")
        return f"Kubernetes {version} admits {user} to the namespace {namespace}"

    def fetch_log(self, job: JobRef) -> str:
        pods = self._pods(f",batch.kubernetes.io/job-name={job.name}") if _is_ours(job) else {}
        if job.name not in pods:
            return ""
        query = {"container": manifests.CONTAINER, "tailLines": _LOG_LINES, "limitBytes": 8 * MB}
        try:
            data = self._api.send("GET", f"{PODS}/{pods[job.name]['metadata']['name']}/log", query)
        except Refusal as refusal:
            # Its container never started, or it has just gone.
            if refusal.http_status in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND):
                return ""
            raise
        return data[-LOG_BYTES:].decode(errors="replace")

    def clean(self, jobs: Sequence[JobRef]) -> None:
        self.cancel(jobs)

    def advice(self, message: str) -> str:
        return advice(message)

    def close(self) -> None:
        self._api.close()

    def _jobs(self) -> dict[str, Object]:
        return {job["metadata"]["name"]: job for job in self._api.list(JOBS, labelSelector=_OURS)}

    def _pods(self, more_labels: str = "") -> dict[str, Object]:
        """By the name of its Job. One that was suspended and resumed may have had others before."""
        pods = self._api.list(PODS, labelSelector=_OURS + more_labels)
        return {
            owner["name"]: pod
            for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
            for owner in pod["metadata"].get("ownerReferences", ())
            if owner["kind"] == "Job"
        }

    def _events(self) -> dict[str, list[Object]]:
        """By the uid of what they are about."""
        selector = ",".join(f"reason!={reason}" for reason in _ROUTINE_EVENTS)
        found: dict[str, list[Object]] = {}
        for event in capacity.if_allowed(lambda: self._api.list(EVENTS, fieldSelector=selector)):
            found.setdefault(event["involvedObject"].get("uid", ""), []).append(event)
        return found

    def _delete(self, name: str, uid: str) -> None:
        # By default a Job's Pods would outlive it.
        options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
        try:
            self._api.send("DELETE", f"{JOBS}/{name}", {}, options)
        except Refusal as refusal:
            if refusal.http_status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                raise

    def _may(self, verb: str, group: str, what: str) -> bool:
        resource, _, part = what.partition("/")
        asked = {"verb": verb, "group": group, "resource": resource, "subresource": part}
        review = {
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": {**asked, "namespace": self._api.namespace}},
        }
        answer = self._api.create("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(answer["status"]["allowed"])

    def _sample_pod(self, gpus: int) -> Object:
        return self._manifests.pod(BatchJob(name="sample", folder=Path(), body="", gpus=gpus))


def _is_ours(job: JobRef) -> bool:
    return job.batch_id in ("", job.name)
