"""An ordinary DDP script, sped up by one import and one word. Run it with `shardwise run -n 2 ddp_backend.py`."""

import torch
import torch.distributed as dist
from torch import nn

import shardwise  # noqa: F401  (registers the backend)

dist.init_process_group("shardwise")  # in place of "gloo"
torch.manual_seed(0)
x, y = torch.randn(64, 8), torch.randn(64, 1)
plain = nn.Linear(8, 1)
model = nn.Linear(8, 1)
model.load_state_dict(plain.state_dict())

ddp = nn.parallel.DistributedDataParallel(model)
own_rows = slice(dist.get_rank(), None, dist.get_world_size())
nn.functional.mse_loss(ddp(x[own_rows]), y[own_rows]).backward()

nn.functional.mse_loss(plain(x), y).backward()
torch.testing.assert_close(model.weight.grad, plain.weight.grad)
if dist.get_rank() == 0:
    print("One device gives the same.")
dist.destroy_process_group()
