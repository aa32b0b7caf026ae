"""Starts a CUDA runtime, and prints which driver functions it resolved to the hook library.

Usage: `runtime.py LIBCUDART FUNCTION...`
"""

import ctypes
import sys
from pathlib import Path

library, *names = sys.argv[1:]
ctypes.CDLL(library).cudaGetDeviceCount(ctypes.byref(ctypes.c_int()))

# The runtime stores the addresses that it has looked up in its writable data. That data is in the
# library's last mapping, and continues in the anonymous mapping after it.
lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
last = max(index for index, words in enumerate(lines) if "libcudart" in words[-1])
spans = [[int(edge, 16) for edge in words[0].split("-")] for words in lines[last : last + 2] if words[1] == "rw-p"]
data = b"".join(ctypes.string_at(start, end - start) for start, end in spans)

hook = ctypes.CDLL(next(words[-1] for words in lines if words[-1].endswith("libhook.so")))
print(*(name for name in names if bytes(ctypes.cast(getattr(hook, name), ctypes.c_void_p)) in data))
