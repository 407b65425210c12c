"""Says in plain words why some work failed."""

import errno
import re

# Torch's allocators and Pillow's decoders tell of it only in the text of an ordinary error.
_NO_MEMORY = re.compile(
    r"out of memory|allocate memory|not enough memory|bad_alloc|error -9\b", re.IGNORECASE
)


def out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and _NO_MEMORY.search(str(error)) is not None
    )


def cause(error: Exception) -> str:
    if out_of_memory(error):
        return "there is too little memory"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
