import datetime
import json
import sys
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dirac_wms import jdl
from dirac_wms.client import Client
from dirac_wms.client.jdl_writer import DIALECT, placeholder, write_jdl
from dirac_wms.client.local_process import private_server
from dirac_wms.client.transfer.submission import submit_text
from dirac_wms.core.errors import BadInput

PIECES = [
    *"%%%jsn()\"'\\\n\r\t $`*;,{}[]#=/\x01\x7f\x85\u00a0\u2028\u201c\u201d\ufeff\u200bé😀",
    *(
        "%j",
        "%s",
        "%n",
        "%(x)s",
        "%(NbEvents)s",
        "%%",
        "$1",
        "$HOME",
        "_PARAM_",
        "#alien",
        "\\101",
        "//",
        "/*",
    ),
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(
    st.characters(codec="utf-8", exclude_characters="\0"), max_size=8
)
KINDS = [
    {},
    {"Parameters": 2},
    {"Parameters.x": ["a", "b"]},
    {"Splittable": True, "NbEvents": 4, "EventsPerJob": 2},
    {"TTL": 60, "JobTag": "alien's"},
]


def read(**attributes):
    return jdl.parse(write_jdl({"Executable": "x", **attributes}), dialect=DIALECT)


@settings(max_examples=400)
@given(st.lists(TEXTS, max_size=4), TEXTS, st.sampled_from(KINDS))
@example(["", "", "a b"], "#alien%j#", KINDS[1])
def test_text_stays_text(words, text, kind):
    description = read(Arguments=words, Environment={"A": text}, Mine=text, **kind)
    payload = description.payload(0, 77)
    assert (list(payload.arguments), payload.shell_arguments) == (words, "")
    assert payload.environment == (("A", text),)
    assert description.attributes(0)["Mine"] == text
    assert not description.needs_args


@given(TEXTS.filter(lambda text: not text.endswith("%") and "#alien" not in text), TEXTS, TEXTS)
def test_placeholders_are_filled_between_any_texts(before, value, after):
    word = f"{before}{placeholder('x')}{after}"
    description = read(Arguments=[word, placeholder("job_id")], **{"Parameters.X": ["", value]})
    assert description.payload(1, 77).arguments == (before + value + after, "77")


@given(st.lists(TEXTS, min_size=2, max_size=3), TEXTS)
def test_a_merge_keeps_its_text(words, text):
    description = read(
        Parameters=2, MergeExecutable="m", MergeArguments=words, Environment={"A": text, "B": placeholder()}
    )
    payload = description.merge_payload(77)
    assert (list(payload.arguments), payload.environment) == (words, (("A", text),))


def test_values_of_other_types():
    description = read(
        Arguments=[-1, 1e-5, True, Path("a b"), *range(2)],
        WallTime=datetime.timedelta(minutes=2),
        Site={"b", "a"},
        Memory=None,
        Weight=-2.5,
        Requirements='other.Site == "%j" && Weight < 0',
    )
    assert description.payload(0, 1).arguments == ("-1", "1e-05", "true", "a b", "0", "1")
    needs = description.needs(0)
    assert (needs.wall_seconds, needs.sites, needs.memory_mb) == (120, ("a", "b"), 0)
    assert '"%j"' in needs.requirements


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"Arguments": ["a\0b"]}, "Arguments: .* holds a NUL"),
        ({"Arguments": ["\udc80"]}, "lone surrogate"),
        ({"Arguments": b"x"}, "type bytes"),
        ({"Arguments": [None]}, "type NoneType"),
        ({"Weight": float("nan")}, "not a number"),
        ({"Environment": {"A=B": "c"}}, "name of a variable"),
        ({"a\nb": 1}, "name of an attribute"),
        ({"Arguments": placeholder("index")}, r"nothing fills placeholder\('index'\)"),
        ({"Arguments": placeholder("sead"), "Parameters.seed": 2}, "did you mean 'seed'"),
        ({"Arguments": "%" + placeholder("job_id")}, "% just before"),
        ({"Arguments": "#alienfilename#", "FilesPerJob": 1}, "no way to keep"),
    ],
)
def test_what_cannot_be_written_is_refused(attributes, message):
    with pytest.raises(BadInput, match=message):
        write_jdl(attributes)


@pytest.mark.e2e
def test_a_real_payload_sees_the_text(tmp_path):
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['A']]))"
    (tmp_path / "show.py").write_text(script)
    with private_server(None, 2) as login, Client.from_login(login) as client:

        @settings(max_examples=8)
        @given(st.lists(TEXTS, min_size=5, max_size=20), TEXTS, st.sampled_from(KINDS[::2]))
        @example(["", *PIECES, ""], "".join(PIECES), KINDS[2])
        def check(words, text, kind):
            attributes = {"Executable": sys.executable, "Arguments": ["-S", "show.py", *words], **kind}
            attributes |= {"InputSandbox": "show.py", "Environment": {"A": text}}
            job = submit_text(client.session, write_jdl(attributes), tmp_path, dialect=DIALECT)["JobID"]
            client.wait(job)
            ran = client.jobs(parent=job)[0]["JobID"] if "Parameters.x" in kind else job
            assert json.loads(client.log(ran)) == [words, text]

        check()
        with pytest.raises(BadInput, match=f"'gone', which is not in {tmp_path}"):
            submit_text(client.session, 'Executable = "x"; InputSandbox = "gone";', tmp_path)
