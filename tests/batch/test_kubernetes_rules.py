"""The Kubernetes adapter's rules that need no cluster."""

import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest
import yaml

from dirac_wms.agents.batch.base import BatchJob, State
from dirac_wms.agents.batch.errors import Rejected, Uncertain
from dirac_wms.agents.batch.kubernetes import capacity, manifests, states
from dirac_wms.agents.batch.kubernetes.api import PODS, Api
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.main import load_settings
from dirac_wms.agents.settings import AgentSettings, CeSettings
from dirac_wms.agents.zipapp import zipapp_bytes
from dirac_wms.core.errors import BadInput
from dirac_wms.pilot.host import cgroups, grant
from tests.support.needs import ROOT

CREATED, LATER = "2026-01-01T00:00:00Z", 2e9
SELECTOR = "node(s) didn't match Pod's node affinity/selector"


def system(options=(), **settings):
    return open_system(
        msgspec.convert({"type": "kubernetes", "options": dict(options), **settings}, CeSettings)
    )


def pod_spec(adapter, folder):
    preview = adapter.preview(BatchJob(name="dw1", folder=folder, body="true", cores=2))
    return yaml.safe_load(preview.partition("---")[0])["spec"]["template"]["spec"]


def pod(deleted=False, state=None, **status):
    metadata = {"creationTimestamp": CREATED, **({"deletionTimestamp": CREATED} if deleted else {})}
    containers = [{"name": "pilot", "state": state or {}}]
    return {"metadata": metadata, "status": {"phase": "Running", "containerStatuses": containers, **status}}


def unschedulable(causes, preemption="3 Preemption is not helpful for scheduling"):
    message = f"0/3 nodes are available: {causes}. preemption: 0/3 nodes are available: {preemption}."
    return pod(conditions=[{"type": "PodScheduled", "status": "False", "message": message}])


def test_without_the_library_it_says_what_to_install():
    code = "import sys; sys.modules['kubernetes'] = None; from dirac_wms.agents.batch import registry as r\n"
    said = subprocess.run([sys.executable, "-c", f"{code}r.system_class('kubernetes')"], capture_output=True)
    assert b"pip install 'dirac-wms[kubernetes]'" in said.stderr.splitlines()[-1]


def test_the_pilot_fits_a_secret_with_room_to_spare_and_more_is_refused(tmp_path):
    assert len(zipapp_bytes()) < manifests.SECRET_BYTES * 0.75
    (tmp_path / "large").write_bytes(bytes(manifests.SECRET_BYTES))
    job = BatchJob(name="dw1", folder=tmp_path, body="true")
    with pytest.raises(Rejected, match="a Secret holds at most 1048576"):
        system({"kubeconfig": str(tmp_path / "absent")}).submit(replace(job, files=(tmp_path / "large",)))


def test_a_pod_always_has_a_memory_limit_and_the_ces_platform(tmp_path):
    spec = pod_spec(system(platform="Linux_aarch64"), tmp_path)
    assert spec["containers"][0]["resources"]["limits"] == {"cpu": "2", "memory": "4096Mi"}
    assert spec["nodeSelector"] == {"kubernetes.io/os": "linux", "kubernetes.io/arch": "arm64"}


def test_a_pilot_knows_the_memory_that_it_did_not_ask_for_though_it_sees_no_control_group(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(grant, "_node_memory_mb", lambda: 10**8)
    monkeypatch.setattr(cgroups, "memory_limit_bytes", lambda: 0)
    (container,) = pod_spec(system(), tmp_path)["containers"]
    environment = {each["name"]: each.get("value", "") for each in container["env"]}
    assert f"{grant.memory_mb(environment, None, 2)}Mi" == container["resources"]["limits"]["memory"]


def test_the_examples_patch_adds_a_volume_and_keeps_its_types(tmp_path):
    (ce,) = load_settings(ROOT / "config/agent-kubernetes.yaml", (), None, None, None).ces
    spec = pod_spec(open_system(ce), tmp_path)
    (container,) = spec["containers"]
    assert [each["name"] for each in spec["volumes"]] == ["secret", "work", "scratch", "cvmfs"]
    assert [each.get("readOnly") for each in container["volumeMounts"]] == [True, None, None, True]


def test_a_patch_can_remove_and_replace(tmp_path):
    patch = """
    spec:
      securityContext: {runAsUser: null}
      volumes: [{name: scratch, emptyDir: null, hostPath: {path: /data}}]
      containers: [{name: pilot, volumeMounts: [{name: scratch, mountPath: /tmp}]}]
    """
    spec = pod_spec(system({"pod_patch": patch}), tmp_path)
    assert "runAsUser" not in spec["securityContext"] and spec["securityContext"]["runAsNonRoot"]
    assert spec["volumes"][2:] == [{"name": "scratch", "hostPath": {"path": "/data"}}]
    assert [each["mountPath"] for each in spec["containers"][0]["volumeMounts"]][2:] == ["/scratch", "/tmp"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"queue": "../kube-system"}, "`queue` is a namespace"),
        ({"directives": ["x"]}, "no use for `directives`"),
        ({"options": {"pod_patch": "volumes: []"}}, "only `metadata` and `spec`"),
        ({"options": {"pod_patch": "spec: ["}}, "not valid YAML"),
        ({"options": {"image_pull_policy": "Often"}}, "image_pull_policy"),
    ],
)
def test_a_wrong_setting_is_named(settings, cause):
    with pytest.raises(BadInput, match=cause):
        system(**settings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No configuration found"),
        ('users: [{name: a, user: {token: "hush}}]', "line 1 is not valid YAML"),
        ("hush", "can't use the kubeconfig"),
        (
            "{current-context: a, contexts: [], clusters: [], users: [{name: a, user: {token: hush}}]}",
            "name a",
        ),
    ],
)
def test_a_broken_kubeconfig_is_named_and_not_quoted(tmp_path, text, cause):
    if text:
        (tmp_path / "conf").write_text(text)
    with pytest.raises(Rejected, match=cause) as refusal:
        system({"kubeconfig": str(tmp_path / "conf")}).check_access()
    assert "hush" not in refusal.value.message


def test_a_credential_plug_in_that_hangs_is_timed_out(tmp_path):
    wait = {
        "apiVersion": "v1",
        "command": "sh",
        "args": ["-c", f"until [ -e {tmp_path}/end ]; do sleep 0.1; done"],
    }
    parts = {"cluster": {}, "user": {"exec": wait}, "context": {"cluster": "a", "user": "a"}}
    (tmp_path / "conf").write_text(yaml.dump({f"{k}s": [{"name": "a", k: v}] for k, v in parts.items()}))
    adapter = system({"kubeconfig": str(tmp_path / "conf"), "context": "a"}, command_timeout_seconds=0.2)
    try:
        with pytest.raises(Uncertain, match=r"no answer in 0\.2 s"):
            adapter._api.namespace  # noqa: B018
    finally:
        (tmp_path / "end").touch()


@pytest.mark.parametrize(
    ("subject", "event", "stuck"),
    [
        (unschedulable(f"1 node(s) had untolerated taint {{a.org/b: c}}, 2 {SELECTOR}"), None, True),
        (unschedulable(f"1 node(s) were unschedulable, 2 {SELECTOR}"), None, False),
        (unschedulable("3 node(s) had untolerated taint {node.kubernetes.io/not-ready: }"), None, False),
        (unschedulable(f"1 Insufficient cpu, 2 {SELECTOR}"), None, True),
        (
            unschedulable("3 Insufficient cpu", "1 No preemption victims found, 2 Preemption is not"),
            None,
            False,
        ),
        (unschedulable(f"3 {SELECTOR}"), ("Nominated", "Pod should schedule on: nodeclaim/a"), False),
        (unschedulable(f"3 {SELECTOR}"), ("NotTriggerScaleUp", "1 max node group size reached"), False),
        (unschedulable(f"3 {SELECTOR}"), ("NotTriggerScaleUp", f"1 {SELECTOR}"), True),
        (pod(state={"waiting": {"reason": "ImagePullBackOff"}}), None, True),
        (pod(), ("FailedMount", "driver name cvmfs.csi.cern.ch not found in the list"), False),
    ],
)
def test_a_pod_is_stuck_only_if_waiting_wont_help(subject, event, stuck):
    events = [{"reason": event[0], "message": event[1], "count": 9}] if event else []
    found = states.status("dw1", {}, subject, events, LATER)
    assert (found.state, found.stuck) == (State.QUEUED, stuck)


@pytest.mark.parametrize(
    ("secret", "count", "state", "stuck"),
    [("dw1", 1, State.QUEUED, False), ("dw1", 9, State.ENDED, False), ("sites", 9, State.QUEUED, True)],
)
def test_nobody_waits_for_a_jobs_own_secret_that_was_never_sent(secret, count, state, stuck):
    message = f'MountVolume.SetUp failed for volume "secret" : secret "{secret}" not found'
    events = [{"reason": "FailedMount", "message": message, "count": count}]
    found = states.status("dw1", {}, pod(phase="Pending"), events, LATER)
    assert (found.state, found.stuck) == (state, stuck) and message in found.reason


@pytest.mark.parametrize(
    ("subject", "reason", "exit_code"),
    [
        (pod(state={"terminated": {"reason": "Error", "exitCode": 2}}), "Error", 2),
        (pod(state={"terminated": {"reason": "OOMKilled", "exitCode": 137}}), "OOMKilled", None),
        (pod(True, {"terminated": {"reason": "Completed", "exitCode": 0}}), "its Pod was deleted", None),
        (pod(phase="Failed", reason="Evicted", message="Low on memory."), "Evicted: Low on memory.", None),
    ],
)
def test_only_a_script_that_ended_by_itself_has_an_exit_code(subject, reason, exit_code):
    found = states.status("dw1", None, subject, [], LATER)
    assert (found.state, found.reason, found.exit_code) == (State.ENDED, reason, exit_code)


def test_a_pod_that_is_being_deleted_still_runs():
    assert states.status("dw1", None, pod(True, {"running": {}}), [], LATER).state is State.RUNNING


def test_an_evicted_pod_whose_start_is_not_yet_listed_has_its_grace():
    evicted = pod(True, {"waiting": {"reason": "ContainerCreating"}}, phase="Pending")
    found = [states.status("dw1", {}, evicted, [], now).state for now in (1e9, LATER)]
    assert found == [State.QUEUED, State.ENDED]


def test_a_pod_that_is_deleted_before_its_start_keeps_no_place_in_the_queue(monkeypatch):
    deleted = pod(True, phase="Pending") | {"spec": {}}
    assert states.status("dw1", None, deleted, [], LATER).state is State.ENDED
    monkeypatch.setattr(Api, "list", lambda _, path, **query: [deleted] if path == PODS else [])
    assert system().count_queued() == 0


def test_only_nodes_whose_taints_are_tolerated_count():
    def node(cpus, key):
        taints = [{"key": key, "value": "x", "effect": "NoSchedule"}]
        return {"spec": {"taints": taints}, "status": {"allocatable": {"cpu": cpus}}}

    class Api:
        def list(self, path, **query):
            nodes = [
                node("1", "ours"),
                node("2000m", "node.kubernetes.io/unschedulable"),
                node("4", "theirs"),
            ]
            return nodes if path.endswith("/nodes") else []

    tolerations = [{"key": "ours", "value": "x"}, {"key": "theirs", "value": "y"}]
    assert capacity.total_cpus(Api(), {"spec": {"tolerations": tolerations}}) == 3
    assert capacity.total_cpus(Api(), {"spec": {"tolerations": [{"operator": "Exists"}]}}) == 7


def test_the_kubeconfig_is_hidden_from_jobs():
    ce = CeSettings(type="kubernetes", options={"kubeconfig": "/srv/kube.yaml"})
    assert AgentSettings(ces=[ce]).private_paths() == ["/srv/kube.yaml"]
