"""The README's quick start, typed by an account that isn't root."""

import contextlib
import os
import pwd
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

import dirac_wms
from dirac_wms.client import Client
from tests.support.batch import PYTHON
from tests.support.cluster import PATIENCE_SECONDS, copy_code, until


class QuickStart:
    """The home, the installation and the server's state lie apart, in folders that any account can enter."""

    def __init__(self, folder, user, environment):
        entry = pwd.getpwnam(user)
        self._ids = {"user": entry.pw_uid, "group": entry.pw_gid, "extra_groups": []}
        self.folder, self.home, self.project = folder, folder / "home", folder / "project"
        self._variables = {"PATH": os.defpath, "HOME": str(self.home), **environment}
        self._python = folder / "venv/bin/python"
        self.home.mkdir()
        self.project.mkdir()
        self.package = self._install()
        subprocess.run(["chown", "-hR", user, self.home, self.project, folder / "venv"], check=True)

    def _install(self):
        words = [PYTHON, "-Ic", "import sys; print(sys.implementation.cache_tag)"]
        if subprocess.check_output(words, text=True).strip() != sys.implementation.cache_tag:
            pytest.skip(f"{PYTHON} is another version than the one that runs the tests")
        subprocess.run([PYTHON, "-m", "venv", "--without-pip", self.folder / "venv"], check=True)
        (packages,) = self.folder.glob("venv/lib/*/site-packages")
        libraries = sysconfig.get_path("purelib")
        if subprocess.run(["test", "-r", libraries], **self._ids).returncode:
            libraries = copy_code(libraries, self.folder / "libraries")
        (packages / "libraries.pth").write_text(f"{libraries}\n")
        return copy_code(Path(dirac_wms.__file__).parent, packages / "dirac_wms")

    def _options(self, words):
        words = [self._python, "-m", "dirac_wms", *map(str, words)]
        return {"args": words, "env": self._variables, "cwd": self.project, "umask": 0o022, **self._ids}

    def run(self, *words, stdin="", code=0):
        options = self._options(words)
        done = subprocess.run(
            **options, input=stdin, capture_output=True, text=True, timeout=PATIENCE_SECONDS
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr * bool(code)

    @contextlib.contextmanager
    def running(self, *words):
        with subprocess.Popen(**self._options(words), stdin=subprocess.DEVNULL) as process:
            try:
                yield process
            finally:
                process.terminate()

    def write(self, path, text, mode=0o644):
        path.write_text(text)
        path.chmod(mode)
        os.chown(path, self._ids["user"], self._ids["group"])
        return path


@contextlib.contextmanager
def quick_start(user, environment=()):
    """With a server, and a client each for its operator, `ana` and `bob`."""
    # Not under /tmp, which no sandbox shows anyway.
    with tempfile.TemporaryDirectory(prefix="wms-", dir="/srv") as name, contextlib.ExitStack() as stack:
        os.chmod(name, 0o755)
        made = QuickStart(Path(name), user, dict(environment))
        made.server = stack.enter_context(
            made.running("serve", "--state", "state", "--listen", "127.0.0.1:0")
        )
        until(lambda: (made.project / "state/url").exists() or made.server.poll(), "the server to listen")
        login = (made.project / "state/operator.login").read_text()
        made.run("login", stdin=login)
        logins = [login, *(made.run("token", "create", owner, "--login") for owner in ("ana", "bob"))]
        made.operator, made.ana, made.bob = (stack.enter_context(Client.from_login(each)) for each in logins)
        yield made
