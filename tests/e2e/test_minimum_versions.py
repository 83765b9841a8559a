"""dirac-wms works on the oldest libraries that setup.cfg allows."""

import configparser
import json
import os
import re
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.support import cluster as clusters
from tests.support.issuer import Issuer
from tests.support.needs import ROOT, missing

PREFIX = Path(os.environ.get("MINIMUMS_PREFIX", "/opt/dirac-wms-test/minimums"))
IMPORT_ALL = """
import importlib, pkgutil, dirac_wms
for module in pkgutil.walk_packages(dirac_wms.__path__, "dirac_wms."):
    if not module.name.endswith(("__main__", ".env")):
        importlib.import_module(module.name)
"""


@pytest.fixture
def oldest(cluster, monkeypatch):
    """Every command of this cluster runs on those libraries."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    wanted = re.findall(r"(\S+)>=([^,;\s]+)", setup["options"]["install_requires"])
    pins = (PREFIX / "pins").read_text() if (PREFIX / "pins").exists() else ""
    if not set(wanted) <= set(re.findall(r"(\S+)==([^;\s]+)", pins)):
        missing("A Python with the minimum versions", "run scripts/install-minimums")
    monkeypatch.setattr(clusters, "COMMAND", [str(PREFIX / "bin/python"), "-m", "dirac_wms"])
    cluster.env["PYTHONPATH"] = str(ROOT)
    return cluster


def test_every_module_imports(oldest):
    subprocess.run([PREFIX / "bin/python", "-c", IMPORT_ALL], env=oldest.env, cwd=oldest.work, check=True)


def test_a_user_signs_on_and_a_campaign_is_merged(oldest):
    with Issuer() as issuer:
        oldest.start_server(clusters.setting("issuers", [issuer.settings()]))
        oldest.start_agent()
        ana = {"DIRAC_WMS_TOKEN": issuer.token()}
        oldest.cli("data", "put", oldest.write("in.txt", "a\n"), "/guests/in.txt", env=ana)
        attributes = 'InputData = "/guests/in.txt"; OutputSandbox = "o.txt"; Parameters = 2; Merge = true;'
        job = oldest.submit(oldest.script_job("cat in.txt > o.txt", attributes), env=ana)
    oldest.cli("wait", job)
    assert oldest.output(job, "o.txt") == "a\na\n"
    assert "ana@iam" in oldest.cli("accounting", "--by", "owner").stdout

    def get(route):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        headers = {"Authorization": f"Bearer {oldest.endpoint.token}"}
        with opener.open(urllib.request.Request(oldest.endpoint.url + route, headers=headers)) as reply:
            return reply.read().decode()

    assert "submitJob" in json.dumps(json.loads(get("/api/v1/openapi.json"))["paths"])
    assert "# TYPE" in get("/metrics")
    assert "<html" in get("/sign-in")
