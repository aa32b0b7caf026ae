"""Uses the CUDA driver. The first argument is how it finds functions, and each further one a step, such as `alloc=8`.

Sizes are in GiB. What the steps give is printed as one line, at each `say` and at the end.
"""

import ctypes
import functools
import os
import sys
import time
from ctypes import byref, c_size_t, c_uint32, c_void_p
from pathlib import Path

GIB = 1 << 30
KERNEL_NANOSECONDS = 5_000_000
STREAM = 64

way, *steps = sys.argv[1:]
driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
made, said = [], []


@functools.cache
def find(name, version=12080):
    if way == "linked":
        return getattr(ctypes.CDLL(None), name)
    if way == "dlsym":
        return getattr(driver, name)
    # As the CUDA runtime does: the function for finding functions is itself found through it.
    found, flags = c_void_p(), c_size_t(2 if name.endswith("_ptsz") else 0)
    driver.cuGetProcAddress_v2(b"cuGetProcAddress", byref(found), 11030, flags, None)
    assert ctypes.CFUNCTYPE(c_uint32)(found.value)(name.split("_")[0].encode(), byref(found), version, flags) == 0
    return ctypes.CFUNCTYPE(c_uint32)(found.value)


def call(name, *arguments):
    return find(name)(*(c_size_t(own) if isinstance(own, int) else own for own in arguments))


def must(name, *arguments):
    status = call(name, *arguments)
    assert status == 0, f"{name} gave {status}"


def get(name, *arguments):
    answer = c_size_t()
    must(name, byref(answer), *arguments)
    return answer.value


def allocate(name, free, *arguments):
    answer = c_size_t()
    status = call(name, byref(answer), *arguments)
    if status == 0:
        made.append((free, answer.value))
    return {0: "ok", 2: "refused", 801: "unsupported"}[status]


def mapped(size):
    """Its handle is released at once, and the mapping keeps it."""
    outcome = allocate("cuMemCreate", None, size, (c_uint32 * 8)(1, 0, 1, 0), 0)
    if outcome == "ok":
        handle = made.pop()[1]
        must("cuMemMap", handle << 32, size, 0, handle, 0)
        must("cuMemRelease", handle)
        made.append(("cuMemUnmap", handle << 32, size))
    return outcome


def info():
    free, total = c_size_t(), c_size_t()
    must("cuMemGetInfo_v2", byref(free), byref(total))
    must("cuMemGetInfo_v2", None, None)
    assert get("cuDeviceTotalMem_v2", get("cuCtxGetDevice")) == total.value
    return f"{free.value / GIB:.0f}/{total.value / GIB:.0f}"


def managed_info():
    os.environ["NVML_STAND_IN"] = "/run/driver"
    nvml, device, memory = ctypes.CDLL("libnvidia-ml.so.1"), c_void_p(), (c_size_t * 5)()
    assert nvml.nvmlDeviceGetHandleByUUID(os.environb[b"CUDA_VISIBLE_DEVICES"].split(b",")[0], byref(device)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo_v2(device, memory) == 0
    return f"{memory[3] / GIB:.0f}/{memory[1] / GIB:.0f}"


def compute(how, seconds=3600):
    """It launches as fast as it may, and never waits for the GPU until the end."""
    arguments, count = (c_void_p * 1)(ctypes.addressof(kernel_time)), int(seconds * 1e9 / KERNEL_NANOSECONDS)
    for _ in range(count):
        if how == "extended":
            must("cuLaunchKernelEx_ptsz", (c_size_t * 7)(), 0, arguments, 0)
            continue
        if how == "graphs":
            must("cuStreamBeginCapture_v2", STREAM)
        must("cuLaunchKernel", 0, 1, 1, 1, 1, 1, 1, 0, STREAM, arguments, 0)
        if how == "graphs":
            graph = c_size_t()
            must("cuStreamEndCapture", STREAM, byref(graph))
            must("cuGraphLaunch", graph.value, STREAM)
    must("cuCtxSynchronize")


def say():
    print(*said, flush=True)
    said.clear()


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.02)


def fork():
    """The child outlives it, as a data loader's may."""
    if os.fork() == 0:
        time.sleep(300)
        os._exit(0)


def use(device):
    must("cuCtxSetCurrent", get("cuDevicePrimaryCtxRetain", int(device)))


def is_kept():
    byte = ctypes.c_uint8()
    must("cuMemcpyDtoH_v2", byref(byte), made[-1][1], 1)
    return "kept" if byte.value == 7 else "changed"


kernel_time = c_size_t(KERNEL_NANOSECONDS)
SIZED = {
    "alloc": lambda size: allocate("cuMemAlloc_v2", "cuMemFree_v2", size),
    "managed": lambda size: allocate("cuMemAllocManaged", "cuMemFree_v2", size, 1),
    "pitched": lambda size: allocate("cuMemAllocPitch_v2", "cuMemFree_v2", byref(c_size_t()), 1024, size // 1024, 4),
    "async": lambda size: allocate("cuMemAllocAsync", "cuMemFreeAsync", size, STREAM),
    "pooled": lambda size: allocate("cuMemAllocFromPoolAsync", "cuMemFreeAsync", size, 0, STREAM),
    "array": lambda size: allocate("cuArray3DCreate_v2", "cuArrayDestroy", (c_size_t * 5)(size, 1, 1, 1 | 1 << 32)),
    "mapped": mapped,
}
OTHERS = {
    "free": lambda: must(*made.pop(), STREAM),
    "free-unknown": lambda: call("cuMemFree_v2", 12345),
    "old-alloc": lambda: find("cuMemAlloc", 2000)(),
    "reset": lambda: must("cuDevicePrimaryCtxReset_v2", 0),
    "release": lambda: must("cuDevicePrimaryCtxRelease_v2", 0),
    "device": use,
    "info": info,
    "nvml": managed_info,
    "fill": lambda: must("cuMemsetD8_v2", made[-1][1], 7, 1),
    "check": is_kept,
    "kernels": lambda *seconds: compute("kernels", *map(float, seconds)),
    "graphs": lambda: compute("graphs"),
    "extended": lambda: compute("extended"),
    "fork": fork,
    "pid": os.getpid,
    "say": say,
    "await": wait_for,
}

must("cuInit", 0)
use(0)
for step in steps:
    name, *value = step.split("=")
    result = SIZED[name](int(value[0]) * GIB) if name in SIZED else OTHERS[name](*value)
    said.extend([] if result is None else [result])
say()
