"""Measures the memory that a decoder retains, which grows with the number of distinct names in its input."""

import gc
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

# Measuring takes milliseconds, so it is done only after the heap has gained this many objects.
_MEASUREMENT_STEP_BLOCKS = 1000
_SHARED_TYPES = (type, ModuleType, FunctionType, BuiltinFunctionType, CodeType)


class DecoderMemoryMonitor:
    """Compares the size of a decoder's object graph with `limit_bytes`."""

    def __init__(self, limit_bytes: float) -> None:
        self.limit_bytes = limit_bytes
        self._min_block_count = sys.getallocatedblocks()

    def is_over_limit(self, decoder: object) -> bool:
        """Call it when `decoder` holds no undrained input, which would count too."""
        block_count = sys.getallocatedblocks()
        self._min_block_count = min(self._min_block_count, block_count)
        if block_count < self._min_block_count + _MEASUREMENT_STEP_BLOCKS:
            return False
        self._min_block_count = block_count
        return _measure_graph_bytes(decoder, self.limit_bytes) > self.limit_bytes


def _measure_graph_bytes(root: object, limit_bytes: float) -> int:
    """Return the size of the objects that `root` references, but stop once it exceeds `limit_bytes`."""
    size_bytes, seen_ids, stack = 0, set(), [root]
    while stack and size_bytes <= limit_bytes:
        item = stack.pop()
        if id(item) not in seen_ids and not isinstance(item, _SHARED_TYPES):
            seen_ids.add(id(item))
            size_bytes += sys.getsizeof(item)
            stack += gc.get_referents(item)
            if isinstance(item, dict):
                stack += item  # The collector does not traverse string keys.
    return size_bytes
