"""A job's steps, its tar files and a long command line work under another account and in a sandbox."""

import tarfile

import pytest

from tests.isolation.test_containers import image  # noqa: F401
from tests.pilot.payload.test_steps import step
from tests.support.accounts import installed

pytestmark = pytest.mark.server


def test_steps_run_where_the_executable_does(worker, tmp_path):
    (tmp_path / "packed").write_text("#!/bin/sh\nid -un\n")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "packed", "bin/packed")
    confined = f"! cat {worker.settings_file} 2>/dev/null"
    steps = [
        step("Prologue", f"{confined} && touch bin/new && echo $USER $LOGNAME"),
        step("ValidationCommand", f"{confined} && [ -s stdout ] && exit 4"),
    ]
    inputs = [worker.server.archive(tmp_path / "a.tar")]
    report = worker.run({"executable": "bin/packed"}, steps=steps, inputs=inputs, unpack=["a.tar"])
    assert report["message"] == "The ValidationCommand /bin/sh exited with code 4"
    assert worker.errors(report).split() == worker.server.file(report).decode().split() * 2


def test_a_long_line_and_a_variable_in_the_executable(worker):
    line = "word " * 40_000 + "| wc -w"
    assert (
        worker.says({"executable": "$BIN/echo"}, shell_arguments=line, environment={"BIN": "/bin"})
        == "40000\n"
    )


def test_steps_run_in_the_jobs_image(start, image):  # noqa: F811
    worker = start("bubblewrap", isolation={"apptainer": installed("apptainer"), "bind": [str(image.parent)]})
    steps = [{**step("Prologue", ""), "executable": "greet"}, step("ValidationCommand", "exit 5")]
    report = worker.run("true", steps=steps, container=str(image))
    assert report["message"] == "The ValidationCommand /bin/sh exited with code 5"
    assert worker.errors(report) == "hello from the image\n"
