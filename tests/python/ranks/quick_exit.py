"""Exits straight after an exchange, and keeps the GIL from gloo's threads for as long as it can."""

import sys

import torch.distributed as dist

import tidemill

dist.init_process_group("gloo")
sys.setswitchinterval(1)
with tidemill.Checkpointer(sys.argv[1], group=dist.group.WORLD) as ckpt:
    print("restored:", ckpt.restore({}))
# With a second thread, about one exit in thirty aborts on a busy machine.
assert ckpt._ranks._saves.gloo.options._threads == 1
