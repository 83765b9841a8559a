"""The real Kubernetes of scripts/batch-systems/kubernetes.sh.

with kubernetes_cluster() as kube:
    ...  # servers and agents that start here are in its network namespace, where Pods reach 127.0.0.1
    start_agent(cluster, kube.ce(slots=1))
"""

import contextlib
import json
import os
import ssl
import subprocess
import urllib.request

import yaml

from tests.support.batch import real_system
from tests.support.cluster import until
from tests.support.namespaces import entered
from tests.support.needs import ROOT

NAMESPACE = "dirac-wms"
SERVER = "https://127.0.0.1:6443"


class Kubernetes:
    """Its methods act as the cluster's administrator. Its CEs have just the manual's Role."""

    def __init__(self, system):
        self.folder, self._environment = system.folder, system.environment
        self.netns = system.environment["KUBE_NETNS"]
        self._admin = yaml.safe_load((self.folder / "kubeconfig").read_text())["users"][0]["user"]["token"]
        tls = ssl.create_default_context(cafile=self.folder / "server.pem")
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        self._opener = urllib.request.build_opener(*handlers)
        self._kubeconfigs = {}

    def ce(self, namespace=NAMESPACE, options=(), **changes):
        """The namespace is made on first use."""
        if namespace not in self._kubeconfigs:
            self.apply("kubernetes-role.yaml", namespace)
            until(lambda: self._is_ready(namespace), "the namespace")
            user = {"token": self.token(namespace)}
            self._kubeconfigs[namespace] = self.kubeconfig(self.folder / f"{namespace}.conf", user, namespace)
        own = {"kubeconfig": self._kubeconfigs[namespace], "image": self._environment["KUBE_IMAGE"]}
        return {"type": "kubernetes", "options": own | dict(options), **changes}

    def _is_ready(self, namespace):
        """The API server learns of a new Role a moment later, and a controller makes the Pods' account."""
        right = {"namespace": namespace, "verb": "create", "group": "batch", "resource": "jobs"}
        spec = {"user": f"system:serviceaccount:{namespace}:agent", "resourceAttributes": right}
        review = self.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})
        return review["status"]["allowed"] and "default" in self.objects("serviceaccounts", namespace)

    def apply(self, example, namespace):
        """A file of config/, for that namespace."""
        text = (ROOT / "config" / example).read_text().replace(NAMESPACE, namespace)
        words = [self._environment["KUBECTL"], "apply", "--validate=false", "-f", "-"]
        words += ["--cache-dir", self.folder / "cache"]
        subprocess.run(words, env=os.environ | self._environment, input=text, text=True, check=True)

    def token(self, namespace, account="agent"):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def kubeconfig(self, path, user, namespace=NAMESPACE, server=SERVER):
        cluster = {"server": server, "certificate-authority": str(self.folder / "server.pem")}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        parts = {"cluster": cluster, "user": user, "context": context}
        lists = {f"{kind}s": [{"name": "test", kind: part}] for kind, part in parts.items()}
        path.touch(0o600)
        path.write_text(json.dumps({"current-context": "test", **lists}))
        return str(path)

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._admin}", "Content-Type": kind}
        request = urllib.request.Request(
            SERVER + path, body and json.dumps(body).encode(), headers, method=method
        )
        with self._opener.open(request, timeout=60) as reply:
            return json.load(reply)

    def objects(self, kind, namespace=NAMESPACE):
        """By name. `kind` is like `pods`."""
        group = "apis/batch/v1" if kind == "jobs" else "api/v1"
        items = self.call("GET", f"/{group}/namespaces/{namespace}/{kind}")["items"]
        return {each["metadata"]["name"]: each for each in items}

    def pod_of(self, job, namespace=NAMESPACE):
        pods = self.objects("pods", namespace)
        return next((pod for name, pod in pods.items() if name.startswith(f"{job}-")), None)


@contextlib.contextmanager
def kubernetes_cluster():
    with real_system("kubernetes") as system, entered(system.environment["KUBE_NETNS"]):
        yield Kubernetes(system)
