"""Who is trusted, as the agent's settings say and as a real pilot enforces it."""

import json
import shutil

import pytest

from dirac_wms.agents.direct.accounts import Accounts
from dirac_wms.agents.main import load_settings
from dirac_wms.core.errors import BadInput
from tests.pilot.payload.test_shared_fs import places
from tests.pilot.scripted import shell
from tests.support.cluster import Cluster, setting, until

pytestmark = pytest.mark.server


def test_the_person_and_the_flag_are_trusted_except_where_every_job_is_confined():
    ces = "ces=[{name: a, isolation: {trusted_owners: [ana]}}, {name: b, isolation: {required: true}}]"
    settings = load_settings(None, [ces], None, None, None, ["bob"])
    for person in ("carl", "", "*"):
        settings.trust_person(person)
    assert [ce.isolation.trusted_owners for ce in settings.ces] == [["ana", "bob", "carl"], []]
    with pytest.raises(BadInput, match="--trust has no use"):
        load_settings(None, ["ces.0.isolation.required=true"], None, None, None, ["bob"])
    with pytest.raises(BadInput, match="--trust must have"):
        load_settings(None, [], None, None, None, [""])


@pytest.mark.parametrize("has_sudo", [False, True])
def test_a_map_trusts_nobody_with_the_agents_account(tmp_path, monkeypatch, has_sudo):
    monkeypatch.setattr("shutil.which", lambda name: name if has_sudo else None)
    (tmp_path / "map").write_text("ana nobody\nbob daemon\n")
    given = ["ces.0.mode=direct", f"ces.0.account_map={tmp_path}/map"]
    (ce,) = load_settings(None, given, None, "slurm", None, ["ana"]).ces
    told = {**ce.isolation.advertised(), **Accounts(ce).advertised()}
    assert (told["isolation"], told["trusted_owners"]) == (("sudo", []) if has_sudo else ("auto", ["ana"]))


@pytest.mark.parametrize("method", ["auto", "none"])
def test_a_pilot_goes_by_its_own_list_whatever_the_server_says(start, method):
    worker = start(method, trusted_owners=["ana"])
    anas, bobs = (worker.run(f"cat {worker.login}", owner=owner, isolate=False) for owner in ("ana", "bob"))
    assert (anas["outcome"], bobs["outcome"]) == ("succeeded", "unfit" if method == "none" else "failed")


@pytest.mark.parametrize("method", ["namespaces", "bubblewrap", "landlock"])
def test_a_declared_file_system_never_opens_the_accounts_own_files(accounts, start, method):
    top = accounts.new_folder()
    own, users, link = top / "site/state", top / "users/ana", top / "bob"
    for folder in (own, users):
        folder.mkdir(parents=True)
    (own / "token").write_text("secret")
    (users / "trap").symlink_to(own)
    link.symlink_to(own)
    for path in top.rglob("*"):
        shutil.chown(path, accounts.pilot)
    declared = {"lab": top, "each": f"{top}/{{owner}}", "all": "/", "homes": accounts.folder}
    systems = [
        {"name": n, "paths": [str(p)], "hosts": [], "guarded": [str(own)]} for n, p in declared.items()
    ]
    worker = start(method, file_systems=systems)

    attack = f"echo x >> {own}/token; mv {top}/site {top}/moved; echo fine > made"
    worker.says(shell(attack, places=places(folder=users)))
    for paths in (
        places(folder=top),
        places(folder=own),
        places(folder=own.parent),
        places(stdout=own / "token"),
        places(stdin=users / "trap/token"),
        places(stderr=own.parent / "new"),
        places(file_system="each", folder=link),
        places(file_system="all", folder=users),
        places(file_system="homes", stdout=worker.home / ".profile"),
    ):
        report = worker.run(shell("echo x", places=paths), owner="bob")
        assert report["outcome"] == "failed" and "shared_file_systems" in report["message"], paths
    assert ((own / "token").read_text(), (users / "made").read_text()) == ("secret", "fine\n")


@pytest.mark.e2e
def test_a_pilot_is_told_what_is_private_to_the_agent_and_the_server(tmp_path):
    with Cluster(tmp_path) as cluster:
        (disk := tmp_path / "disk").mkdir()
        elements = setting("storage_elements", [{"name": "disk", "url": str(disk)}])
        cluster.start_server(elements, f"sandbox_folder={tmp_path}/sandboxes")
        config = cluster.write("agent.yaml", f"ces: [{{scratch: {tmp_path}/scratch}}]")
        cluster.start_agent("--config", config, trust=None)
        cluster.await_state(cluster.submit('Executable = "/bin/true";'), "Outputready")
        (file,) = until(lambda: list(tmp_path.glob("agent-here/*/*/pilot.json")), "the pilot's settings")
        told = json.loads(file.read_text())
        private = [disk, config, cluster.state, cluster.home / ".config/dirac-wms"]
        private += [tmp_path / name for name in ("sandboxes", "scratch", "agent-here")]
        assert set(map(str, private)) <= set(told["isolation"]["hide"])
        assert told["trusted_owners"] == [cluster.client.session.call("whoAmI")["owner"]]
