"""A training loop on Accelerate, with lazy, compressed checkpoints. Run it again and it resumes.

python examples/accelerate_loop.py runs/accelerate
accelerate launch --num_processes 2 examples/accelerate_loop.py runs/accelerate
"""

import sys

import torch
from accelerate.utils import set_seed

from tidemill.integrations.accelerate import TidemillAccelerator

folder, epochs = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 2
accelerator = TidemillAccelerator()  # In place of accelerate.Accelerator(). Nothing else changes.

set_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Dropout(), torch.nn.Linear(256, 64))
loader = torch.utils.data.DataLoader(torch.randn(256, 64), batch_size=16, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

step = 0
if found := accelerator.finished_states(folder):  # This leaves out what a killed save has left.
    accelerator.load_state(found[-1])
    step = int(found[-1].name.removeprefix("step_"))
    accelerator.print(f"resuming after step {step}")

for _ in range(step // len(loader), epochs):
    for batch in accelerator.skip_first_batches(loader, step % len(loader)):
        loss = (model(batch) - batch).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % 5 == 0:
            accelerator.save_state(f"{folder}/step_{step}")  # Returns at once.
    accelerator.print(f"step {step}: loss {loss.item():.6f}")

accelerator.end_training()  # Waits for the last save.
