"""Checkpoints a model under DeepSpeed's ZeRO stage 3. Run it again, and it resumes.

torchrun --nproc-per-node 2 examples/deepspeed_zero.py runs/deepspeed
"""

import sys

import deepspeed
import torch

from tidemill.integrations.deepspeed import DeepSpeedCheckpoints, consolidate

folder = sys.argv[1]
config = {
    "train_micro_batch_size_per_gpu": 8,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 100_000},
}
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 64))
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
checkpoints = DeepSpeedCheckpoints(engine)

_, client_state = engine.load_checkpoint(folder)
last = client_state["step"] if client_state else 0
for step in range(last + 1, last + 11):
    torch.manual_seed(step * engine.world_size + engine.global_rank)
    batch = torch.randn(8, 64, device=engine.device)
    engine.backward((engine(batch) - batch).square().mean())
    engine.step()
    if step % 5 == 0:
        engine.save_checkpoint(folder, client_state={"step": step})

checkpoints.wait()
if engine.global_rank == 0:
    weights = consolidate(folder)
    print(f"step {step}:", {name: list(each.shape) for name, each in weights.items()})
