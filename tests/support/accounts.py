"""Unix accounts for a pilot and its users, with the sudoers rule that docs/sites/isolation.md gives.

with mapped_accounts("gridtest") as accounts:
    settings = {"isolation": {"method": "sudo", "account_map": str(accounts.map_file)}}
"""

import contextlib
import fcntl
import os
import pwd
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.needs import missing, program

HOW = "run scripts/install-isolation as root"
PILOT = "wmstest-pilot"
MAPPED = {"ana": "wmstest-ana", "bob": "wmstest-bob"}
# It exists, but the rule doesn't name it.
UNRULED = "wmstest-eve"
_PREFIX = Path(os.environ.get("APPTAINER_PREFIX", "/opt/dirac-wms-test/apptainer"))


@dataclass
class Accounts:
    pilot: str
    folder: Path  # any account can reach it

    @property
    def map_file(self):
        return self.folder / "account-map"

    def new_folder(self, owner=None, mode=0o755):
        path = Path(tempfile.mkdtemp(dir=self.folder))
        path.chmod(mode)
        shutil.chown(path, owner or self.pilot)
        return path

    def become_pilot(self):
        """Arguments for Popen."""
        entry = pwd.getpwnam(self.pilot)
        return {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}


def installed(name):
    """Apptainer, or the Python 3.9 that any account can run."""
    path = _PREFIX / "bin" / name
    return str(path) if path.exists() else missing(name, HOW)


@contextlib.contextmanager
def mapped_accounts(pilot=PILOT):
    """Lets `pilot` run /bin/sh as each MAPPED account. The accounts stay, locked; the rule goes."""
    if os.geteuid():
        missing("A test account", "run the tests as root")
    program("sudo", HOW)
    with open(Path(tempfile.gettempdir(), "dirac-wms-test-accounts.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in (pilot, UNRULED, *MAPPED.values()):
            try:
                pwd.getpwnam(name)
            except KeyError:
                how = ["--system", "--user-group", "--no-create-home", "--shell", "/usr/sbin/nologin"]
                subprocess.run([program("useradd", HOW), *how, name], check=True)
    accounts = Accounts(pilot, Path(tempfile.mkdtemp(prefix="wms-", dir="/tmp")))
    rule = Path("/etc/sudoers.d", f"dirac-wms-test-{accounts.folder.name}")
    try:
        accounts.folder.chmod(0o755)
        accounts.map_file.write_text("".join(f"{owner} {name}\n" for owner, name in MAPPED.items()))
        # sudo skips a name with a dot, so it never reads half a rule.
        part = rule.with_suffix(".part")
        part.write_text(f"{pilot} ALL=({', '.join(MAPPED.values())}) NOPASSWD: /bin/sh\n")
        part.chmod(0o440)
        part.rename(rule)
        yield accounts
    finally:
        rule.unlink(missing_ok=True)
        shutil.rmtree(accounts.folder)
