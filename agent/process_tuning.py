"""Lowers the start-up time and resident memory of a command.

These functions affect the whole process, so only a command that owns its process calls them, and it calls
the `preload_` functions before any other import.
"""

import contextlib
import functools
import gc
import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
lazy import ctypes
lazy import mmap

from summaries.units import KIB, MIB
lazy from agent.memory_plan import (
    ProcessMemoryPlan,
    measure_baseline_bytes,
    measure_resident_bytes,
    plan_process_memory,
)
lazy from transport.links.mqtt.socket import get_tls_context
lazy from transport.urls import Broker

_ADVICE_BLOCK_BYTES = _MIN_RELEASED_BYTES = 128 * KIB
# The largest scratch memory of one step: decoding a message of 2,048 objects with new keys.
_HEADROOM_BYTES = 6 * MIB
_RECLAIM_STEP_BYTES = 512 * KIB
_COLLECTOR_SWITCH_INTERVAL_S = 0.001


class MemoryReclaimer:
    """Returns unused pages to the kernel when the resident size nears `budget_bytes`.

    Python's allocator cannot reuse what malloc has freed, so without this their peaks add up.
    """

    def __init__(self, budget_bytes: int) -> None:
        self._min_threshold_bytes = self._threshold_bytes = budget_bytes - _HEADROOM_BYTES

    def reclaim_if_needed(self) -> None:
        if sys.platform != "linux" or measure_resident_bytes() < self._threshold_bytes:
            return
        gc.collect()
        if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has none.
            malloc_trim(0)
        # The code that is in use faults in again, so the next threshold does not count on these pages.
        self._threshold_bytes = max(self._min_threshold_bytes, measure_resident_bytes() + _RECLAIM_STEP_BYTES)
        release_library_pages()


def preload_agent() -> None:
    """Import the live agent, with lazy imports inside its libraries."""
    _preload_module("agent.service", ("hashlib", "logging", "msgspec", "numpy", "paho.mqtt.client"), 4 * MIB)


def preload_replay() -> None:
    """Import the replay runner, with lazy imports inside its libraries."""
    _preload_module("edgesketch.replay.runner", ("logging", "msgspec", "numpy"), 30 * MIB)


def preload_collector() -> None:
    """Import the collector's service, and exempt all loaded modules from garbage collection."""
    _preload_module("collector.service", (), 16 * MIB)
    # While an analysis runs, a request waits this long for the GIL after each of its database calls.
    sys.setswitchinterval(_COLLECTOR_SWITCH_INTERVAL_S)


def import_lazily(*libraries: str) -> None:
    """Import `libraries`, deferring their own imports until first use, and without OpenSSL."""
    # Without `_hashlib`, hashlib uses Python's built-in hashes. paho does not need `ssl`, because it is
    # given a socket that already has TLS, and plain Modbus does not need it either.
    with _enable_lazy_imports(), _block_import("_hashlib"), _block_import("ssl"):
        for name in libraries:
            importlib.import_module(name)


def measure_and_plan_memory(budget_bytes: int, broker: Broker, source_count: int) -> ProcessMemoryPlan:
    """Divide what the process's resident size leaves of `budget_bytes`. Call it after building the sources.

    Args:
        budget_bytes: The limit on the process's peak resident size.
        broker: If it uses TLS, its context is loaded first, so that the measurement includes it.
        source_count: The number of sources, each of which needs a queue and a decoder.

    Raises:
        UserError: `budget_bytes` is too small, or the broker's certificates cannot be loaded.
    """
    if broker.tls:
        get_tls_context(broker)
    release_library_pages()
    return plan_process_memory(
        budget_bytes, resident_bytes=measure_baseline_bytes(), source_count=source_count
    )


def release_library_pages() -> None:
    """Unmap the read-only pages of libraries, most of which only the import used. They fault in on demand.

    Linux maps a whole page-cache folio on a fault, and a newly installed library has folios of megabytes.
    It does not map across a change of `madvise` flags, so alternate blocks get a harmless flag.
    """
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for start, end in _list_clean_mappings():
        for block_start in range(start, end - _ADVICE_BLOCK_BYTES, 2 * _ADVICE_BLOCK_BYTES):
            madvise(block_start, _ADVICE_BLOCK_BYTES, mmap.MADV_DONTDUMP)
        madvise(start, end - start, mmap.MADV_DONTNEED)


@functools.cache
def _list_clean_mappings() -> list[tuple[int, int]]:
    """Return the address ranges of the large read-only file mappings, before `madvise` splits them.

    A mapping with anonymous pages was modified by the dynamic linker, and unmapping would undo that.
    """
    ranges, candidate = [], None
    with Path("/proc/self/smaps").open("rb") as file:
        for line in file:
            if match := re.match(rb"(\w+)-(\w+) (\S+) ", line):
                is_library = match[3] in (b"r-xp", b"r--p") and re.search(rb" /.*(\.so|python)[^/]*$", line)
                candidate = (int(match[1], 16), int(match[2], 16)) if is_library else None
            elif candidate and line.split()[:2] == [b"Anonymous:", b"0"]:
                ranges.append(candidate)
    return [(start, end) for start, end in ranges if end - start > _MIN_RELEASED_BYTES]


def _preload_module(module: str, libraries: tuple[str, ...], mmap_threshold_bytes: int) -> None:
    # Imports create little garbage, and collection would take a quarter of the start-up time.
    gc.disable()
    try:
        import_lazily(*libraries)
        importlib.import_module(module)
        gc.freeze()
    finally:
        gc.enable()
    # Freeing a block raises glibc's dynamic mmap threshold to its size. Scratch arrays are then reused, not
    # unmapped and faulted in again for each batch. The block is never touched, so it is never resident.
    bytes(mmap_threshold_bytes)


@contextlib.contextmanager
def _enable_lazy_imports() -> Iterator[None]:
    """Make every top-level import lazy in this context, such as paho's import of an HTTP client."""
    previous_mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports(previous_mode)


@contextlib.contextmanager
def _block_import(name: str) -> Iterator[None]:
    """Make importing the module `name` fail in this context, as on a Python that was built without it."""
    sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[name] is None:
            del sys.modules[name]
