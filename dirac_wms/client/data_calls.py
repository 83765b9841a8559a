"""The part of a Client that uses the catalogue."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from dirac_wms.client.records import FetchedFile, Names
from dirac_wms.client.session import Session
from dirac_wms.core.metadata import Value, checked
from dirac_wms.core.records import DataRecord, Derivation


class DataCalls:
    _session: Session

    def put_data(
        self,
        paths: bytes | str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
        name: str,
        *,
        element: str = "",
        overwrite: bool = False,
        metadata: Mapping[str, Value] | None = None,
    ) -> list[DataRecord]:
        """Stores bytes, a file or a folder as `name`, or files under their own names if it ends in a slash.

        The files appear together, each with `metadata`, or not at all. A name that has other content raises
        Conflict, unless `overwrite` is set.
        """
        from dirac_wms.client.transfer.uploads import put, put_bytes

        if isinstance(paths, bytes | bytearray):
            return [put_bytes(self._session, paths, name, element, overwrite, checked(metadata))]
        return put(
            self._session,
            [paths] if isinstance(paths, str | os.PathLike) else paths,
            name,
            element,
            overwrite,
            checked(metadata),
        )

    def get_data(
        self,
        names: Names,
        folder: str | os.PathLike[str] = ".",
        *,
        overwrite: bool = False,
        outdated: bool = False,
        where: str | None = None,
    ) -> list[FetchedFile]:
        """Each file appears verified and whole or not at all, from the first replica that is right.

        A local file with other content raises Conflict before any is fetched, unless `overwrite` is set.
        So does an old result that a job has yet to replace, unless `outdated` is.
        """
        from dirac_wms.client.transfer.downloads import get

        return get(self._session, _several(names), folder, overwrite, outdated, where)

    def read_data(self, name: str, *, outdated: bool = False) -> bytes:
        """One file's content, verified, from the first replica that is right."""
        from dirac_wms.client.transfer.downloads import read

        return read(self._session, name, outdated)

    def list_data(self, names: Names = "/", *, where: str | None = None) -> Iterator[DataRecord]:
        """The files with their replicas, a page at a time. A name that matches nothing raises NotFound.

        `where` is a query over their metadata. It raises NotFound too if no file matches that.
        """
        from dirac_wms.client.transfer.catalogue import find

        return find(self._session, _several(names), where)

    def set_metadata(
        self,
        names: Names,
        metadata: Mapping[str, Value] | None = None,
        *,
        unset: Names = (),
        where: str | None = None,
    ) -> list[str]:
        """Sets and unsets keys of the files that `list_data` gives, and returns their names."""
        from dirac_wms.client.transfer.catalogue import set_metadata

        return set_metadata(self._session, _several(names), checked(metadata), _several(unset), where)

    def remove_data(
        self, names: Names, *, element: str = "", recursive: bool = False, gaps: bool = False
    ) -> list[str]:
        """Removes files, or just their replicas on `element`, and returns their names.

        With `gaps` it only forgets what ended jobs were to write there, so that old results stand.
        """
        from dirac_wms.client.transfer.catalogue import remove

        return remove(self._session, _several(names), element, recursive, gaps)

    def replicate_data(
        self, names: Names, element: str, *, wait: bool = True, timeout_seconds: float | None = None
    ) -> list[DataRecord]:
        """With `wait` it returns once every copy is made, or raises the error of one that was given up."""
        from dirac_wms.client.transfer.catalogue import replicate

        return replicate(self._session, _several(names), element, wait, timeout_seconds)

    def register_data(
        self,
        name: str,
        element: str,
        path: str,
        *,
        sha256: str = "",
        metadata: Mapping[str, Value] | None = None,
    ) -> DataRecord:
        """Enters a file that is on the element already, at a `path` under `GROUP/user/OWNER/`."""
        record = self._session.call(
            "registerData", name=name, element=element, path=path, sha256=sha256, metadata=checked(metadata)
        )
        return cast(DataRecord, record)

    def derived_data(self, names: Names) -> Derivation:
        """The jobs and files that were made from these files, also removed ones, and which are stale."""
        return cast(Derivation, self._session.call("findDerivedData", names=list(_several(names))))

    def redo(self, names: Names, *, dry_run: bool = False, withdraw: bool = False) -> Derivation:
        """Redoes what is stale for these files, through all later stages. It doesn't wait for the jobs.

        A job with a `Refusal` is stale, and has been left as it is. A pattern withdraws removed files only
        with `withdraw`.
        """
        return cast(
            Derivation,
            self._session.call_once(
                "redoData", names=list(_several(names)), dryRun=dry_run, withdraw=withdraw
            ),
        )


def _several(names: Names) -> Sequence[str]:
    return [names] if isinstance(names, str) else names
