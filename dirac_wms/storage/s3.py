"""A storage element in an S3 bucket.

It calls the client of s3fs with buckets and keys, since s3fs's own paths give `?versionId=` a meaning.
"""

import asyncio
import contextlib
import hashlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from botocore.exceptions import BotoCoreError, ClientError
from fsspec.asyn import sync
from s3fs import S3FileSystem

from dirac_wms.core.errors import NotFound, WmsError
from dirac_wms.storage.element import (
    ElementSettings,
    StorageElement,
    absent,
    misconfigured,
    split_path,
    trouble,
)
from dirac_wms.storage.s3_keys import find_keys
from dirac_wms.wire.checksums import Checksums
from dirac_wms.wire.staging import Place

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_URL_SECONDS = 3600
_PART_BYTES = 8 << 20
_MAX_PARTS = 10_000
_READ_BYTES = 4 << 20
# A server may take minutes to join the parts of a large file.
_JOIN_PATIENCE = 10


class S3Element(StorageElement):
    own_checksum = "md5"

    def __init__(self, settings: ElementSettings) -> None:
        self.name = settings.name
        self._timeout_seconds = settings.timeout_seconds
        self._bucket, _, prefix = settings.url.removeprefix("s3://").partition("/")
        self._prefix = [part for part in prefix.split("/") if part]
        self._keys = find_keys(settings, os.environ)
        endpoint = settings.endpoint or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        if endpoint and not re.fullmatch(r"https?://[^/@\s]+(/[^?#\s]*)?", endpoint):
            raise misconfigured(settings, "its endpoint must look like https://host or https://host:port")
        region = settings.region or _variable("AWS_REGION", "AWS_DEFAULT_REGION") or "us-east-1"
        self._filesystem = S3FileSystem(
            key=self._keys.access,
            secret=self._keys.secret,
            token=self._keys.token or None,
            endpoint_url=endpoint or None,
            client_kwargs={"region_name": region},
            config_kwargs={
                # The mode `auto`, which a user's AWS settings may choose, asks the metadata address.
                "defaults_mode": "legacy",
                "signature_version": "s3v4",
                "s3": {"addressing_style": "path" if endpoint else "virtual"},
                # Many servers besides Amazon's refuse the newer checksums.
                "request_checksum_calculation": "when_required",
                "response_checksum_validation": "when_required",
                "connect_timeout": settings.timeout_seconds,
                "read_timeout": settings.timeout_seconds * _JOIN_PATIENCE,
                "retries": {"mode": "standard", "total_max_attempts": 3},
            },
            skip_instance_cache=True,
        )
        try:
            self._client = self._filesystem.connect()
        except (BotoCoreError, ValueError) as error:
            raise misconfigured(settings, self._keys.hide(str(error))) from None

    def open(self, path: str) -> BinaryIO:
        """Seekable. A read fails if the file has been replaced meanwhile."""
        head = self._head(path)
        return io.BufferedReader(_File(self, path, head["ContentLength"], head["ETag"]), _READ_BYTES)

    def _write(self, path: str, source: Path) -> None:
        with self._errors("write", path), source.open("rb") as content:
            size = os.fstat(content.fileno()).st_size
            if size <= _PART_BYTES:
                self._call("put_object", path, Body=content.read())
            else:
                self._write_parts(path, content, _part_bytes(size))

    def measure(self, path: str, source: Path, sha256: str = "") -> Checksums:
        found = super().measure(path, source, sha256)
        if found["size"] > _PART_BYTES:
            with self._errors("write", path), source.open("rb") as content:
                parts = iter(lambda: content.read(_part_bytes(found["size"])), b"")
                sums = [hashlib.md5(part, usedforsecurity=False).digest() for part in parts]
            found["md5"] = f"{hashlib.md5(b''.join(sums), usedforsecurity=False).hexdigest()}-{len(sums)}"
        return found

    def stated(self, path: str) -> Checksums:
        head = self._head(path)
        return {"size": int(head["ContentLength"]), "md5": head["ETag"].strip('"').lower()}

    def size(self, path: str) -> int:
        return int(self._head(path)["ContentLength"])

    def delete(self, path: str) -> None:
        with contextlib.suppress(NotFound), self._errors("delete", path):
            self._call("delete_object", path)

    def place(self, path: str, write: bool) -> Place:
        """The URL names the access key, as every presigned one does, and never holds the secret key."""
        operation = "put_object" if write else "get_object"
        with self._errors("sign a URL for", path):
            sign = self._client.generate_presigned_url
            url = sync(self._filesystem.loop, sign, operation, self._object(path), _URL_SECONDS)
        return Place(element=self.name, way="url", address=url)

    def origin(self) -> str:
        return "/".join(self.place("any", write=False)["address"].split("/")[:3])

    def read_range(self, path: str, version: str, start: int, count: int) -> bytes:
        with self._errors("read", path):
            span = f"bytes={start}-{start + count - 1}"
            data: bytes = self._call("get_object", path, Range=span, IfMatch=version)["Body"]
        if len(data) != count:
            raise trouble(self.name, "read", path, f"asked for {count} bytes and got {len(data)}")
        return data

    def _head(self, path: str) -> Any:
        with self._errors("read", path):
            try:
                return self._call("head_object", path)
            except ClientError as error:
                if error.response["Error"].get("Code") not in ("403", "404"):
                    raise
            # An answer to HEAD has no body, so it can't tell a missing file from a missing bucket.
            self._call("get_object", path, Range="bytes=0-0")
            return self._call("head_object", path)

    def _write_parts(self, path: str, content: BinaryIO, part_bytes: int) -> None:
        upload = self._call("create_multipart_upload", path)["UploadId"]
        try:
            parts: list[dict[str, object]] = []
            while data := content.read(part_bytes):
                number = len(parts) + 1
                reply = self._call(
                    "upload_part", path, UploadId=upload, PartNumber=number, Body=io.BytesIO(data)
                )
                parts.append({"PartNumber": number, "ETag": reply["ETag"]})
            listing = {"Parts": parts}
            self._call(
                "complete_multipart_upload", path, _JOIN_PATIENCE, UploadId=upload, MultipartUpload=listing
            )
        except BaseException:
            with contextlib.suppress(Exception):
                self._call("abort_multipart_upload", path, UploadId=upload)
            raise

    def _call(self, operation: str, path: str, patience: int = 1, **arguments: object) -> Any:
        async def request() -> Any:
            async with asyncio.timeout(self._timeout_seconds * patience):
                reply = await getattr(self._client, operation)(**self._object(path), **arguments)
                if "Body" in reply:
                    async with reply["Body"] as body:
                        reply["Body"] = await body.read()
                return reply

        return sync(self._filesystem.loop, request)

    def _object(self, path: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": "/".join([*self._prefix, *split_path(path)])}

    @contextlib.contextmanager
    def _errors(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except WmsError:
            raise
        except TimeoutError:
            raise trouble(self.name, action, path, f"no answer for {self._timeout_seconds} s") from None
        except Exception as error:  # four libraries raise here, and their errors share no base
            if isinstance(error, ClientError) and error.response["Error"].get("Code") == "NoSuchKey":
                raise absent(self.name, path) from None
            # With no cause attached, since a server's refusal may quote the keys.
            raise trouble(self.name, action, path, self._keys.hide(str(error) or repr(error))) from None


class _File(io.RawIOBase):
    def __init__(self, element: S3Element, path: str, size: int, version: str) -> None:
        self._element = element
        self._path = path
        self._size = size
        self._version = version
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise ValueError(f"negative position {position}")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer).cast("B")
        data = self._next(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        # The inherited one would make a request for every 8 kB.
        return b"".join(iter(lambda: self._next(_READ_BYTES), b""))

    def _next(self, limit: int) -> bytes:
        count = min(limit, _READ_BYTES, self._size - self._position)
        if count <= 0:
            return b""
        data = self._element.read_range(self._path, self._version, self._position, count)
        self._position += count
        return data


def _part_bytes(size: int) -> int:
    return max(_PART_BYTES, -(-size // _MAX_PARTS))


def _variable(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
