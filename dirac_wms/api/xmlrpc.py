"""XML-RPC's encoding of calls and results."""

import re
import xmlrpc.client
from typing import Any

import msgspec
from defusedxml.xmlrpc import DefusedExpatParser

from dirac_wms.core.errors import BadInput, Unavailable
from dirac_wms.core.pacing import give_way, pace

_PIECE_BYTES = 32 * 1024
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def decode_call(body: bytes) -> tuple[str, tuple[Any, ...]]:
    reader = xmlrpc.client.Unmarshaller(use_builtin_types=True)
    try:
        parser = DefusedExpatParser(reader, forbid_dtd=True)
        for start in range(0, len(body), _PIECE_BYTES):
            parser.feed(body[start : start + _PIECE_BYTES])
            give_way()
        parser.close()
        return reader.getmethodname() or "", reader.close()
    except Unavailable:
        raise
    except Exception as error:
        # The standard reader has no error of its own for a wrong value, and raises whatever follows.
        raise BadInput(f"the XML-RPC call can't be read: {str(error)[:200]}") from None


def encode_result(result: Any) -> bytes:
    value = _portable(msgspec.to_builtins(result, builtin_types=(bytes,)))
    return _document((value,))


def encode_fault(status: int, message: str) -> bytes:
    return _document(xmlrpc.client.Fault(status, _portable(message)))


def _document(content: Any) -> bytes:
    # A parser turns a bare carriage return into a line feed.
    return xmlrpc.client.dumps(content, methodresponse=True, allow_none=True).replace("\r", "&#13;").encode()


def _portable(value: Any) -> Any:
    pace()
    if isinstance(value, dict):
        return {_portable(key): _portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_portable(item) for item in value]
    if isinstance(value, str):
        return _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", value)
    if isinstance(value, int) and abs(value) > xmlrpc.client.MAXINT:
        return float(value)
    return value
