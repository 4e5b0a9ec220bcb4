"""Importing this makes DeepSpeed run on the CPU under gloo. Import it before anything that imports deepspeed.

A test module calls `forked.preload(*PRELOADED)`, and each rank then calls `start()`.
"""

import functools
import gc
import logging
import os
from importlib import import_module
from pathlib import Path

# DeepSpeedCPUAdam is compiled on its first use, which takes about a minute. This keeps the result.
os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(Path(__file__).parents[2] / "build" / "deepspeed-ops"))
os.environ["DS_ACCELERATOR"] = "cpu"

import cpuinfo
import deepspeed

# Collectives in shared memory are optional, and would have to be compiled too.
import_module("deepspeed.comm.torch").build_shm_op = lambda: None
# DeepSpeedCPUAdam asks whenever it is constructed, which takes a second.
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
# PyTorch computes in float16 on any CPU, if slowly.
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True
deepspeed.utils.logger.setLevel(logging.ERROR)

# Every engine imports the first, which takes seconds for PyTorch's compiler.
PRELOADED = ("deepspeed.runtime.zero.muon.muon_optimizer", "deepspeed.utils.zero_to_fp32")


def start():
    """Joins the process group that the environment describes."""
    if not deepspeed.comm.is_initialized():
        gc.freeze()  # DeepSpeed collects garbage often, and would scan all that the fork server has imported.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
