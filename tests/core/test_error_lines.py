"""Which lines of standard error count as one fault."""

import pytest

from dirac_wms.core.error_lines import ErrorLine

# Each row is one fault, as several subjobs tell of it.
FAULTS = [
    ["KeyError: 'pt'"],
    ["KeyError: 'eta'"],
    ["KeyError: 'muon/pt'"],
    ["KeyError: 'muon/eta'"],
    ["KeyError: 7", "KeyError: -1200"],
    ["ValueError: 7"],
    ["ModuleNotFoundError: No module named 'scipy.stats'"],
    ["ModuleNotFoundError: No module named 'numpy'"],
    [
        f"ValueError: bad energy {e} in event {n}"
        for e, n in (("-3.5e-07", "9"), ("12", "1,000"), ("0.5", 10))
    ],
    [f"ValueError: shapes {s} differ" for s in ("[1]", "[1, 2, 3]", "[10, -2]")],
    [f"MemoryError: Unable to allocate {size} for an array" for size in ("900 MiB", "1.2 GiB", "3. TiB")],
    [
        f"FileNotFoundError: [Errno 2] No such file or directory: '{name}'"
        for name in ("run_7.root", "ttbar.root", "/scratch/wms-kq/17.1/in/w-jets.root", "data/a.b.root")
    ],
    ["FileNotFoundError: [Errno 2] No such file or directory: 'calibration.db'"],
    [f"OSError: can't write to {path}" for path in ("/tmp/tmpabcxyzq_", "/scratch/kq/12.1/work", "../x")],
    [
        f"Error in <TFile>: {url} is gone"
        for url in ("root://a.org:1094//x/a.root", "root://b.net//y/bb.root")
    ],
    [f"TypeError: <Track object at {at}> is odd" for at in ("0x7fb7beb694e0", "0x55aaffee0010")],
    [f"error: checksum {sha} is wrong" for sha in ("3fa9c2d1", "deadbeef", "12345678", "0e51aa07")],
    [
        f"error: request {uuid} is lost"
        for uuid in ("123e4567-e89b-12d3-a456-426614174000", "fbadcafe-abcd-4fed-beef-00000000abcd")
    ],
    [
        f"{at} ERROR node{n}: lost"
        for n, at in enumerate(("2026-12-31 23:59:59,999", "2027-01-01 00:00:00,1"))
    ],
    [f"[{at}] fatal: lost" for at in ("Thu Dec 31 23:59:59 CET 2026", "Fri Jan  1 00:00:01 UTC 2027")],
    [f"{at} fatal: no lock" for at in ("2026-12-31T23:59:59Z", "2027-01-01T00:00:01.5+01:00")],
    [
        "/scratch/1/run.sh: line 3: 1035405 Segmentation fault      ./sim $1",
        "/pool/x/run.sh: line 3:    77 Segmentation fault      (core dumped) ./sim $1",
    ],
    ["/scratch/1/run.sh: line 9: 1035405 Segmentation fault      ./sim $1"],
    ["./a.sh: line 1: simulate: command not found", "/pool/7/a.sh: line 1: simulate: command not found"],
    ["./a.sh: line 1: hadd: command not found"],
    ["sh: 1: /opt/x/bin/simulate: not found"],
    ["sh: 1: /opt/x/bin/hadd: not found"],
    ["sim: error while loading shared libraries: libCore.so.6: cannot open shared object file"],
    ["sim: error while loading shared libraries: libgsl.so.27: cannot open shared object file"],
    ["curl: (22) The requested URL returned error: 404"],
    ["curl: (22) The requested URL returned error: 503"],
    [f"JSONDecodeError: Expecting value: line {n} column 1 (char {n * 80})" for n in (1, 500)],
    [f"ValueError: event {n} has {'tracks and ' * 200}"[:1000] for n in (1, 123456)],
]


def test_one_fault_has_one_id_and_no_other_fault_has_it():
    faults = {}
    for lines in FAULTS:
        (error_id, *others) = {ErrorLine.of(line).id for line in lines}
        assert not others, lines
        assert faults.setdefault(error_id, lines) is lines


def test_the_line_is_kept_as_written_but_short():
    assert ErrorLine.of("KeyError:\t'é 17'").text == "KeyError: 'é 17'"
    assert ErrorLine.of("x" * 1000).text == "x" * 297 + "..."


@pytest.mark.parametrize(
    "form",
    [
        "refused: wms_{}",
        "refused: eyJhbGci.{}.c2ln",
        "401 for Authorization: Bearer {}",
        "can't open https://se.org/f?authz={}&x=1",
        "can't open https://ana:{}@se.org/f",
        "bad key -----BEGIN PRIVATE KEY----- {}",
        "y" * 280 + " wms_{}",
    ],
)
def test_secrets_are_hidden_and_do_not_part_a_fault(form):
    first, second = (ErrorLine.of(form.format(secret * 24)) for secret in ("ab", "c1"))
    assert first == second and "abab" not in first.text and "(hidden)" in first.text
