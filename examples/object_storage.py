"""Checkpoints on S3, or behind any fsspec URL. Run it twice: the second run resumes.

python examples/object_storage.py s3://my-bucket/runs/a
"""

import sys

import torch

import tidemill

model = torch.nn.Linear(256, 256)
optimizer = torch.optim.AdamW(model.parameters())
state = {"model": model, "optimizer": optimizer, "rng": tidemill.RngState()}

# Keys, region and endpoint come from the usual AWS variables and files, or from storage_options=.
with tidemill.Checkpointer(sys.argv[1], keep=2) as checkpointer:
    last = checkpointer.restore(state) or 0
    for step in range(last + 1, last + 31):
        model(torch.randn(8, 256)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            checkpointer.save(step, state)
    checkpointer.wait()
    print(f"began after step {last}; the store holds steps {checkpointer.steps()}")
