"""The CE's `options`. docs/sites/batch/kubernetes.md describes each."""

from typing import Literal

import msgspec


class Toleration(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""


class Options(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    kubeconfig: str = ""
    context: str = ""
    image: str = "docker.io/library/python:3.13-slim"
    image_pull_policy: Literal["", "Always", "IfNotPresent", "Never"] = ""
    image_pull_secrets: list[str] = []
    node_selector: dict[str, str] = {}
    tolerations: list[Toleration] = []
    service_account: str = ""
    priority_class: str = ""
    gpu_resource: str = "nvidia.com/gpu"
    labels: dict[str, str] = {}
    # YAML in a string, because settings are read as text, and Kubernetes tells `true` from `"true"`.
    pod_patch: str = ""
