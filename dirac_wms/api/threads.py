"""Threads that are kept apart from those of ordinary requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

# A storage element can hang for its whole time-out, and must not take every thread with it.
_STORAGE = ThreadPoolExecutor(64, "storage")
# A pilot whose token waited behind slow requests would lose its lease.
_TOKENS = ThreadPoolExecutor(2, "tokens")


def on_storage(work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    return asyncio.wrap_future(_STORAGE.submit(work, *arguments))


def on_tokens(work: Callable[..., T], *arguments: Any) -> "asyncio.Future[T]":
    return asyncio.wrap_future(_TOKENS.submit(work, *arguments))
