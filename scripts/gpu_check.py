"""Checks the axes on the GPUs that are there, and times a step, dropout and ring attention beside plain PyTorch.

One GPU is enough, since ranks may share it. It needs neither pytest nor transformers. See docs/gpus.md.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
from torch import nn
from torch.nn import functional

import shardwise as sw
from shardwise.sequence.context_parallel import attention_method

MESHES = {
    "dp=4": {"microbatches": 2},
    "fsdp=4": {"recompute": True},
    "dp=2,fsdp=2": {"keep_gathered": True, "microbatches": 2},
    "tp=2,sp=2": {"attention": "ulysses"},
    "dp=2,sp=2": {"attention": "ring"},
    "pp=2,fsdp=2": {},
}
VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up_proj, self.down_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.head_width = min(64, width // 4)

    def forward(self, x):
        normed = self.norm(x)
        layers = (self.q_proj, self.k_proj, self.v_proj)
        heads = (layer(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for layer in layers)
        x = x + self.o_proj(functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down_proj(functional.gelu(self.up_proj(self.norm(x))))


class Model(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, input_ids):
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def loss_of(logits, batch):
    return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def batch_of(samples, length):
    return dict(zip(("input_ids", "labels"), torch.randint(VOCABULARY, (2, samples, length)), strict=True))


def plain_step(model, batch, dtype=None):
    batch = {key: value.cuda() for key, value in batch.items()}
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        loss = loss_of(model(batch["input_ids"]), batch)
    loss.backward()
    return loss


def trained(model, batch, step):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(2):  # the second prefetches
        losses.append(step(model, batch).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def train_on_meshes(rank, plain, batch):
    found = {}
    for mesh, options in MESHES.items():
        model = sw.parallelize(copy.deepcopy(plain), sw.make_mesh(mesh), **options)
        losses = trained(model, batch, lambda model, batch: model.forward_backward(batch, loss_fn=loss_of))
        found[mesh] = losses, model.full_state_dict()
    return found


def agrees(name, found, expected, tolerance):
    try:
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_device=False)
    except AssertionError as error:
        print(f"WRONG  {name}: {error}", flush=True)
        return False
    print(f"right  {name}", flush=True)
    return True


def check_axes():
    model, batch = Model(32, 2), batch_of(7, 12)
    ranks = sw.launch(train_on_meshes, (model, batch), ranks=4, timeout=120)
    expected = trained(model.cuda(), batch, plain_step), model.state_dict()
    return [agrees(mesh, [found[mesh] for found in ranks], [expected] * 4, 1e-4) for mesh in MESHES]


def check_dropout():
    def on(device, dtype):
        def run(rank):
            torch.manual_seed(0)
            x = sw.distribute_tensor(torch.randn(9, 500).to(dtype), sw.DeviceMesh(device, [0, 1]), [sw.Shard(1)])
            return functional.dropout(x, 0.3).full_tensor()

        return sw.simulate(run, ranks=2)

    return [
        agrees(f"dropout, {dtype}", on("cuda", dtype), on("cpu", dtype), 0) for dtype in (torch.float32, torch.bfloat16)
    ]


def attention(query, key, value, mask=None):
    leaves = [each.detach().requires_grad_() for each in (query, key, value)]
    output = functional.scaled_dot_product_attention(*leaves, mask, is_causal=mask is None, enable_gqa=True)
    output.backward(query)
    return [output.detach(), *(each.grad for each in leaves)]


def on_ring(operands, mask=None):
    """Two simulated ranks take turns, so together they do the work of one plain call."""

    def run(rank):
        mesh = sw.DeviceMesh("cuda", [0, 1])
        with attention_method("ring"):
            found = attention(
                *(sw.distribute_tensor(each, mesh, [sw.Shard(2)], src_data_rank=None) for each in operands), mask
            )
        return [each.full_tensor() for each in found]

    return sw.simulate(run, ranks=2)[0]


def attention_operands(length, dtype):
    return [torch.randn(1, heads, length, 64, device="cuda").to(dtype) for heads in (8, 2, 2)]


def check_ring():
    results, length = [], 151
    for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 0.1)):
        for name, mask in (("causal", None), ("masked", torch.rand(length, length, device="cuda") < 0.5)):
            operands = attention_operands(length, dtype)
            found, expected = on_ring(operands, mask), attention(*(each.double() for each in operands), mask)
            results.append(agrees(f"ring, {name}, {dtype}", [each.double() for each in found], expected, tolerance))
    return results


def compare_times(name, ours, plain, rounds):
    """They take turns. The first two rounds compile and allocate."""
    times = ([], [])
    for _ in range(2 + rounds):
        for found, function in zip(times, (ours, plain), strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            function()
            torch.cuda.synchronize()
            found.append(1e3 * (time.perf_counter() - start))
    print(f"| {name} | {' | '.join(f'{statistics.median(found[2:]):.3f}' for found in times)} |", flush=True)


def time_all(small):
    width, layers, length, tokens, rounds = (32, 2, 16, 64, 1) if small else (1024, 8, 1024, 32768, 10)
    print("\n| Forward and backward | shardwise, ms | Plain PyTorch, ms |\n|---|---|---|")
    mesh, plain, batch = sw.make_mesh(dp=1), Model(width, layers).cuda(), batch_of(8, length)
    model = sw.parallelize(copy.deepcopy(plain), mesh, compute_dtype=torch.bfloat16)
    compare_times(
        f"A bfloat16 step of {layers} layers, {width} wide, on 8 x {length} tokens",
        lambda: model.forward_backward(batch, loss_fn=loss_of),
        lambda: plain_step(plain, batch, torch.bfloat16),
        rounds,
    )

    def dropout(x):
        functional.dropout(x.detach().requires_grad_(), 0.1).backward(x)

    x = torch.randn(tokens, width, device="cuda").bfloat16()
    sharded = sw.distribute_tensor(x, mesh, [sw.Shard(0)])
    compare_times(f"Dropout of {tokens} x {width}", lambda: dropout(sharded), lambda: dropout(x), rounds)
    operands = attention_operands(tokens, torch.bfloat16)
    compare_times(
        f"Causal ring attention, {tokens} tokens", lambda: on_ring(operands), lambda: attention(*operands), rounds
    )


def wait_for_autograd():
    """Autograd's device thread frees a backward's Python objects late, which aborts a process that is exiting.

    It takes its tasks in order. This one goes round `backward`, which would give it a context to free. Keep the result.
    """
    output, gradient = torch.ones((), device="cuda", requires_grad=True).clone(), torch.ones((), device="cuda")
    torch.autograd.Variable._execution_engine.run_backward((output,), (gradient,), True, False, (), True, True)
    return output, gradient


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--small", action="store_true", help="time tiny sizes, which only shows that the timings run")
    options = options.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} in {sys.executable} sees no GPU. Name another Python with PYTHON=.")
    print(f"PyTorch {torch.__version__} on {torch.cuda.device_count()} x {torch.cuda.get_device_name()}", flush=True)
    torch.manual_seed(0)
    results = [*check_axes(), *check_dropout(), *check_ring()]
    time_all(options.small)
    return all(results)


if __name__ == "__main__":
    right = main()
    kept = wait_for_autograd()
    sys.exit(not right)
