"""docs/users/python.md says what the code has, its examples run, and a user's program passes mypy."""

import importlib
import inspect
import os
import re
import subprocess
import sys
from typing import is_typeddict

import pytest

import dirac_wms
import dirac_wms.client
from dirac_wms.client.keywords import Keywords, Resources
from tests.support.needs import ROOT, missing

PAGE = (ROOT / "docs/users/python.md").read_text()
PROGRAM = "".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S))
PUBLIC = {name: getattr(dirac_wms, name) for name in dirac_wms.client.__all__}


def rows(heading):
    """The cells of each row of every table whose first column has this heading."""
    tables = re.findall(rf"^\| {re.escape(heading)} \|.*\n\|-.*\n((?:\|.*\n)+)", PAGE, re.M)
    return [row.strip("| ").split(" | ") for table in tables for row in table.splitlines()]


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def signature(function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    if Keywords.__annotations__.keys() <= {p.name for p in parameters}:
        parameters = [p for p in parameters if p.name not in Keywords.__annotations__]
        parameters.append(inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD))
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_reference_has_every_function_and_method_as_it_is():
    expected = []
    for name, value in PUBLIC.items():
        if is_typeddict(value) or (inspect.isclass(value) and issubclass(value, Exception)):
            continue
        if name not in ("JobHandle", "Listener"):
            expected.append(name + signature(value))
        for member in (member for member in dir(value) if not member.startswith("_")):
            found = getattr(value, member)
            expected.append(f"{name}.{member}{signature(found) if callable(found) else ''}")
    assert sorted(entry for row in rows("Name") for entry in quoted(row[0])) == sorted(expected)


def test_the_reference_has_every_keyword_record_and_error():
    keywords = {row[0]: quoted(row[1]) for row in rows("For")}
    assert sorted(sum(keywords.values(), [])) == sorted(Keywords.__annotations__)  # noqa: RUF017
    assert [set(names) for use, names in keywords.items() if "modify" in use] == [
        {*Resources.__annotations__}
    ]
    records = {name: list(value.__annotations__) for name, value in PUBLIC.items() if is_typeddict(value)}
    assert {quoted(name)[0]: fields.split(", ") for name, fields in rows("Record")} == records
    errors = {
        name for name, value in PUBLIC.items() if issubclass(type(value), type) and hasattr(value, "code")
    }
    assert {name for row in rows("Error") for name in quoted("".join(row)) if name[0].isupper()} == errors
    modules = rows("`dirac_wms.client.`")
    assert modules
    for module, names, _ in modules:
        assert {name.partition("(")[0] for name in quoted(names)} <= set(
            dir(importlib.import_module(f"dirac_wms.client.{quoted(module)[0]}"))
        )


def python(*words, folder):
    env = os.environ | {"PYTHONPATH": str(ROOT), "MYPYPATH": str(ROOT)}
    return subprocess.run([sys.executable, *words], cwd=folder, env=env, capture_output=True, text=True)


def test_names_are_loaded_when_they_are_used(tmp_path):
    program = """
import sys, dirac_wms
assert [name for name in sys.modules if name.startswith("dirac_wms.")] == []
from dirac_wms import *
assert Job is dirac_wms.client.Job and "local_server" in dir(dirac_wms) and not hasattr(dirac_wms, "Nothing")
assert not {"twisted", "sqlalchemy", "classad2"} & set(sys.modules)
"""
    assert python("-c", program, folder=tmp_path).stderr == ""
    assert all(getattr(dirac_wms.client, name) is value for name, value in PUBLIC.items())


@pytest.mark.e2e
def test_the_guide_prints_what_its_comments_say(tmp_path):
    result = python("-W", "error", "-c", PROGRAM, folder=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    printed, shown = iter(result.stdout.splitlines()), re.findall(r"^ *print\(.* # (.*)", PROGRAM, re.M)
    assert len(shown) == PROGRAM.count("print(")
    for text in shown:
        assert any(line.startswith(text) for line in printed), f"nothing printed {text!r}"


@pytest.mark.e2e
def test_the_example_runs(tmp_path):
    result = python(ROOT / "docs/examples/scan.py", folder=tmp_path)
    assert re.search(r"pi = 3\.14\d\d, from 8 of 8 seeds\n\Z", result.stdout), result.stderr


_MISTAKES = """
import dirac_wms as wms
from dirac_wms.client import Client, Job, JobHandle, JobRecord
handle: JobHandle = Client().submit(Job(executable="x"))
record: JobRecord = Client().submit("a.jdl")
wms.Job(executable="x", memroy=1)  # wrong
wms.Job(executable="x", parameters=3)  # wrong
handle.modify(executable="y")  # wrong
text: str = handle.wait().read("a")  # wrong
wms.Jbo  # wrong
"""


@pytest.mark.e2e
def test_mypy_accepts_the_examples_and_finds_mistakes(tmp_path):
    if not importlib.util.find_spec("mypy"):
        missing("mypy", "pip install -e '.[lint]'")
    (tmp_path / "guide.py").write_text(PROGRAM)
    (tmp_path / "mistakes.py").write_text(_MISTAKES)
    files = ("guide.py", "mistakes.py", ROOT / "docs/examples/scan.py")
    report = python("-m", "mypy", "--strict", *files, folder=tmp_path).stdout
    wrong = {
        f"mistakes.py:{n}" for n, line in enumerate(_MISTAKES.splitlines(), 1) if line.endswith("# wrong")
    }
    assert set(re.findall(r"^(\S+): error", report, re.M)) == wrong, report
