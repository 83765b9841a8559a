"""The interface through which the pilot calls the server."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, Any, Protocol


class Transport(Protocol):
    """A `Connection`, whose methods say what these mean, or in direct mode a `SpoolTransport`."""

    def call(self, operation: str, params: Mapping[str, object], timeout: float, /) -> Any: ...

    def post(self, path: str, params: Mapping[str, object], headers: Mapping[str, str], /) -> Any: ...

    def upload(self, path: str, file: IO[bytes], size: int, headers: Mapping[str, str], /) -> object: ...

    def download(self, path: str, sink: IO[bytes], headers: Mapping[str, str], /) -> object: ...

    def abort(self) -> None: ...

    def close(self) -> None: ...
