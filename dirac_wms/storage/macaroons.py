"""Reads and narrows the macaroons of XRootD and dCache: tokens whose caveats each take rights away.

Both use the first format, in which a field is its length in four hexadecimal digits, a key and a value.
"""

import base64
import hmac
from collections.abc import Sequence, Set


class Macaroon:
    """Raises ValueError for any other kind of token."""

    def __init__(self, token: str) -> None:
        data, self._fields = base64.urlsafe_b64decode(token + "==="), list[tuple[bytes, bytes]]()
        while data:
            length = int(data[:4], 16)
            key, space, value = data[4 : length - 1].partition(b" ")
            if not (space and 4 < length <= len(data)):
                raise ValueError("not a macaroon")
            self._fields.append((key, value))
            data = data[length:]
        if not self._fields or self._fields[-1][0] != b"signature":
            raise ValueError("not a macaroon")

    def caveats(self, kind: str) -> list[str]:
        texts = (value.decode(errors="replace") for key, value in self._fields if key == b"cid")
        return [text.removeprefix(f"{kind}:") for text in texts if text.startswith(f"{kind}:")]

    def allows_just(self, activities: Set[str], path: str) -> bool:
        """Whether it expires, and allows these activities on this path and no more than that."""
        lists = [set(text.split(",")) for text in self.caveats("activity")]
        # Any activity implies READ_METADATA. dCache puts its door's root in front of the path.
        allowed = set.intersection(*lists) - {"READ_METADATA"} if lists else None
        has_path = any(text.endswith(path) for text in self.caveats("path"))
        return allowed == activities and has_path and bool(self.caveats("before"))

    def narrowed(self, caveats: Sequence[str]) -> str:
        """A token with these caveats too. Its holder can neither drop them nor work out this one."""
        *fields, (_, signature) = self._fields
        for caveat in map(str.encode, caveats):
            fields.append((b"cid", caveat))
            signature = hmac.digest(signature, caveat, "sha256")
        lines = (b"%s %s\n" % field for field in (*fields, (b"signature", signature)))
        data = b"".join(b"%04x%s" % (len(line) + 4, line) for line in lines)
        return base64.urlsafe_b64encode(data).decode().rstrip("=")
