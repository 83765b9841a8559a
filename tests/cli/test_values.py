import pytest

from dirac_wms.cli.values import duration_seconds, job_ids, read_id_file
from dirac_wms.core.errors import BadInput


def test_a_range_stays_a_range():
    assert job_ids("7, 008,,1-999999999 3") == [7, 8, "1-999999999", 3]


@pytest.mark.parametrize("text", ["0", "-1", "1-", "1-2-3", "1.0", "1_0", "+1", "\u0663", "²", "9" * 5000])
def test_what_is_not_an_id(text):
    with pytest.raises(BadInput, match="neither a job id nor a range"):
        job_ids(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "latin-1"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_an_untidy_id_file_reads_like_a_clean_one(tmp_path, encoding, end):
    lines = ["1", "", "# rené's jobs", " 2,3\t# late", "JobID = 4", "5-6 "]
    (tmp_path / "ids").write_bytes(end.join(lines).encode(encoding))
    assert read_id_file(str(tmp_path / "ids")) == [1, 2, 3, 4, "5-6"]


def test_a_bad_line_is_named(tmp_path):
    (tmp_path / "ids").write_text("1\n\nthree\n")
    with pytest.raises(BadInput, match="ids:3: 'three'"):
        read_id_file(str(tmp_path / "ids"))


def test_durations():
    assert [duration_seconds(text) for text in ("0", ".5", "90s", "1.5h", "2D")] == [0, 0.5, 90, 5400, 172800]
