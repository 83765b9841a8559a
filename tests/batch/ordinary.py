"""Runs the agent as an account that isn't root."""

import contextlib
import json
import os
import pwd
import subprocess
import sys
import tempfile
from pathlib import Path

import cachetools
import defusedxml
import ifaddr
import msgspec
import pytest
import yaml

import dirac_wms
from tests.support.batch import PYTHON
from tests.support.cluster import copy_code

AGENT_USER = "gridagent"


class Login:
    """An account with the program in a new home, and an agent's token for the site `north`."""

    def __init__(self, cluster, system, user):
        tag = subprocess.check_output(
            [PYTHON, "-Ic", "import sys; print(sys.implementation.cache_tag)"], text=True
        )
        if tag.strip() != sys.implementation.cache_tag:
            pytest.skip(f"{PYTHON} is another version than the one that runs the tests")
        self.cluster, self.account = cluster, pwd.getpwnam(user)
        # It may be unable to read this Python and its packages, so it gets copies.
        self.home = Path(tempfile.mkdtemp(prefix="home-", dir=system.folder))
        for package in (cachetools, dirac_wms, defusedxml, ifaddr, msgspec, yaml):
            copy_code(Path(package.__file__).parent, self.home / package.__name__)
        self.spool = Path(tempfile.mkdtemp(prefix="spool-", dir=system.folder))
        self.spool.chmod(0o711)
        system.run("chown", "-R", user, self.home, self.spool)
        token = cluster.cli("token", "create", "north", "--role", "agent", "--site", "north").stdout.strip()
        login = {name: value for name, value in cluster.env.items() if name.startswith("DIRAC_WMS_")}
        own = {"DIRAC_WMS_TOKEN": token, "HOME": str(self.home), "TMPDIR": str(self.home)}
        self._variables = {"PATH": os.defpath, **system.environment, **login, **own}

    def config(self, *ces):
        (self.home / "agent.yaml").write_text(json.dumps({"site": "north", "ces": ces}))
        return "--config", self.home / "agent.yaml"

    @contextlib.contextmanager
    def running(self, *words):
        ids = {"user": self.account.pw_uid, "group": self.account.pw_gid, "extra_groups": []}
        words = [PYTHON, "-m", "dirac_wms", *words]
        with subprocess.Popen(words, env=self._variables, cwd=self.home, **ids) as process:
            try:
                yield process
            finally:
                process.terminate()


@contextlib.contextmanager
def sudo_rule(system):
    """The manual's rule, which lets AGENT_USER run commands as the system's user and as nobody else."""
    if subprocess.run(["id", AGENT_USER], capture_output=True).returncode:
        system.run("/usr/sbin/useradd", "--no-create-home", AGENT_USER)
    rule = Path("/etc/sudoers.d", f"dirac-wms-test-{system.folder.name}")
    rule.write_text(f"{AGENT_USER} ALL=({system.user}) NOPASSWD: /bin/sh\n")
    rule.chmod(0o440)
    try:
        yield
    finally:
        rule.unlink()
