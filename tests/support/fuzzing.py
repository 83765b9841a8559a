"""What the fuzzers call. Each target takes any bytes, and raises only if the product mishandles them."""

import contextlib
import gzip
import io
import tempfile
from pathlib import Path

import msgspec

from dirac_wms import jdl
from dirac_wms.api import xmlrpc
from dirac_wms.api.http.errors import error_response
from dirac_wms.api.operations import OPERATIONS
from dirac_wms.core.errors import BadInput, WmsError
from dirac_wms.jdl.classads.conditions import condition
from dirac_wms.jdl.classads.evaluation import job_ad, resource_ad
from dirac_wms.services.matchmaker.calls import Call
from dirac_wms.wire import sandbox
from dirac_wms.wire.errors import ArchiveError

_SITE = resource_ad({"Memory": 4000, "Site": "A", "Tags": ["x", "y"]})
_JOB = job_ad(jdl.parse('Executable = "/bin/true"; Memory = 100;').needs(0), {"Owner": "ana"})
_UNPACKED_BYTES = 100_000


@contextlib.contextmanager
def may_refuse(kind=BadInput):
    """A refusal is right only if it can be sent."""
    try:
        yield
    except kind as error:
        assert error_response(error).status < 500


def read_jdl(data):
    with may_refuse():
        description = jdl.parse(data.decode(errors="replace"))
        msgspec.json.encode(description.warnings)
        if description.count is None:
            return
        for index in {0, description.count - 1}:
            needs = description.needs(index)
            parts = description.attributes(index), description.label(index, 7), description.retries(index)
            msgspec.json.encode([needs, description.payload(index, 7), parts])
            ad = job_ad(needs, {})
            ad.accepts(_SITE)
            ad.rank(_SITE)
        if description.merge:
            msgspec.json.encode([description.merge_payload(7), description.merge_needs()])


def read_policy(data):
    with may_refuse():
        text = condition("Start", data.decode(errors="replace")).text
        _SITE.lacks_names(text, _JOB)
        if not _SITE.holds(text, _JOB):
            _SITE.failing_clause(text, _JOB).encode()


def read_sync(data):
    with may_refuse():
        Call.decode(1, data)


def read_operation(data):
    """The operation's name, a blank, and its JSON."""
    name, _, body = data.partition(b" ")
    if operation := OPERATIONS.operations.get(name.decode(errors="replace")):
        with may_refuse():
            operation.from_json(body)


def read_xmlrpc(data):
    try:
        name, values = xmlrpc.decode_call(data)
        if operation := OPERATIONS.operations.get(name):
            xmlrpc.encode_result(operation.from_positions(values))
    except WmsError as error:
        xmlrpc.encode_fault(400, error.message)


def read_archive(data):
    """A tar file. It is given right checksums and compressed here, or no change would get past those."""
    blocks = [data[start : start + 512] for start in range(0, len(data), 512)]
    for number, block in enumerate(blocks):
        if block[257:262] == b"ustar":
            total = sum(block[:148] + b" " * 8 + block[156:])
            blocks[number] = block[:148] + b"%06o\0 " % total + block[156:]
    for archive in (data, gzip.compress(b"".join(blocks), 1)):
        with tempfile.TemporaryDirectory() as top:
            with contextlib.suppress(ArchiveError):
                sandbox.unpack(io.BytesIO(archive), Path(top, "in"), _UNPACKED_BYTES)
            assert [path.name for path in Path(top).iterdir()] == ["in"]
            made = list(Path(top).rglob("*"))
            assert not any(path.is_symlink() for path in made)
            assert sum(path.stat().st_size for path in made if path.is_file()) <= _UNPACKED_BYTES


TARGETS = {
    "jdl": read_jdl,
    "policy": read_policy,
    "sync": read_sync,
    "operation": read_operation,
    "xmlrpc": read_xmlrpc,
    "archive": read_archive,
}
