"""Calls the CUDA driver as its arguments say: `cuda.py WAY STEP...`.

WAY is how the program finds the driver's functions: `linked`, `dlsym` or `runtime`. The steps'
results are collected, and printed as one line at each `say` and at the end. Sizes are in GiB.

    alloc=SIZE      Allocates memory. The result is `ok`, `refused` or `unsupported`. The steps
                    managed, pitched, async, pooled, array and mapped use other allocators.
    free            Frees the latest allocation.
    fill, check     Fill the latest allocation, and check it. The result is `kept` or `changed`.
    info, nvml      The result is FREE/TOTAL memory, according to CUDA or to NVML.
    device=N        Retains that device's context and makes it current. It starts on device 0.
    release, reset  Release or reset the context of device 0.
    free-unknown    Frees an invalid address. The result is the status code.
    old-alloc       Calls the cuMemAlloc of CUDA 2.0. The result is the status code.
    kernels[=SECS]  Keeps the GPU busy, by default for an hour. The steps graphs and extended do
                    so with captured graphs and with cuLaunchKernelEx.
    fork            Starts a child process that sleeps.
    pid             The result is the process id.
    await=FILE      Waits until the file exists.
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
# Each allocation is the name of the function that frees it, followed by its arguments.
allocations = []
results = []


@functools.cache
def find(name, version=12080):
    if way == "linked":
        return getattr(ctypes.CDLL(None), name)
    if way == "dlsym":
        return getattr(driver, name)
    # Like the CUDA runtime, this first uses cuGetProcAddress to look up cuGetProcAddress itself.
    found, flags = c_void_p(), c_size_t(2 if name.endswith("_ptsz") else 0)
    driver.cuGetProcAddress_v2(b"cuGetProcAddress", byref(found), 11030, flags, None)
    assert ctypes.CFUNCTYPE(c_uint32)(found.value)(name.split("_")[0].encode(), byref(found), version, flags) == 0
    return ctypes.CFUNCTYPE(c_uint32)(found.value)


def call(name, *arguments):
    return find(name)(*(c_size_t(value) if isinstance(value, int) else value for value in arguments))


def must(name, *arguments):
    """Calls a function that must succeed."""
    status = call(name, *arguments)
    assert status == 0, f"{name} gave {status}"


def get(name, *arguments):
    """Calls a function that returns a value through its first argument."""
    answer = c_size_t()
    must(name, byref(answer), *arguments)
    return answer.value


def allocate(name, free, *arguments):
    answer = c_size_t()
    status = call(name, byref(answer), *arguments)
    if status == 0:
        allocations.append((free, answer.value))
    return {0: "ok", 2: "refused", 801: "unsupported"}[status]


def mapped(size):
    """Allocates and maps memory. The handle is released at once, so only the mapping keeps it."""
    outcome = allocate("cuMemCreate", None, size, (c_uint32 * 8)(1, 0, 1, 0), 0)
    if outcome == "ok":
        handle = allocations.pop()[1]
        must("cuMemMap", handle << 32, size, 0, handle, 0)
        must("cuMemRelease", handle)
        allocations.append(("cuMemUnmap", handle << 32, size))
    return outcome


def info():
    free, total = c_size_t(), c_size_t()
    must("cuMemGetInfo_v2", byref(free), byref(total))
    must("cuMemGetInfo_v2", None, None)
    assert get("cuDeviceTotalMem_v2", get("cuCtxGetDevice")) == total.value
    return f"{free.value / GIB:.0f}/{total.value / GIB:.0f}"


def nvml_info():
    os.environ["NVML_STAND_IN"] = "/run/driver"
    nvml, device, memory = ctypes.CDLL("libnvidia-ml.so.1"), c_void_p(), (c_size_t * 5)()
    assert nvml.nvmlDeviceGetHandleByUUID(os.environb[b"CUDA_VISIBLE_DEVICES"].split(b",")[0], byref(device)) == 0
    assert nvml.nvmlDeviceGetMemoryInfo_v2(device, memory) == 0
    return f"{memory[3] / GIB:.0f}/{memory[1] / GIB:.0f}"


def compute(how, seconds=3600):
    """Launches kernels as fast as the driver allows, and waits for the GPU only at the end."""
    arguments = (c_void_p * 1)(ctypes.addressof(kernel_time))
    count = int(seconds * 1e9 / KERNEL_NANOSECONDS)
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
    print(*results, flush=True)
    results.clear()


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.02)


def fork():
    """Starts a child that can outlive this process, as a data loader's workers can."""
    if os.fork() == 0:
        time.sleep(300)
        os._exit(0)


def use(device):
    must("cuCtxSetCurrent", get("cuDevicePrimaryCtxRetain", int(device)))


def check_fill():
    byte = ctypes.c_uint8()
    must("cuMemcpyDtoH_v2", byref(byte), allocations[-1][1], 1)
    return "kept" if byte.value == 7 else "changed"


kernel_time = c_size_t(KERNEL_NANOSECONDS)
ALLOCATION_STEPS = {
    "alloc": lambda size: allocate("cuMemAlloc_v2", "cuMemFree_v2", size),
    "managed": lambda size: allocate("cuMemAllocManaged", "cuMemFree_v2", size, 1),
    "pitched": lambda size: allocate("cuMemAllocPitch_v2", "cuMemFree_v2", byref(c_size_t()), 1024, size // 1024, 4),
    "async": lambda size: allocate("cuMemAllocAsync", "cuMemFreeAsync", size, STREAM),
    "pooled": lambda size: allocate("cuMemAllocFromPoolAsync", "cuMemFreeAsync", size, 0, STREAM),
    "array": lambda size: allocate("cuArray3DCreate_v2", "cuArrayDestroy", (c_size_t * 5)(size, 1, 1, 1 | 1 << 32)),
    "mapped": mapped,
}
OTHER_STEPS = {
    "free": lambda: must(*allocations.pop(), STREAM),
    "free-unknown": lambda: call("cuMemFree_v2", 12345),
    "old-alloc": lambda: find("cuMemAlloc", 2000)(),
    "reset": lambda: must("cuDevicePrimaryCtxReset_v2", 0),
    "release": lambda: must("cuDevicePrimaryCtxRelease_v2", 0),
    "device": use,
    "info": info,
    "nvml": nvml_info,
    "fill": lambda: must("cuMemsetD8_v2", allocations[-1][1], 7, 1),
    "check": check_fill,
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
    result = ALLOCATION_STEPS[name](int(value[0]) * GIB) if name in ALLOCATION_STEPS else OTHER_STEPS[name](*value)
    if result is not None:
        results.append(result)
say()
