"""PyMySQL with a quicker reading of results, which is otherwise the largest part of the server's work."""

from functools import cached_property, lru_cache
from typing import Any

from pymysql import connections
from pymysql.protocol import FieldDescriptorPacket, MysqlPacket

# The first byte of a value is its length, or NULL, or says how many bytes its length takes.
_NULL = 251
_LENGTH_BYTES = {252: 2, 253: 3, 254: 8}
# The end of the rows, and an error, start with this or more.
_NO_ROW = 254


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

    def _read_rowdata_packet(self) -> None:
        this: Any = self
        connection, rows = this.connection, list[tuple[Any, ...]]()
        while not this._check_packet_is_eof(packet := connection._read_packet()):
            rows.append(self._row(packet.get_all_data(), 0))
            self._take_buffered(connection, rows)
        this.connection, this.affected_rows, this.rows = None, len(rows), tuple(rows)

    def _take_buffered(self, connection: Any, rows: list[tuple[Any, ...]]) -> None:
        """The whole rows that have arrived. Whatever else comes next, a fault too, is left to PyMySQL."""
        try:
            data = connection._rfile.peek()
        except OSError:
            return
        at, number, size = 0, connection._next_seq_id, len(data)
        # A packet starts with three bytes of length and its number.
        while at + 4 < size and data[at + 3] == number and data[at + 4] < _NO_ROW:
            end = at + 4 + (data[at] | data[at + 1] << 8 | data[at + 2] << 16)
            if end > size:
                break
            rows.append(self._row(data, at + 4))
            at, number = end, (number + 1) % 256
        connection._rfile.read(at)
        connection._next_seq_id = number

    def _row(self, data: bytes, at: int) -> tuple[Any, ...]:
        row: list[Any] = []
        for encoding, converter in self.converters:
            size = data[at]
            at += 1
            if size >= _NULL:
                if size == _NULL:
                    row.append(None)
                    continue
                start, at = at, at + _LENGTH_BYTES[size]
                size = int.from_bytes(data[start:at], "little")
            value: Any = data[at : at + size]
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
