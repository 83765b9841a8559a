"""The Job that runs a batch job, and the Secret that brings its script and files."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import msgspec
import yaml

from dirac_wms.agents.batch.base import SCRIPT_NAME, BatchJob
from dirac_wms.agents.batch.errors import Rejected
from dirac_wms.agents.batch.kubernetes.api import Object
from dirac_wms.agents.batch.kubernetes.options import Options
from dirac_wms.agents.settings import CeSettings
from dirac_wms.core.errors import BadInput
from dirac_wms.core.pilot_sizes import USUAL_CORE_MEMORY_MB
from dirac_wms.pilot.host import node

OUR_LABEL = {"app.kubernetes.io/managed-by": "dirac-wms"}
CONTAINER = "pilot"
SECRET_BYTES = 1024 * 1024
# It holds the Secret and the working directory. No sandbox shows it.
PRIVATE_FOLDER = "/run/dirac-wms"

_SECRET_FOLDER, _WORK_FOLDER, _SCRATCH = f"{PRIVATE_FOLDER}/secret", f"{PRIVATE_FOLDER}/work", "/scratch"
_NOBODY = 65534
# A Pod's clock starts before its image is pulled, and a Job's before its Pod is scheduled.
_PULL_SECONDS = 900
_QUEUE_SECONDS = 7 * 24 * 3600
# For the agent to read the log. It deletes the Job itself unless it is down.
_KEEP_SECONDS = 3600
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "ppc64le": "ppc64le", "s390x": "s390x"}


class Manifests:
    def __init__(self, settings: CeSettings, options: Options) -> None:
        self._settings = settings
        self._options = options
        self._labels = {**options.labels, **OUR_LABEL}
        self._patch = _read_patch(options.pod_patch, f"CE {settings.name}: options.pod_patch")
        # For a job that asks for no memory. Without a limit, its pilot would offer all of the node's.
        self.core_memory_mb = USUAL_CORE_MEMORY_MB

    def job(self, job: BatchJob) -> Object:
        spec: Object = {
            # The server runs the jobs again, and the agent decides whether they need another pilot.
            "backoffLimit": 0,
            # With a policy, a Job outlasts a Pod that is being deleted, and says when that was evicted.
            "podFailurePolicy": {
                "rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}]
            },
            "ttlSecondsAfterFinished": _KEEP_SECONDS,
            "template": self.pod(job),
        }
        if job.seconds:
            spec["activeDeadlineSeconds"] = job.seconds + _PULL_SECONDS + _QUEUE_SECONDS
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": self._metadata(job), "spec": spec}

    def pod(self, job: BatchJob) -> Object:
        options = self._options
        tolerations = msgspec.to_builtins(options.tolerations)
        if job.gpus:
            tolerations.append({"key": options.gpu_resource, "operator": "Exists"})
        given = {
            "activeDeadlineSeconds": job.seconds and job.seconds + _PULL_SECONDS,
            "tolerations": tolerations,
            "imagePullSecrets": [{"name": name} for name in options.image_pull_secrets],
            "serviceAccountName": options.service_account,
            "priorityClassName": options.priority_class,
        }
        spec = {
            "restartPolicy": "Never",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            # Process 1 ignores TERM until it has a handler, so the script and `setup` must not be that.
            "shareProcessNamespace": True,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": _NOBODY,
                "runAsGroup": _NOBODY,
                "fsGroup": _NOBODY,
                # Otherwise each start would walk through every file of a volume that the site adds.
                "fsGroupChangePolicy": "OnRootMismatch",
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "nodeSelector": {**self._platform(), **options.node_selector},
            **{name: value for name, value in given.items() if value},
            "containers": [self._container(job)],
            "volumes": [
                {"name": "secret", "secret": {"secretName": job.name, "defaultMode": 0o440}},
                {"name": "work", "emptyDir": {}},
                {"name": "scratch", "emptyDir": {}},
            ],
        }
        patched = _merged({"metadata": {"labels": self._labels}, "spec": spec}, self._patch)
        return dict(_merged(patched, {"metadata": {"labels": OUR_LABEL}}))

    def secret(self, job: BatchJob, files: Mapping[str, bytes], owner_uid: str) -> Object:
        """Kubernetes deletes it when its owner, the Job, is gone."""
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job.name, "uid": owner_uid}
        return {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {**self._metadata(job), "ownerReferences": [owner]},
            "immutable": True,
            "data": {name: base64.b64encode(content).decode() for name, content in files.items()},
        }

    def _metadata(self, job: BatchJob) -> Object:
        namespace = {"namespace": self._settings.queue} if self._settings.queue else {}
        return {"name": job.name, **namespace, "labels": dict(self._labels)}

    def _platform(self) -> dict[str, str]:
        """A pilot advertises the CE's platform, so it must not land on another."""
        platform = self._settings.platform or node.platform()
        arch = next((arch for name, arch in _ARCHITECTURES.items() if name in platform), "")
        return {"kubernetes.io/os": "linux", **({"kubernetes.io/arch": arch} if arch else {})}

    def _container(self, job: BatchJob) -> Object:
        options = self._options
        memory_mb = job.memory_mb or job.cores * self.core_memory_mb
        amounts = {"cpu": str(job.cores), "memory": f"{memory_mb}Mi"}
        if job.gpus:
            amounts[options.gpu_resource] = str(job.gpus)
        # The pilot's cache counts. A Pod that passes a limit is evicted with all of its jobs, and those that
        # state no Disk may use any amount. So only the site sets one.
        disk = {"ephemeral-storage": f"{job.disk_mb + self._settings.cache_mb}Mi"} if job.disk_mb else {}
        limits = amounts | (disk if self._settings.disk_mb else {})
        return {
            "name": CONTAINER,
            "image": options.image,
            **({"imagePullPolicy": options.image_pull_policy} if options.image_pull_policy else {}),
            # The mounted files are root's and read-only, and the pilot insists on settings of its own.
            "command": [
                *("/bin/sh", "-c"),
                f"cp {_SECRET_FOLDER}/* . && exec {self._settings.shell} {SCRIPT_NAME}",
            ],
            "workingDir": _WORK_FOLDER,
            "env": [
                {"name": "HOME", "value": _WORK_FOLDER},
                {"name": "TMPDIR", "value": _SCRATCH},
                {"name": "DIRAC_WMS_BATCH_ID", "value": job.name},
                # Not every runtime shows a container its control group.
                {"name": "DIRAC_WMS_POD_MEMORY_MB", "value": str(memory_mb)},
                {"name": "DIRAC_WMS_NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            ],
            "resources": {"requests": amounts | disk, "limits": limits},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [
                {"name": "secret", "mountPath": _SECRET_FOLDER, "readOnly": True},
                {"name": "work", "mountPath": _WORK_FOLDER},
                {"name": "scratch", "mountPath": _SCRATCH},
            ],
        }


def check_size(files: Mapping[str, bytes]) -> None:
    if (size := sum(map(len, files.values()))) > SECRET_BYTES:
        raise Rejected(f"the script and files have {size} bytes, and a Secret holds at most {SECRET_BYTES}")


def _read_patch(text: str, source: str) -> Object:
    try:
        # YAML has values, such as dates, that JSON lacks.
        patch = json.loads(json.dumps(yaml.safe_load(text) or {}, default=str))
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise BadInput(f"{source} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    is_template = isinstance(patch, dict) and set(patch) <= {"metadata", "spec"}
    if not (is_template and all(isinstance(part, dict) for part in patch.values())):
        raise BadInput(f"{source} must be like a Pod's template, with only `metadata` and `spec` at the top")
    return dict(patch)


def _merged(base: Any, patch: Any) -> Any:
    """Null removes a key. Lists of objects are joined, with an entry merged into the one of its name."""
    if isinstance(patch, dict):
        old = base if isinstance(base, dict) else {}
        new = {key: _merged(old.get(key), value) for key, value in patch.items() if value is not None}
        return {key: value for key, value in (old | new).items() if key in new or key not in patch}
    if (
        isinstance(base, list)
        and isinstance(patch, list)
        and all(isinstance(each, dict) for each in (*base, *patch))
    ):
        places = {_identity(each): place for place, each in enumerate(base)}
        joined = list(base)
        for each in patch:
            if (place := places.get(_identity(each))) is None:
                joined.append(each)
            else:
                joined[place] = _merged(joined[place], each)
        return joined
    return patch


def _identity(entry: Object) -> str:
    """One volume may be mounted in several places, so a mount goes by its path."""
    return str(entry.get("mountPath") or entry.get("name") or entry)
