"""The driver API through ctypes, so that tests of the simulator depend on neither PyTorch nor tidemill."""

import contextlib
import ctypes
import subprocess
import sys
from pathlib import Path

from ptx_to_cpp import translate

HERE = Path(__file__).parent
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED = 1, 2, 3
INVALID_IMAGE, INVALID_CONTEXT, INVALID_PTX, UNSUPPORTED_PTX_VERSION = 200, 201, 218, 222
INVALID_HANDLE, LAUNCH_OUT_OF_RESOURCES = 400, 701


class Driver:
    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")

    def status(self, name, *arguments):
        widened = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
        return getattr(self._library, name)(*widened)

    def call(self, name, *arguments):
        assert self.status(name, *arguments) == 0, name

    def make(self, name, *arguments):
        """Calls a function whose first parameter receives its result."""
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    @contextlib.contextmanager
    def context(self, device):
        self.call("cuInit", 0)
        self.call("cuCtxPushCurrent_v2", self.make("cuDevicePrimaryCtxRetain", device))
        try:
            yield
        finally:
            self.make("cuCtxPopCurrent_v2")

    @contextlib.contextmanager
    def pinned(self, address, size):
        self.call("cuMemHostRegister_v2", address, size, 0)
        try:
            yield
        finally:
            self.call("cuMemHostUnregister", address)

    def read(self, address, size, stream=0):
        host = ctypes.create_string_buffer(size)
        self.call("cuMemcpyDtoHAsync_v2", host, address, size, stream)
        return host.raw

    def function(self, ptx, name):
        return self.make("cuModuleGetFunction", self.make("cuModuleLoadData", ptx.encode()), name.encode())

    def launch(self, function, pointer, blocks=1, threads=32):
        """Launches a kernel that takes one pointer, and returns the status."""
        parameter = ctypes.c_uint64(pointer)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(parameter))
        return self.status("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, 0, parameters, 0)


def module(kernels, declarations=""):
    """PTX for the given bodies. Each finds its index in %t, and in %out the address of its own 8 bytes."""
    entries = [
        f""".visible .entry {name}(.param .u64 output) {{
            .reg .pred %p, %q;
            .reg .b16 %h;
            .reg .b32 %t, %a, %b, %r;
            .reg .b64 %out, %w;
            .shared .align 8 .b8 scratch[16];
            ld.param.u64 %out, [output];
            mov.u32 %t, %tid.x;
            mad.wide.u32 %out, %t, 8, %out;
            {body};
            ret;
        }}"""
        for name, body in kernels.items()
    ]
    return "\n".join([".version 8.0", ".target sm_75", ".address_size 64", declarations, *entries])


def build(ptx, folder):
    """Translates and compiles a module. Loading the result registers it with the simulator."""
    source, library = folder / "kernels.cpp", folder / "kernels.so"
    source.write_text(translate(ptx))
    flags = ["-std=c++20", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", f"-I{HERE.parent}"]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    ctypes.CDLL(library)
    return library


def in_child(code):
    """Runs code that may crash, with `driver` defined."""
    script = f"import ctypes, driver_calls; driver = driver_calls.Driver()\n{code}"
    return subprocess.run(
        [sys.executable, "-c", script], cwd=HERE, capture_output=True, text=True, timeout=60
    )
