"""What the nodes and the namespace's limits allow. The agent may lack the right to see any of it."""

import math
from collections.abc import Callable
from decimal import Decimal
from http import HTTPStatus

from dirac_wms.agents.batch.kubernetes.api import NAMESPACED, Api, Object, Refusal, quantity
from dirac_wms.core.limits import MB
from dirac_wms.wire.messages import Resources

_AUTOSCALER_STATUS = "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status"
_KARPENTER_LABEL = "karpenter.sh/nodepool"
# A node's own daemons take part of what it calls allocatable, so a Pod that asked for it all would never run.
_FOR_DAEMONS = {"cpu": Decimal("0.5"), "memory": Decimal(1024 * MB)}


def total_cpus(api: Api, pod: Object) -> int:
    """Of the nodes that would take this Pod, or the quota if that is less. It is 0 if both are unknown."""
    cpus = sum(_allocatable(node, "cpu") for node in _suitable(_nodes(api, pod), pod))
    return math.ceil(min(filter(None, [cpus, *_quotas(api).get("cpu", ())]), default=0))


def largest_pod(api: Api, pod: Object, gpu_resource: str) -> Resources | None:
    """None if today's nodes can't be seen, or if an autoscaler may add others."""
    nodes = _suitable(_nodes(api, pod), pod)
    if not nodes or _is_autoscaled(api, nodes):
        return None
    quotas, ranges = _quotas(api), _limit_ranges(api)

    def most(name: str) -> Decimal:
        free = max(_allocatable(node, name) for node in nodes) - _FOR_DAEMONS.get(name, 0)
        return max(Decimal(0), min([free, *quotas.get(name, ()), *ranges.get(name, ())]))

    return {
        "cores": max(1, int(most("cpu"))),
        "memory_mb": int(most("memory") / MB),
        "disk_mb": int(most("ephemeral-storage") / MB),
        "gpus": int(most(gpu_resource)),
    }


def if_allowed(read: Callable[[], list[Object]]) -> list[Object]:
    """Nothing for what is forbidden or absent."""
    try:
        return read()
    except Refusal as refusal:
        if refusal.http_status in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            return []
        raise


def _nodes(api: Api, pod: Object) -> list[Object]:
    selector = ",".join(f"{name}={value}" for name, value in pod["spec"].get("nodeSelector", {}).items())
    return if_allowed(lambda: api.list("/api/v1/nodes", labelSelector=selector))


def _suitable(nodes: list[Object], pod: Object) -> list[Object]:
    tolerations = pod["spec"].get("tolerations", ())

    def repels(taint: Object) -> bool:
        # Kubernetes' own taints are for a node that is cordoned or down, which still counts.
        is_binding = taint["effect"] != "PreferNoSchedule" and not taint["key"].startswith(
            "node.kubernetes.io/"
        )
        return is_binding and not any(_tolerates(each, taint) for each in tolerations)

    return [node for node in nodes if not any(map(repels, node.get("spec", {}).get("taints", ())))]


def _tolerates(toleration: Object, taint: Object) -> bool:
    return all(toleration.get(field, "") in ("", taint[field]) for field in ("key", "effect")) and (
        toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", "")
    )


def _is_autoscaled(api: Api, nodes: list[Object]) -> bool:
    has_karpenter = any(_KARPENTER_LABEL in node["metadata"].get("labels", {}) for node in nodes)
    return has_karpenter or bool(if_allowed(lambda: [api.get(_AUTOSCALER_STATUS)]))


def _allocatable(node: Object, name: str) -> Decimal:
    return quantity(node.get("status", {}).get("allocatable", {}).get(name, "0"))


def _quotas(api: Api) -> dict[str, list[Decimal]]:
    """By resource. One with scopes may not apply to pilots."""
    specs = [each["spec"] for each in if_allowed(lambda: api.list(f"/api/v1/{NAMESPACED}/resourcequotas"))]
    return _by_resource([s.get("hard", {}) for s in specs if not (s.get("scopes") or s.get("scopeSelector"))])


def _limit_ranges(api: Api) -> dict[str, list[Decimal]]:
    ranges = if_allowed(lambda: api.list(f"/api/v1/{NAMESPACED}/limitranges"))
    return _by_resource([limit.get("max", {}) for each in ranges for limit in each["spec"]["limits"] or ()])


def _by_resource(limits: list[dict[str, str]]) -> dict[str, list[Decimal]]:
    found: dict[str, list[Decimal]] = {}
    for each in limits:
        for name, amount in each.items():
            found.setdefault(name.removeprefix("requests.").removeprefix("limits."), []).append(
                quantity(amount)
            )
    return found
