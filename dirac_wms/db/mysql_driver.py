"""PyMySQL with a quicker reading of results, which is otherwise the largest part of the server's work."""

from functools import cached_property, lru_cache
from typing import Any

from pymysql import connections
from pymysql.protocol import FieldDescriptorPacket, MysqlPacket

# The first byte of a value is its length, or NULL, or says how many bytes its length takes.
_NULL = 251
_LENGTH_BYTES = {252: 2, 253: 3, 254: 8}


class _Column(FieldDescriptorPacket):
    @cached_property
    def _description(self) -> Any:
        return super().description()  # type: ignore[no-untyped-call]

    def description(self) -> Any:
        return self._description


# Every result describes its columns again, in the same bytes.
_column = lru_cache(maxsize=4096)(_Column)


class _Result(connections.MySQLResult):
    converters: Any

    def _read_row_from_packet(self, packet: Any) -> tuple[Any, ...]:
        data, at, row = packet.get_all_data(), 0, list[Any]()
        for encoding, converter in self.converters:
            size = data[at]
            at += 1
            if size >= _NULL:
                if size == _NULL:
                    row.append(None)
                    continue
                start, at = at, at + _LENGTH_BYTES[size]
                size = int.from_bytes(data[start:at], "little")
            value = data[at : at + size]
            at += size
            if converter is int:
                row.append(int(value))
                continue
            if encoding:
                value = value.decode(encoding)
            row.append(converter(value) if converter else value)
        return tuple(row)


class Connection(connections.Connection):
    _default_tls: Any = None

    def _create_ssl_ctx(self, options: Any) -> Any:
        """Making one reads all the system's certificates, which would be most of a new connection's cost."""
        make = super()._create_ssl_ctx  # type: ignore[misc]
        if options:
            return make(options)
        Connection._default_tls = Connection._default_tls or make(options)
        return Connection._default_tls

    def escape(self, obj: Any, mapping: Any = None) -> Any:
        return str(obj) if type(obj) is int else _escape(self, obj, mapping)

    def _read_packet(self, packet_type: Any = MysqlPacket) -> Any:
        return _read_packet(self, _column if packet_type is FieldDescriptorPacket else packet_type)

    def _read_query_result(self, unbuffered: bool = False) -> Any:
        if unbuffered:
            return super()._read_query_result(unbuffered)  # type: ignore[misc]
        self._result = None
        result: Any = _Result(self)
        result.read()
        self._result = result
        if result.server_status is not None:
            self.server_status = result.server_status
        return result.affected_rows


# `super()` would cost as much as these two save.
_escape: Any = connections.Connection.escape
_read_packet: Any = connections.Connection._read_packet
