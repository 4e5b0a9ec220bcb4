"""The functions of api/controls.cpp, from the preloaded library."""

import ctypes
import functools


def is_active() -> bool:
    """Whether this process runs on the simulated GPU."""
    return hasattr(ctypes.CDLL(None), "gpu_sim_report")


@functools.cache
def library() -> ctypes.CDLL:
    if not is_active():
        raise RuntimeError("this process is not on the simulated GPU: start it with tests/gpu_sim/run")
    process = ctypes.CDLL(None)
    process.gpu_sim_report.restype = ctypes.c_char_p
    process.gpu_sim_backing_offset.restype = ctypes.c_uint64
    process.gpu_sim_finish_stream.argtypes = [ctypes.c_int, ctypes.c_void_p]
    return process
