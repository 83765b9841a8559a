"""The form refuses what the command line does, already when it checks."""

import pytest

from tests.portal.test_submit import send


@pytest.mark.parametrize(
    ("more", "script", "part"),
    [("OutputSandbx = h;", b"", "did you mean OutputSandbox?"), ("", b"#SBATCH -a 1-3", "Parameters = 3;")],
)
def test_the_form_refuses(ana, more, script, part):
    page = send(ana, ana.get("/submit"), "check", f"Executable = run.sh; {more}", {"run.sh": script})
    assert page.status == 400 and part in page.messages[0]
