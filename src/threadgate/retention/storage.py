"""Where archived threads lie: a folder, or object storage."""

import asyncio
import os
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit
from urllib.request import url2pathname

from threadgate.errors import StartupError

_NO_BUCKET = re.compile("specified (bucket|container) does not exist")


class Storage(Protocol):
    """Holds the archive's objects by name. Each method raises OSError when it fails."""

    async def put(self, name: str, data: bytes) -> None: ...
    async def get(self, name: str) -> bytes: ...
    async def remove(self, names: Sequence[str]) -> None: ...
    def names_under(self, prefix: str) -> AsyncIterator[list[str]]: ...


def open_storage(url: str | None) -> Storage | None:
    if url is None:
        return None
    if url.startswith("file://"):
        return Folder(Path(url2pathname(urlsplit(url).path)))
    return ObjectStorage(url) if "://" in url else Folder(Path(url))


class Folder:
    """Stores objects as files. obstore's version leaves staging files after a kill, and never lists or deletes them."""

    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().resolve()

    async def put(self, name: str, data: bytes) -> None:
        await asyncio.to_thread(self._write, name, data)

    async def get(self, name: str) -> bytes:
        return await asyncio.to_thread(lambda: self._path(name).read_bytes())

    async def remove(self, names: Sequence[str]) -> None:
        await asyncio.to_thread(self._unlink, names)

    async def names_under(self, prefix: str) -> AsyncIterator[list[str]]:
        yield await asyncio.to_thread(
            lambda: [str(file.relative_to(self._root)) for file in self._path(prefix).rglob("*") if file.is_file()]
        )

    def _path(self, name: str) -> Path:
        # Never created here: with its volume unmounted, threads would be archived to a disk that does not last.
        if not self._root.is_dir():
            raise NotADirectoryError(f"the folder {self._root} does not exist")
        return self._root / name

    def _write(self, name: str, data: bytes) -> None:
        file = self._path(name)
        folders = [self._root / folder for folder in reversed(Path(name).parents)]
        for folder in folders[1:]:
            folder.mkdir(mode=0o700, exist_ok=True)
        file.touch(mode=0o600)
        file.write_bytes(data)
        for path in (file, *folders):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _unlink(self, names: Sequence[str]) -> None:
        for name in names:
            self._path(name).unlink(missing_ok=True)


class ObjectStorage:
    def __init__(self, url: str) -> None:
        if urlsplit(url).scheme == "memory":
            raise StartupError("THREADGATE_ARCHIVE_URL must be a place that outlasts the process.")
        try:
            from obstore.exceptions import BaseError
            from obstore.store import from_url
        except ImportError:
            raise StartupError(
                "THREADGATE_ARCHIVE_URL names object storage. Install threadgate with its `object-storage` extra."
            ) from None
        self._errors = BaseError, ValueError
        try:
            self._store: Any = from_url(url, retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=60)})
        except self._errors as error:
            raise StartupError(f"THREADGATE_ARCHIVE_URL cannot be used: {_first_line(error)}") from None

    async def put(self, name: str, data: bytes) -> None:
        with self._as_os_errors():
            # The parts of an upload that was killed could not be erased.
            await self._store.put_async(name, data, use_multipart=False)

    async def get(self, name: str) -> bytes:
        with self._as_os_errors():
            return bytes(await (await self._store.get_async(name)).bytes_async())

    async def remove(self, names: Sequence[str]) -> None:
        async def remove_one(name: str) -> None:
            try:
                with self._as_os_errors():
                    await self._store.delete_async(name)
            except FileNotFoundError as error:
                if _NO_BUCKET.search(str(error)):  # a mistyped address must not pass for an erasure
                    raise

        for start in range(0, len(names), 32):
            await asyncio.gather(*map(remove_one, names[start : start + 32]))

    async def names_under(self, prefix: str) -> AsyncIterator[list[str]]:
        with self._as_os_errors():
            async for found in self._store.list(prefix, chunk_size=1000):
                yield [entry["path"] for entry in found]

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError as error:
            missing = _NO_BUCKET.search(str(error))
            raise FileNotFoundError(missing[0] if missing else _first_line(error)) from error
        except self._errors as error:
            raise OSError(_first_line(error)) from error


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
