"""A CE's `setup` under real shells, and with the real `module` command."""

import subprocess
from pathlib import Path

import pytest

from dirac_wms.agents.batch.setup_script import before_the_job
from tests.support.needs import missing, program

# As ROOT's and conda's do, it lets commands fail on its way.
SOURCED = """false
grep -q nothing /dev/null
helper() { false; true; }
helper
FOUND=yes
"""


@pytest.fixture(params=["dash", "bash", "bash --posix", "zsh"])
def run(request, tmp_path):
    program(request.param.split()[0], "install it")
    (tmp_path / "good.sh").write_text(SOURCED)
    (tmp_path / "bad.sh").write_text("echo no licence >&2; return 3\n")

    def run(setup):
        # Some adapters put the program in brackets.
        (tmp_path / "job").write_text(f'(\n{before_the_job(setup)}false; echo "ran $FOUND in $PWD"\n)\n')
        done = subprocess.run(
            [*request.param.split(), "job"],
            cwd=tmp_path,
            env={"PATH": "/usr/bin:/bin", "TMPDIR": str(tmp_path), "HOME": str(tmp_path)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert not list(tmp_path.glob("tmp.*"))
        return done.returncode, done.stdout.splitlines()

    return run


@pytest.mark.parametrize(
    "setup",
    [
        ". ./good.sh",
        "if [ -f good.sh ]; then\n  . ./good.sh\nfi\n[ -f absent ] && . ./absent",
        ". ./bad.sh || . ./good.sh; cd /",
        "cd . && . ./good.sh\nls absent || true",
        "set -eu; FOUND=$(cat <<'END'\nyes\nEND\n) # it's a comment",
    ],
)
def test_a_sound_set_up_leads_to_the_job(run, setup, tmp_path):
    code, lines = run(setup)
    assert (code, lines[-1]) == (0, f"ran yes in {tmp_path}")


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ("modulo load root/6\nA=1\ntrue", "not found"),
        (". ./good.sh; . ./bad.sh; true", "code 3: no licence"),
        ("if true; then\n  ls absent\n  true\nfi", "No such file"),
        (". ./bad.sh && . ./good.sh\ntrue", "code 3: no licence"),
        (". ./absent\ntrue", "absent"),
        ("echo closed today; exit 0", "code 0: closed today"),
        ("test -d /absent\ntrue", "code 1: it printed nothing"),
        ("if true; then", "code"),
        ("echo 'ModuleCmd_Load.c(213):ERROR:105: Unable to locate a modulefile' >&2", "Unable to locate"),
    ],
)
def test_any_line_that_fails_ends_the_job_in_its_own_words(run, setup, words):
    code, lines = run(setup)
    assert code and lines[-1].startswith("The CE's setup failed") and words in lines[-1]
    assert sum(line.startswith(("ran", "The CE's")) for line in lines) == 1


def test_a_sourced_script_is_not_given_its_own_name_as_an_argument(run, tmp_path):
    # conda's `activate` would take it for the name of an environment.
    (tmp_path / "activate").write_text("FOUND=${1-base}\n")
    assert run(". ./activate") == (0, [f"ran base in {tmp_path}"])
    assert run(". ./activate root") == (0, [f"ran root in {tmp_path}"])


def test_the_real_module_command(run, tmp_path):
    if not (start := Path("/usr/share/modules/init/sh")).exists():
        missing("Environment Modules", "run scripts/install-shells")
    (tmp_path / "modules/tool").mkdir(parents=True)
    (tmp_path / "modules/tool/1").write_text("#%Module\nsetenv FOUND yes\n")
    before = f". {start}\nmodule use {tmp_path}/modules\n"
    assert run(f"{before}module load tool/1") == (0, [f"ran yes in {tmp_path}"])
    code, lines = run(f"{before}module load root/6\nmodule load tool/1\ntrue")
    assert code and "setup failed" in lines[-1] and "root/6" in lines[-1]
