"""Logs under another account and in a sandbox."""

import pytest

from dirac_wms.wire.early_reads import READ_TOO_EARLY
from tests.pilot.host.test_filters import CUT_SHORT, FORGOTTEN, IMPATIENT, STUCK, UNFINISHED
from tests.pilot.payload.test_logs import REOPENED, REOPENING, bash, logs
from tests.pilot.scripted import altered

pytestmark = pytest.mark.server


def test_opening_a_stream_again_loses_nothing(worker):
    assert logs(worker.server, worker.run(REOPENING)) == REOPENED


def test_a_payload_reads_and_edits_its_own_log(worker):
    assert worker.says("echo old; sed -i s/old/new/ std.out") == "new\n"
    report = worker.run("n=std; echo one; cp $n.out x; cat x")
    if report["outcome"] == "succeeded":
        assert worker.server.file(report) == b"one\none\n"
    else:
        assert report["message"].startswith(READ_TOO_EARLY["stdout"])


def test_a_log_that_is_overwritten_as_a_device_fails_the_job(worker):
    report = worker.run("d=/dev; echo 1; echo 2 >$d/stdout; ls std.out")
    assert (report["outcome"], report["message"][:28]) == ("failed", "A program opened /dev/stdout")


def test_an_input_with_a_logs_name_keeps_its_content(worker, tmp_path):
    (tmp_path / "std.out").write_text("#!/bin/sh\necho from before\n")
    (tmp_path / "std.out").chmod(0o755)
    assert worker.says("echo mine; ./std.out", inputs=[worker.server.archive(tmp_path / "std.out")]) == (
        "mine\nfrom before\n"
    )


def test_filters_finish(worker):
    assert worker.says(bash("exec > >(sleep 0.3; tac); seq 3")) == "3\n2\n1\n"


def test_an_output_that_a_leftover_is_writing_fails_its_job(worker):
    report = worker.run(bash(FORGOTTEN, outputs=["plots"]))
    assert (report["outcome"], report["message"][: len(CUT_SHORT)]) == ("failed", CUT_SHORT)


@pytest.mark.parametrize("method", ["sudo", "namespaces"])
def test_a_filter_that_never_ends_fails_its_job(accounts, start, method):
    zipapp = altered(accounts.folder / "pilot.pyz", accounts.new_folder(), IMPATIENT)
    report = start(method, zipapp=zipapp).run(bash(STUCK["unread input"]))
    assert (report["outcome"], report["message"][: len(UNFINISHED)]) == ("failed", UNFINISHED)
