"""A kubeconfig lets its reader start Pods and read pilots' tokens, so no confined job may see one."""

import json

import pytest

from dirac_wms.agents.main import load_settings
from dirac_wms.pilot.common.confinement import SANDBOX_METHODS

pytestmark = pytest.mark.server

SECRET = ("option1", "option2", "agents1", "agents2", "pilots1", "pilots2")


@pytest.mark.parametrize("method", SANDBOX_METHODS)
def test_each_file_that_a_ce_the_agent_or_the_pilot_names_is_hidden(method, start, accounts, monkeypatch):
    """They are readable by all, in a folder that the site shows. The pilot is another CE's."""
    folder = accounts.new_folder(mode=0o755)
    for name in ("public", *SECRET):
        (folder / name).write_text(f"{name}\n")
        (folder / name).chmod(0o644)
    monkeypatch.setenv("KUBECONFIG", f"{folder}/agents1::{folder}/agents2:/dev/null")
    ces = [{"type": "slurm"}, {"type": "kubernetes", "options": {"kubeconfig": f"{folder}/option1:option2"}}]
    monkeypatch.chdir(folder)
    hide = load_settings(None, [f"ces={json.dumps(ces)}"], None, None, None).ces[0].isolation.hide
    worker = start(
        method,
        isolation={"bind": [str(folder)], "hide": hide},
        environment={"KUBECONFIG": f"{folder}/pilots1:{folder}/pilots2:/dev/null"},
    )
    script = f"cd {folder}; cat public {' '.join(SECRET)}; echo >/dev/null"
    assert worker.says(script).split() == ["public"]
    assert worker.says(script, isolate=False).split() == ["public", *SECRET]
