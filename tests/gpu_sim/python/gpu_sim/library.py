"""The functions of api/controls.cpp, from the preloaded library."""

import ctypes
import functools


@functools.cache
def library() -> ctypes.CDLL:
    process = ctypes.CDLL(None)
    if not hasattr(process, "gpu_sim_report"):
        raise RuntimeError("this process is not on the simulated GPU: start it with tests/gpu_sim/run")
    process.gpu_sim_report.restype = ctypes.c_char_p
    process.gpu_sim_backing_offset.restype = ctypes.c_uint64
    process.gpu_sim_finish_stream.argtypes = [ctypes.c_int, ctypes.c_void_p]
    return process
