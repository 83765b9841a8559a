"""What the built-in merge writes, as each format's own reader sees it."""

import csv
import gzip
import io
import json

import pytest

from dirac_wms.pilot.merge import NotMergeable, formats

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def merged(tmp_path):
    def merge(name, *contents):
        paths = [tmp_path / str(number) for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        formats.merge(name, list(map(str, paths)), str(tmp_path / "merged"))
        return (tmp_path / "merged").read_bytes()

    return merge


def rows(data, delimiter=","):
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=delimiter))


@pytest.mark.parametrize("name", ["n.txt", "n", "N.TXT", "n.dat", "run.1", ".n", "m_1.5TeV"])
def test_lines_are_joined_whole(merged, name):
    assert merged(name, b"25", b"", b"25\n", b"25") == b"25\n25\n25\n"


def test_lines_keep_their_encoding_and_only_the_first_mark(merged):
    assert merged("a.txt", b"caf\xe9\r\n", b"th\xe9") == b"caf\xe9\r\nth\xe9\n"
    assert merged("a.txt", BOM + b"1\n", BOM, BOM + b"2") == BOM + b"1\n2\n"
    assert merged("a.log", b"[INFO] a\n[INFO] b", b"[1,\nc") == b"[INFO] a\n[INFO] b\n[1,\nc\n"


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([b"3,4", b"1,2"], b"3,4\n1,2\n"),
        ([b"1,2\n3,4\n", b"1,2\n5,6\n"], b"1,2\n3,4\n1,2\n5,6\n"),
        ([b"1e3,-.5,nan\n"] * 2, b"1e3,-.5,nan\n" * 2),
        ([b"1,5;2,5\n3;4\n"] * 2, b"1,5;2,5\n3;4\n" * 2),
        ([b"a,b\n1,2", b"", b"a,b\n", b"a,b\n3,4\n"], b"a,b\n1,2\n3,4\n"),
        ([b"a,b", b"a,b\n3,4\n"], b"a,b\n3,4\n"),
        ([b"a,b\n"] * 2, b"a,b\n"),
        ([b"pt\n1\n", b"pt\n1\n"], b"pt\n1\n1\n"),
        ([b"a,b\nx,y\n", b"a,b\nx,y\n"], b"a,b\nx,y\nx,y\n"),
        ([b"sample,2024\nx,1\n", b"sample,2024\nx,1\n"], b"sample,2024\nx,1\nx,1\n"),
        ([b"run,10,20\n1,2,3\n"] * 2, b"run,10,20\n1,2,3\n1,2,3\n"),
        ([b",0,1\n0,1.0,1.0\n"] * 2, b",0,1\n0,1.0,1.0\n0,1.0,1.0\n"),
        ([b"count,25\n"] * 3, b"count,25\n" * 3),
        ([b"mu,1\nel,2\n", b"el,3\n"], b"mu,1\nel,2\nel,3\n"),
        ([BOM + b"a;b\r\n1;2", BOM + b"a;b\r\n3;4\r\n"], BOM + b"a;b\r\n1;2\r\n3;4\r\n"),
        ([b"\na,b\n1,2\n", b"\na,b\n3,4\n"], b"\na,b\n1,2\n3,4\n"),
        ([b"Results,\n\na,b\n1,2\n", b"Results,\n\na,b\n3,4\n"], b"Results,\n\na,b\n1,2\n3,4\n"),
        ([b"sep=;\na;b\n1;2\n", b"sep=;\na;b\n3;4\n"], b"sep=;\na;b\n1;2\n3;4\n"),
        ([b"# a,b\nmu,1\nel,2\n"] * 2, b"# a,b\nmu,1\nel,2\nmu,1\nel,2\n"),
        (
            [b"# v1\n# seed 1\na,b\n1,2\n", b"# v1\n# seed 2\na,b\n3,4\n"],
            b"# v1\n# seed 1\na,b\n1,2\n# seed 2\n3,4\n",
        ),
    ],
)
def test_a_table_keeps_one_header(merged, parts, expected):
    assert merged("t.csv", *parts) == expected


@pytest.mark.parametrize(("name", "delimiter"), [("t.csv", ","), ("t.csv", ";"), ("t.tsv", "\t")])
def test_a_table_equals_what_one_writer_writes(merged, name, delimiter):
    def written(records):
        text = io.StringIO(newline="")
        csv.writer(text, delimiter=delimiter).writerows([["event", "a note"], *records])
        return text.getvalue().encode()

    records = [[str(n), ['a "b", c', "two\nlines", "#1", ""][n % 4]] for n in range(900)]
    whole = merged(name, written(records[:1]), written([]), written(records[1:500]), written(records[500:]))
    assert whole == written(records) and rows(whole, delimiter)[1:] == records


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([b'{"n": 1}', b"", BOM + b'{\n "n": 2\n}\n'], [{"n": 1}, {"n": 2}]),
        ([b"[1, [2]]", b" [ ] ", b"[3]\n"], [1, [2], 3]),
        ([b"[1]", b"2", b'"]"'], [[1], 2, "]"]),
        ([b"[]", b""], []),
    ],
)
def test_json_documents_become_one_list(merged, parts, expected):
    assert json.loads(merged("a.json", *parts)) == expected


def test_json_keeps_its_digits_and_is_known_under_another_name(merged):
    assert b"0.10000000000000000001" in merged("a.json", b"0.10000000000000000001", b"1")
    assert json.loads(merged("result.txt", b'{\n"n": 1\n}', b'{\n"n": 2\n}')) == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson", "a.json", "a.txt"])
def test_json_lines_stay_json_lines(merged, name):
    whole = merged(name, b'{"n": 1}', b'{"n": 2}\n{"n": 3}')
    assert list(map(json.loads, whole.splitlines())) == [{"n": 1}, {"n": 2}, {"n": 3}]


def test_gzipped_text_is_merged_as_its_content(merged):
    def unzipped(name, *parts):
        return gzip.decompress(merged(name, *map(gzip.compress, parts)))

    assert unzipped("n.gz", b"25", b"25") == b"25\n25\n"
    assert rows(unzipped("t.csv.gz", b"a,b\n1,2", b"a,b\n3,4")) == [["a", "b"], ["1", "2"], ["3", "4"]]
    assert json.loads(unzipped("a.json.gz", b"{}", b"{}")) == [{}, {}]


@pytest.mark.parametrize(
    ("name", "parts", "reason"),
    [
        ("e.lhe", [b"<LesHouchesEvents>"] * 2, ".lhe"),
        ("e.xml", [b"<a/>"] * 2, ".xml"),
        ("h.yoda", [b"1\n"] * 2, ".yoda"),
        ("c.yaml", [b"a: 1\n"] * 2, ".yaml"),
        ("e.lhe.gz", [gzip.compress(b"<LesHouchesEvents>")] * 2, ".lhe"),
        ("events", [b"", b'\n<LesHouchesEvents version="3.0">'], "XML"),
        ("out.txt", [b"<a>\n <b/>\n</a>"] * 2, "XML"),
        ("out.dat", [b"\nHepMC::Version 3\n"] * 2, "HepMC"),
        ("out.dat", [b"1\n", b"\x01\x02"], "not plain text"),
        ("out", [b"1\n", b"\xff"], "not plain text"),
        ("t.csv", ["a,b\n".encode("utf-16")] * 2, "not plain text"),
        ("t.csv", [b"a,b\n1,2\n", b"a,c\n1,2\n"], "different headers"),
        ("t.csv", [b"a,b\n1,2\n", b"1,2\n"], "different headers"),
        ("t.csv", [b"Run a\na,b\n1,2\n", b"Run b\na,b\n1,2\n"], "different headers"),
        ("t.csv", [b"a,b\nx,y\n", b"b,a\ny,x\n"], "different orders"),
        ("t.csv", [b"pt,eta\nGeV,rad\n1,2\n"] * 2, "units or data"),
        ("t.csv", [b",10.0,20.0\n0,1,2\n", b",20.0,10.0\n0,2,1\n"], "different orders"),
        ("t.csv", [b"events,100\naccepted,37\n", b"events,100\naccepted,41\n"], "column names or data"),
        ("t.csv", [b"events;2000\nmean;0.5\n"] * 2, "column names or data"),
        ("t.tsv", [b"5\tmu\n7\tel\n", b"5\tmu\n"], "column names or data"),
        ("t.csv", [b"PASS\n"] * 3, "header or data"),
        ("t.csv", [b"a,b\r1,2\r"] * 2, "carriage return"),
        ("a.json", [b"{}", b'{"n": '], "not valid JSON"),
        ("a.jsonl", [b"{}", b'{}\n{"n"'], "not valid JSON"),
        ("n.gz", [gzip.compress(b"1"), gzip.compress(b"2" * 99)[:-9]], "gzip"),
    ],
)
def test_anything_else_is_not_merged(merged, name, parts, reason):
    with pytest.raises(NotMergeable, match=reason):
        merged(name, *parts)
