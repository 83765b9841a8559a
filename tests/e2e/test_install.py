"""The package as others get it. These tests fetch its dependencies from the package index."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.needs import ROOT, program

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(900)]

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]


def run(*command, code=0, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == code, result.stdout + result.stderr
    return result


@pytest.fixture
def checkout(tmp_path):
    """The working tree, without what building and testing have left in it."""
    litter = shutil.ignore_patterns(".*_cache", ".git", ".hypothesis", ".venv", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "a checkout", ignore=litter, symlinks=True)
    shutil.rmtree(tmp_path / "a checkout/build", ignore_errors=True)
    return tmp_path / "a checkout"


def wheel(checkout):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", checkout / "dist", checkout)
    (built,) = (checkout / "dist").glob("*.whl")
    return built


def git_url(checkout):
    git = [program("git", "apt-get install git"), "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Test"]):
        run(*git, *words, cwd=checkout)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_package_runs_a_job(checkout, cluster, tmp_path, source):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(*PIP, "--python", venv / "bin/python", "install", "--no-compile", source(checkout))
    shutil.rmtree(checkout)
    (packages,) = venv.glob("lib/*/site-packages")
    assert not any((packages / name).exists() for name in ("agents", "services", "tests"))
    assert (packages / "dirac_wms/py.typed").exists()

    cluster.write("job.jdl", 'Executable = "/bin/echo"; Arguments = "installed";')
    cluster.env.pop("PYTHONPATH", None)
    run(venv / "bin/dirac-wms", "run", "job.jdl", cwd=cluster.work, env=cluster.env)
    assert (cluster.work / "1/std.out").read_text() == "installed\n"
    shutil.rmtree(venv)


def test_the_demo_sets_itself_up_once_and_estimates_pi(checkout, tmp_path):
    env = {**os.environ, "PYTHON": sys.executable, "PIP_COMPILE": "false"}
    first, second = (run(checkout / "scripts/demo", cwd=tmp_path, env=env) for _ in range(2))
    assert "100% Outputready" in first.stdout and "pi = 3.14" in first.stdout
    assert "Installing" in first.stderr and "Installing" not in second.stderr
    shutil.rmtree(checkout / ".venv")


@pytest.mark.parametrize(
    ("python", "advice"),
    [
        ('[ "$1" = --version ] && echo Python 3.6.8', "Python 3.11 or newer is needed"),
        ('case "$*" in *version_info*) ;; *) exit 1;; esac', "python3-venv"),
    ],
    ids=["old", "no ensurepip"],
)
def test_the_scripts_say_what_is_wrong_with_a_python(checkout, cluster, python, advice):
    env = {**os.environ, "PYTHON": str(cluster.write("python3", f"#!/bin/sh\n{python}\n"))}
    for script in ("demo", "test"):
        assert advice in run(checkout / "scripts" / script, env=env, code=2).stderr
