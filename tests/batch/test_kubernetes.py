"""Real Pods on a real Kubernetes, in namespaces of the level `restricted`, with only the manual's Role."""

import base64
import json
import secrets
import time
from dataclasses import replace

import jwt
import pytest

from dirac_wms.agents.batch.base import State, new_name
from dirac_wms.agents.batch.errors import BatchError, Rejected
from dirac_wms.agents.batch.kubernetes import states
from dirac_wms.agents.batch.kubernetes.api import SECRETS, Api
from tests.batch.contract import GONE, Contract, start_agent
from tests.batch.remote import dead_port, private_file, with_options
from tests.support.batch import REAL
from tests.support.cluster import Cluster, until
from tests.support.kubernetes import NAMESPACE, kubernetes_cluster

pytestmark = REAL

PODS = f"/api/v1/namespaces/{NAMESPACE}/pods"
QUICK = {"poll_seconds": 0.3, "max_idle_seconds": 0.3, "max_pilots": 1, "lifetime_seconds": 3600}
# It prints the pilot's token, from wherever in its own Pod it can read that.
SEARCH = """\
cat /run/dirac-wms/*/* /proc/*/root/run/dirac-wms/*/* /proc/*/environ /proc/*/cmdline 2>/dev/null |
    grep -ao '"token": "[^"]\\{20,\\}"'
[ -e /var/run/secrets ] && echo "a service account"
id -u
"""


@pytest.fixture(scope="module")
def kube():
    with kubernetes_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster(kube, tmp_path_factory):
    """In the namespace that Pods can reach."""
    with Cluster(tmp_path_factory.mktemp("kubernetes")) as cluster:
        cluster.start_server()
        yield cluster


@pytest.fixture
def site(shared_cluster):
    """A site's name, and a function that starts its agent."""
    name, agents = new_name(), []
    yield name, lambda ce: agents.append(start_agent(shared_cluster, QUICK | ce, site=name))
    for agent in agents:
        agent.terminate()
        agent.wait()
    print(shared_cluster.logs())  # pytest shows this only for a test that failed


def await_reason(bench, ref, words):
    return until(lambda: words in (now := bench.system.status([ref])[0]).reason and now, words)


def running_pod(kube, cluster, job, attempt):
    """The path of the Pod in which that attempt runs."""
    until(
        lambda: (now := cluster.job(job))["Status"] == "Running" and now["Attempts"] == attempt, "its start"
    )
    batch_id = until(lambda: cluster.client.parameters(job)[0]["Parameters"].get("LocalBatchId"), "its id")
    return f"{PODS}/{kube.pod_of(batch_id)['metadata']['name']}"


def evict(kube, pod):
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.rpartition("/")[2]}}
    kube.call("POST", f"{pod}/eviction", eviction)


class TestKubernetes(Contract):
    previewed = ("cpu: '3'", "memory: 700Mi", "nvidia.com/gpu: '1'", "Seconds: 8100", "namespace: short")
    placement = (("queue", "short"),)
    refusal = 'cannot create resource "jobs" in API group "batch" in the namespace "nowhere"'

    @pytest.fixture
    def ce(self, kube):
        return kube.ce()

    @pytest.fixture
    def unreachable(self, kube, ce, tmp_path):
        with dead_port() as port:
            path = kube.kubeconfig(tmp_path / "conf", {"token": "x"}, server=f"https://127.0.0.1:{port}")
            yield with_options(ce, kubeconfig=path)

    @pytest.fixture
    def hanging(self, kube, ce, tmp_path):
        with dead_port(hanging=True) as port:
            path = kube.kubeconfig(tmp_path / "conf", {"token": "x"}, server=f"https://127.0.0.1:{port}")
            yield with_options(ce, kubeconfig=path)

    def test_a_pod_has_what_the_options_say_and_its_token_is_only_in_the_secret(self, kube, bench_for):
        for path, body in [
            ("/apis/scheduling.k8s.io/v1/priorityclasses", {"metadata": {"name": "low"}, "value": -5}),
            ("/api/v1/namespaces/options/serviceaccounts", {"metadata": {"name": "pilot"}}),
            ("/api/v1/namespaces/options/configmaps", {"metadata": {"name": "x"}, "data": {"y": "mounted"}}),
        ]:
            kube.ce("options")
            kube.call("POST", path, body)
        kube.call("PATCH", "/api/v1/nodes/node", {"metadata": {"labels": {"pool": "batch"}}})
        gpus = {"example.org/gpu": "2"}
        kube.call("PATCH", "/api/v1/nodes/node/status", {"status": {"capacity": gpus, "allocatable": gpus}})
        options = {
            "image_pull_policy": "Never",
            "image_pull_secrets": ["registry"],
            "node_selector": {"pool": "batch"},
            "tolerations": [{"key": "dedicated", "value": "batch"}],
            "service_account": "pilot",
            "priority_class": "low",
            "gpu_resource": "example.org/gpu",
            "labels": {"team": "physics"},
            "pod_patch": "spec: {volumes: [{name: x, configMap: {name: x}}], containers: [{name: pilot,"
            " volumeMounts: [{name: x, mountPath: /x, readOnly: true}]}]}",
        }
        bench, token = bench_for(kube.ce("options", options, cache_mb=10)), secrets.token_hex()
        body = 'echo "$(cat /x/y) $DIRAC_WMS_BATCH_ID $DIRAC_WMS_NODE"; grep -l . ./a*'
        job = bench.job(body, memory_mb=300, disk_mb=50, gpus=2)
        private_file(odd := job.folder / "a $(HOME)'\": b", token.encode())
        ref = bench.submit(replace(job, files=(odd,)))
        assert bench.await_state(ref, *GONE).exit_code == 0
        assert bench.system.fetch_log(ref) == f"mounted {ref.batch_id} node\n./{odd.name}\n"

        pod, listed = kube.pod_of(ref.name, "options"), kube.objects("jobs", "options")[ref.name]
        spec, amounts = pod["spec"], {"cpu": "1", "memory": "300Mi", **gpus}
        requests = {**amounts, "ephemeral-storage": "60Mi"}
        assert spec["containers"][0]["resources"] == {"requests": requests, "limits": amounts}
        assert (spec["priority"], spec["serviceAccountName"]) == (-5, "pilot")
        assert (spec["imagePullSecrets"], spec["nodeSelector"]["pool"]) == ([{"name": "registry"}], "batch")
        assert {"key": "dedicated", "value": "batch"} in spec["tolerations"]
        assert pod["metadata"]["labels"]["team"] == listed["metadata"]["labels"]["team"] == "physics"
        assert (listed["spec"]["backoffLimit"], listed["spec"]["ttlSecondsAfterFinished"]) == (0, 3600)
        assert listed["spec"]["activeDeadlineSeconds"] > spec["activeDeadlineSeconds"] > job.seconds
        encoded = base64.b64encode(token.encode()).decode()
        assert encoded in kube.objects("secrets", "options")[ref.name]["data"].values()
        assert token not in json.dumps([pod, listed]) and encoded not in json.dumps([pod, listed])

        bench.system.clean([ref])
        kinds = ("jobs", "pods", "secrets")
        until(lambda: not any(kube.objects(kind, "options") for kind in kinds), "all of it to go")

    def test_a_wait_is_explained_and_only_a_hopeless_one_is_stuck(self, kube, bench_for, monkeypatch):
        def submit(options=(), namespace=NAMESPACE, **needs):
            bench = bench_for(kube.ce(namespace, options))
            return bench, bench.submit(bench.job("sleep 600", **needs))

        def die_before_the_secret(api, path, body, create=Api.create):
            if path == SECRETS:
                raise SystemExit
            return create(api, path, body)

        bench = bench_for(kube.ce())
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(Api, "create", die_before_the_secret)
            bench.system.submit(half := bench.job())
        kube.ce("quota")
        quota = {"metadata": {"name": "few"}, "spec": {"hard": {"requests.cpu": "2"}}}
        kube.call("POST", "/api/v1/namespaces/quota/resourcequotas", quota)
        until(lambda: kube.objects("resourcequotas", "quota")["few"]["status"].get("used"), "the quota")
        elsewhere = {"node_selector": {"pool": "none"}}
        within_quota = submit(elsewhere, "quota")
        host_path = {"pod_patch": "spec: {volumes: [{name: x, hostPath: {path: /absent}}]}"}
        stuck = {
            "didn't match Pod's node affinity/selector": within_quota,
            "Insufficient memory": submit(memory_mb=10**8),
            'image "localhost/absent:1"': submit({"image": "localhost/absent:1"}),
            'violates PodSecurity "restricted:latest"': submit(host_path),
            "exceeded quota: few, requested: requests.cpu=3": submit((), "quota", cores=3),
        }
        assert not await_reason(*within_quota, "Unschedulable").stuck, "an autoscaler has had no time"
        monkeypatch.setattr(states, "AUTOSCALER_SECONDS", 0)
        monkeypatch.setattr(states, "FAILED_MOUNTS", 2)
        full = await_reason(*submit((), "quota", cores=2), "exceeded quota")
        assert (full.state, full.stuck) == (State.QUEUED, False)
        cpus = int(kube.call("GET", "/api/v1/nodes/node")["status"]["allocatable"]["cpu"])
        busy = await_reason(*submit(cores=cpus), "Insufficient cpu")
        assert (busy.state, busy.stuck) == (State.QUEUED, False)
        for words, (each, ref) in stuck.items():
            until(lambda: await_reason(each, ref, words).stuck, f"{words} to be stuck")  # noqa: B023
            assert each.system.fetch_log(ref) == ""
            assert each.system.advice(await_reason(each, ref, words).reason)
        assert f'secret "{half.name}" not found' in bench.await_state(half.ref(), State.ENDED).reason
        assert half.name not in kube.objects("secrets")
        assert within_quota[0].system.count_queued() == 3

        pod = kube.pod_of(within_quota[1].name, "quota")["metadata"]
        about = {"kind": "Pod", "namespace": "quota", "name": pod["name"], "uid": pod["uid"]}
        event = {"metadata": {"name": "up"}, "involvedObject": about, "reason": "TriggeredScaleUp"}
        kube.call("POST", "/api/v1/namespaces/quota/events", event)
        assert not await_reason(*within_quota, "TriggeredScaleUp").stuck
        bench.system.clean([half.ref()])

    def test_a_strangers_job_of_the_same_name_is_left_alone(self, kube, bench_for):
        bench = bench_for(kube.ce())
        job = bench.job()
        spec = {"restartPolicy": "Never", "containers": [{"name": "x", "image": "x"}]}
        theirs = {"metadata": {"name": job.name}, "spec": {"suspend": True, "template": {"spec": spec}}}
        kube.call("POST", f"/apis/batch/v1/namespaces/{NAMESPACE}/jobs", theirs)
        with pytest.raises(Rejected, match="already exists"):
            bench.submit(job)
        assert bench.system.status([job.ref(job.name)])[0].state is State.MISSING
        bench.system.cancel([job.ref(job.name)])
        bench.system.clean([job.ref()])
        assert "deletionTimestamp" not in kube.objects("jobs")[job.name]["metadata"]

    def test_a_misspelt_field_is_refused(self, kube, bench_for):
        bench = bench_for(kube.ce(options={"pod_patch": "spec: {volume: []}"}))
        with pytest.raises(Rejected, match=r'unknown field "spec\.template\.spec\.volume"'):
            bench.submit(bench.job())

    def test_a_wrong_or_expired_token_is_named_and_a_new_one_needs_no_restart(
        self, kube, bench_for, tmp_path
    ):
        ce, good = kube.ce(), kube.token(NAMESPACE)
        claims, header = (
            jwt.decode(good, options={"verify_signature": False}),
            jwt.get_unverified_header(good),
        )

        def signed(seconds):
            times = dict.fromkeys(("iat", "nbf"), int(time.time()) - 7200) | {
                "exp": int(time.time()) + seconds
            }
            return jwt.encode(claims | times, (kube.folder / "accounts.key").read_text(), "ES256", header)

        file = tmp_path / "token"
        bench = bench_for(
            with_options(ce, kubeconfig=kube.kubeconfig(tmp_path / "conf", {"tokenFile": str(file)}))
        )
        for token in ("not-a-token", signed(-3600), "two\nlines"):
            private_file(file, f"{token}\n".encode())
            with pytest.raises(
                Rejected, match=r"Unauthorized .* have expired|check the credentials"
            ) as refusal:
                bench.submit(bench.job())
            assert token[-5:] not in refusal.value.message
            assert "options.kubeconfig" in bench.system.advice(refusal.value.message)
            with pytest.raises(BatchError):
                bench.system.status([bench.job().ref()])
        private_file(file, f"{signed(3600)}\n".encode())
        assert f"admits system:serviceaccount:{NAMESPACE}:agent" in bench.system.check_access()

    def test_in_a_pod_it_uses_the_service_account(self, kube, bench_for, tmp_path, monkeypatch):
        ce = with_options(kube.ce(), kubeconfig="")
        (tmp_path / "token").write_text(kube.token(NAMESPACE))
        (tmp_path / "namespace").write_text(NAMESPACE)
        for name, path in (("TOKEN", tmp_path / "token"), ("CERT", kube.folder / "server.pem")):
            monkeypatch.setattr(f"kubernetes.config.incluster_config.SERVICE_{name}_FILENAME", str(path))
        monkeypatch.delenv("KUBECONFIG", raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")
        assert bench_for(ce).system.check_access().endswith(f":agent to the namespace {NAMESPACE}")

    def test_a_missing_permission_is_named_and_leaves_no_job(self, kube, bench_for):
        bench = bench_for(kube.ce("narrow"))
        role = "/apis/rbac.authorization.k8s.io/v1/namespaces/narrow/roles/agent"
        rules = [rule for rule in kube.call("GET", role)["rules"] if rule["resources"] != ["secrets"]]
        kube.call("PATCH", role, {"rules": rules})

        def complaint():
            try:
                return bench.system.check_access()
            except Rejected as refusal:
                return refusal.message

        until(lambda: "agent may not create secrets in the namespace narrow" in complaint(), "the new Role")
        with pytest.raises(Rejected, match='cannot create resource "secrets"'):
            bench.submit(bench.job())
        assert kube.objects("jobs", "narrow") == {}

    def test_it_tells_sizes_only_where_it_may_see_them(self, kube, bench_for):
        bench = bench_for(kube.ce("sizes"))
        system = bench.system
        presumed = {"cores": 8, "memory_mb": 0, "disk_mb": 0, "gpus": 0}
        assert (system.largest_node(), system.load().total_cpus) == (presumed, 0)
        kube.apply("kubernetes-role-sizes.yaml", "sizes")
        has = kube.call("GET", "/api/v1/nodes/node")["status"]["allocatable"]
        memory_mb = int(has["memory"].removesuffix("Ki")) // 1024
        most = until(lambda: (node := system.largest_node()) != presumed and node, "the new Role")
        assert (most["cores"], most["memory_mb"]) == (max(1, int(has["cpu"]) - 1), memory_mb - 1024)
        assert system.count_cpus() == int(has["cpu"])
        elsewhere = bench_for(kube.ce("sizes", {"node_selector": {"pool": "none"}}))
        assert elsewhere.system.largest_node() == presumed

        limits = {"limits": [{"type": "Container", "max": {"memory": "500Mi"}}]}
        kube.call("POST", "/api/v1/namespaces/sizes/limitranges", {"metadata": {"name": "x"}, "spec": limits})
        quota = {"metadata": {"name": "x"}, "spec": {"hard": {"limits.cpu": "1"}}}
        kube.call("POST", "/api/v1/namespaces/sizes/resourcequotas", quota)
        assert (system.largest_node()["memory_mb"], system.count_cpus()) == (500, 1)
        assert "memory: 500Mi" in system.preview(bench.job())
        status = {"metadata": {"name": "cluster-autoscaler-status"}}
        kube.call("POST", "/api/v1/namespaces/kube-system/configmaps", status)
        assert system.largest_node() == presumed


@pytest.mark.e2e
def test_a_job_runs_again_after_an_eviction_and_after_a_deletion_with_no_grace(kube, shared_cluster, site):
    cluster, (name, start) = shared_cluster, site
    script = "[ $DIRAC_WMS_ATTEMPT = 3 ] || sleep 600; echo done"
    # With no grace the pilot may be unable to report, and then the attempt counts as lost.
    job = cluster.submit(cluster.script_job(script, f'Site = "{name}"; CPUTime = 60; ShallowRetryCount = 1;'))
    start(kube.ce())
    evict(kube, running_pod(kube, cluster, job, 1))
    kube.call("DELETE", running_pod(kube, cluster, job, 2), {"gracePeriodSeconds": 0})
    assert cluster.await_state(job, "Outputready")["Attempts"] == 3
    assert cluster.output(job) == "done\n"
    reasons = [each["MinorStatus"] for each in cluster.client.history(job) if each["Status"] == "Rescheduled"]
    assert len(reasons) == 2 and "SIGTERM" in reasons[0]
    ours = {pilot["BatchID"] for pilot in cluster.client.pilots(site=name)}
    until(
        lambda: not ours & {*kube.objects("jobs"), *kube.objects("secrets")}, "their Jobs and Secrets to go"
    )


@pytest.mark.e2e
def test_as_process_1_the_pilot_reaps_orphans_and_hears_an_eviction(kube, shared_cluster, site):
    cluster, (name, start) = shared_cluster, site
    script = """\
grep -q pilot.pyz /proc/1/cmdline || exit 1
orphan=$(sh -c 'sleep 0.1 >/dev/null & echo $!')
while [ -e /proc/$orphan ]; do sleep 0.1; done
"""
    attributes = f'Site = "{name}"; CPUTime = 60; ShallowRetryCount = 0;'
    first = cluster.submit(cluster.script_job(script, attributes))
    second = cluster.submit(cluster.script_job("sleep 600", attributes))
    start(kube.ce(options={"pod_patch": "spec: {shareProcessNamespace: false}"}, slots=1))
    cluster.await_state(first, "Outputready")
    pod = running_pod(kube, cluster, second, 1)
    cluster.client.set_site_state(name, "Draining")
    evict(kube, pod)
    until(lambda: "SIGTERM" in str(cluster.client.history(second)), "the pilot's report")
    assert cluster.job(second)["Status"] in ("Rescheduled", "Waiting")


@pytest.mark.e2e
def test_an_untrusted_owners_job_cannot_read_the_token(kube, shared_cluster, site):
    cluster, (name, start) = shared_cluster, site
    ana = {"DIRAC_WMS_TOKEN": cluster.cli("token", "create", "ana").stdout.strip()}
    jdl = cluster.script_job(SEARCH, f'Site = "{name}"; CPUTime = 60;')
    trusted, untrusted = cluster.submit(jdl), cluster.submit(jdl, env=ana)
    start(kube.ce())
    for job in (trusted, untrusted):
        cluster.await_state(job, "Outputready")
    assert '"token": "' in cluster.output(trusted) and "service account" not in cluster.output(trusted)
    assert cluster.output(untrusted) == "65534\n"
    pilot = cluster.client.pilots(site=name)[-1]
    assert (pilot["Isolation"], pilot["WorkerNode"]) == ("landlock", "node")


@pytest.mark.e2e
def test_doctor_passes_a_good_ce_and_advises_on_a_bad_one(kube, shared_cluster):
    ces = [kube.ce(name="good"), kube.ce(name="namespace", queue="nowhere")]
    config = shared_cluster.write("doctor.yaml", json.dumps({"site": new_name(), "ces": ces}))
    before = set(kube.objects("jobs"))
    last = {each["CE"]: each for each in shared_cluster.json("doctor", "--config", config, code=1)}
    assert (last["good"]["Step"], last["good"]["OK"]) == ("pilot", True)
    assert "confined by landlock" in last["good"]["Message"]
    assert "may not create jobs" in last["namespace"]["Message"]
    assert "kubernetes-role.yaml" in last["namespace"]["Advice"]
    assert set(kube.objects("jobs")) <= before
