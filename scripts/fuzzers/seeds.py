"""Well-formed inputs for each target to start from, and words for the fuzzer to put in."""

import io
import json
import re
import tarfile
import xmlrpc.client

from dirac_wms.api.operations import OPERATIONS
from dirac_wms.jdl.names import ATTRIBUTES
from tests.support.needs import ROOT

_EDGES = [
    *["0", "-1", "2147483648", "9223372036854775808", "1e308", "1e999", "9" * 30, "nan", "inf"],
    *[
        "\\u0000",
        "\\ud800",
        "\\0",
        "\\777",
        "\N{SUPERSCRIPT TWO}",
        "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}",
    ],
    *[
        "null",
        "true",
        "undefined",
        "error",
        "[]",
        "{}",
        "other.",
        "my.",
        "=?=",
        "?:",
        "%s",
        "%n",
        "$1",
        "_PARAM_",
    ],
]
_SIZE = {"cores": 1, "memory_mb": 100, "disk_mb": 100, "gpus": 0}
_NODE = {"host": "n", "total": _SIZE, "attributes": {"A": 1.5, "B": ["x"]}, "expressions": {"C": "A > 1"}}
_REPORT = {"job": 1, "attempt": 1, "key": "k", "event": "ended", "outcome": "failed", "exit_code": 1}
_REPORT |= {"message": "m", "wall_seconds": 1.5, "files": {"stdout": {"data": "aGk="}}, "node": _NODE}
_SYNC = {
    "protocol": 1,
    "sequence": 1,
    "holding": [[1, 1]],
    "reports": [_REPORT],
    "node": _NODE,
    "free": _SIZE,
}
_POLICIES = [
    'Owner == "ana" && (other.Memory < my.Memory * 2 || member("x", Tags))',
    'regexp("^a.*", Owner) ? time() % 60 > 3 : [a = {1, 2.5}].a[0] isnt undefined',
    "ifThenElse(isString('a b'), substr(strcat(Site, \"\\n\"), 1, -1), -Memory / 0) =?= error",
]


def words() -> list[str]:
    arguments = {name for operation in OPERATIONS.operations.values() for name in operation.argument_names}
    tags = ["i8", "double", "base64", "nil", "struct", "array", "bigdecimal", "dateTime.iso8601", "fault"]
    return [*_EDGES, *(f"{known.name}=" for known in ATTRIBUTES), *arguments, *tags]


def seeds(target: str) -> list[bytes]:
    operations = OPERATIONS.operations.values()
    values = ([1, "2-3"], "text", {"a": "b"}, b"bytes", True, 1.5, None, 7)
    texts = {
        "jdl": _jdl_texts(),
        "policy": _POLICIES,
        "sync": [json.dumps(_SYNC)],
        "operation": [
            f"{operation.name} {json.dumps(dict.fromkeys(operation.argument_names[:2], value))}"
            for operation in operations
            for value in ("a", 1, [1])
        ],
        "xmlrpc": [
            xmlrpc.client.dumps((value,), operation.name, allow_none=True)
            for operation in operations
            for value in values
        ],
    }
    return _archives() if target == "archive" else [text.encode() for text in texts[target]]


def _jdl_texts() -> list[str]:
    """The examples, and what looks like JDL in the manual and the tests."""
    texts = [path.read_text() for path in (ROOT / "docs").rglob("*.jdl")]
    for page in (ROOT / "docs").rglob("*.md"):
        texts += re.findall(r"```\w*\n([^`]*Executable[^`]*)```", page.read_text())
    for test in (ROOT / "tests").rglob("test_*.py"):
        parts = re.findall(r"'([A-Z]\w+ = [^'\n]*;)'", test.read_text())
        texts += [part if "Executable" in part else f'Executable = "a"; {part}' for part in parts]
    return texts


def _archives() -> list[bytes]:
    made = []
    for style in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT):
        for kind in (tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.GNUTYPE_SPARSE):
            for extended in (
                {},
                {"size": "2", "mtime": "1.5"},
                {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"},
            ):
                sink, member = io.BytesIO(), tarfile.TarInfo("a/" + "b" * (120 if extended else 1))
                member.type, member.size, member.pax_headers = kind, 2, extended
                with tarfile.open(fileobj=sink, mode="w", format=style) as archive:
                    archive.addfile(member, io.BytesIO(b"1\n"))
                made.append(sink.getvalue()[:3072])
    return made
