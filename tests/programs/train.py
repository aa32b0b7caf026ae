"""Fits a line with DistributedDataParallel.

It runs until the file `enough` exists in the given folder, and saves a checkpoint there on SIGTERM.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import distributed, nn

folder = Path(sys.argv[1])
signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
distributed.init_process_group("gloo")
rank, size = distributed.get_rank(), distributed.get_world_size()

model, step = nn.Linear(1, 1), 0
if (folder / "checkpoint").exists():
    weights, step = torch.load(folder / "checkpoint")
    model.load_state_dict(weights)
print(f"rank {rank} of {size} on {os.environ['ALLOT_NODE']} starts at step {step}")
parallel = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1)

while True:
    inputs = torch.randn(16, 1)
    optimizer.zero_grad()
    nn.functional.mse_loss(parallel(inputs), 3 * inputs + 1).backward()
    optimizer.step()
    step += 1
    if step == 100:
        print("at step 100")
    # All ranks must stop at the same step, or one would wait for another that has already exited.
    flags = torch.tensor([len(signals), (folder / "enough").exists()])
    distributed.all_reduce(flags)
    if flags.any():
        break
    time.sleep(0.01)

if rank == 0:
    torch.save((model.state_dict(), step), folder / "checkpoint")
print(
    f"{'stopped' if flags[0] else 'finished'} at step {step} with {model.weight.item():.2f}x + {model.bias.item():.2f}"
)
distributed.destroy_process_group()
sys.exit(int(flags[0] > 0))
