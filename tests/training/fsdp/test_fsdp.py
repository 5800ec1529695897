"""The fsdp axis, compute_dtype and recompute give the one-device answer, with the calls and the memory promised."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.pipelining import SplitPoint, pipeline
from shardwise.transport.simulated import SimulatedGroup
from tests import models


def rows(count=7, width=6):
    generator = torch.Generator().manual_seed(1)
    return {name: torch.randn(count, width, dtype=torch.float64, generator=generator) for name in ("x", "labels")}


def gradients(model):
    found = {name: each.grad for name, each in model.named_parameters()}
    return {name: each.full_tensor() if isinstance(each, sw.DTensor) else each for name, each in found.items()}


def assert_same_step(model, batch, mesh, step=None, **options):
    """Compares the loss, the gradients and the state after one backward of the ordinary loop."""

    def run(model):
        output = model(**batch) if step is None else step(model)
        loss = getattr(output, "loss", output)
        loss.backward()
        return loss.item(), gradients(model)

    def on_mesh(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh), **options)
        return *run(model), model.full_state_dict()

    results = sw.simulate(on_mesh, (model,), ranks=models.ranks_of(mesh))
    expected = *run(model), model.state_dict()
    for result in results:
        torch.testing.assert_close(result, expected, **models.TOLERANCE)


def lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))


class Net(nn.Module):
    """Blocks of the given kind, between a weight of the root's own and a head."""

    def __init__(self, block):
        super().__init__()
        torch.manual_seed(0)
        self.shift = nn.Parameter(torch.randn(1, 6))
        self.blocks = nn.ModuleList(block() for _ in range(2))
        self.head = nn.Linear(6, 6)
        self.double()

    def forward(self, x, labels):
        x = x + self.shift
        for block in self.blocks:
            x = block(x)
        return functional.mse_loss(self.head(x), labels)


class OddShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.single = nn.Parameter(torch.randn(1))
        self.wide = nn.Parameter(torch.randn(2, 1, 6, 3))
        self.empty = nn.Parameter(torch.zeros(0, 6))
        self.frozen = nn.Parameter(torch.randn(6, 6), requires_grad=False)
        self.unused = nn.Linear(6, 6)

    def forward(self, x):
        return (x @ self.frozen).tanh() * self.scale + self.single + self.wide.square().sum((0, 1, 3))


class Routed(nn.Module):
    """Only some ranks have rows for the expert, and the others take another branch."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(6, 6)

    def forward(self, x):
        def route(x, chosen, weight):
            return x + chosen * functional.linear(x, weight) if chosen.any() else x * 1

        chosen = torch.zeros_like(x)
        chosen[0] = 1
        return sw.local_map(route, getattr(x, "placements", None))(x, chosen, self.expert.weight)


class Clamping(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)

    def forward(self, x):
        self.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


def writing_block():
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 6), nn.BatchNorm1d(6, momentum=None), nn.Linear(6, 6))


class NoBlocks(nn.Module):
    """Its layers are of different classes, or they would count as blocks."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(6, 5), nn.LayerNorm(5)
        self.double()

    def forward(self, x, labels):
        hidden = self.second(self.second(self.first(x)).tanh())
        output = checkpoint(lambda hidden: hidden.tanh() @ self.first.weight, hidden, use_reentrant=False)
        return functional.mse_loss(output, labels)


@pytest.mark.parametrize("name", ["bert", "vit", "t5"])
def test_other_architectures(name):
    models.assert_matches_one_device(name, "fsdp=2", shapes=models.SHAPES[:2])


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("fsdp=2", {"microbatches": 3}),
        ("fsdp=2", {"recompute": True}),
        ("pp=2", {"recompute": True}),
        ("pp=2,fsdp=2", {"schedule": "zero-bubble"}),
        ("pp=2,fsdp=2", {"schedule": "zbv", "recompute": True}),
        ("fsdp=2,tp=2", {"recompute": True}),
        ("fsdp=2,sp=2", {"recompute": True, "attention": "ring"}),
    ],
)
def test_options_on_every_axis(mesh, options):
    models.assert_matches_one_device("llama", mesh, shapes=models.SHAPES[:2], **options)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("block", [OddShapes, Routed, Clamping, writing_block])
def test_unusual_blocks(block, recompute):
    assert_same_step(Net(block), rows(), "fsdp=3", recompute=recompute)


def test_model_without_blocks():
    assert_same_step(NoBlocks(), rows(), "dp=2,fsdp=2")
    with pytest.warns(UserWarning, match="nothing is recomputed"):
        assert_same_step(NoBlocks(), rows(), "fsdp=2", recompute=True)


def test_second_derivatives():
    batch = rows()

    def gradient_penalty(model):
        (gradient,) = torch.autograd.grad(model(**batch), model.blocks[0].weight, create_graph=True)
        return gradient.square().sum()

    assert_same_step(Net(lambda: nn.Linear(6, 6)), batch, "fsdp=2", gradient_penalty)


@pytest.mark.parametrize(("name", "mesh"), [("llama", "fsdp=2"), ("t5", "fsdp=2"), ("llama", "sp=2")])
def test_recompute_in_the_ordinary_loop_with_the_cache_on(name, mesh):
    assert_same_step(models.build(name), models.batch(name), mesh, recompute=True, attention="ring")


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_model_s_own_checkpointing(reentrant):
    class Checkpointing(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    assert_same_step(Net(lambda: Checkpointing(nn.LayerNorm(6), nn.Linear(6, 6), nn.Tanh())), rows(), "fsdp=2")


def test_recompute_replays_dropout():
    def run(rank, recompute):
        model = sw.parallelize(models.build("gpt2", dropout=0.3), sw.make_mesh(fsdp=2), recompute=recompute)
        torch.manual_seed(0)
        model(**models.batch("gpt2")).loss.backward()
        model.forward_backward(models.batch("gpt2"))
        return gradients(model)

    torch.testing.assert_close(sw.simulate(run, (True,), ranks=2), sw.simulate(run, (False,), ranks=2))


def test_recompute_keeps_fewer_activations():
    def saved_elements(rank, recompute):
        model, sizes = sw.parallelize(models.build("llama"), sw.make_mesh(dp=1), recompute=recompute), []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()), lambda _: None):
            model(**models.batch("llama"))
        return sum(sizes)

    assert sw.simulate(saved_elements, (True,), ranks=1)[0] < sw.simulate(saved_elements, (False,), ranks=1)[0] / 4


@pytest.mark.parametrize("mesh", ["fsdp=3", "pp=2,fsdp=2", "fsdp=2,tp=2"])
def test_lora(mesh):
    model, data = lora(models.build("llama", layers=2)), models.batches("llama")[:2]
    results = sw.simulate(models.train_on_mesh, (model, data, mesh, {"recompute": True}), ranks=models.ranks_of(mesh))
    torch.testing.assert_close(results[-1], models.train_plain(model, data), **models.TOLERANCE)


def test_generate():
    model, prompt = models.build("llama").eval(), models.batch("llama", rows=3)["input_ids"][:, :2]

    def generate(model):
        return model.generate(prompt, max_new_tokens=3, do_sample=False, pad_token_id=0)

    results = sw.simulate(lambda _, own: generate(sw.parallelize(own, sw.make_mesh(fsdp=2))), (model,), ranks=2)
    torch.testing.assert_close(results, [generate(model)] * 2)


@pytest.mark.parametrize("options", [{"recompute": True}, {"compute_dtype": torch.bfloat16}])
def test_pipe(options):
    model, batch = Net(lambda: nn.Linear(6, 6)).float(), {key: value.float() for key, value in rows().items()}
    pipe = pipeline(model, (), batch, {"blocks.1": SplitPoint.BEGINNING})

    def run(rank, pipe):
        return models.train(sw.parallelize(pipe, sw.make_mesh(pp=2, fsdp=2), microbatches=2, **options), [batch])

    result = sw.simulate(run, (pipe,), ranks=4)[0]
    expected = models.train_plain(model, [batch], lambda model, batch: model(**batch))
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-5 if "recompute" in options else 2e-2)


def test_a_block_is_one_call_and_state_is_cut():
    def run(rank):
        model = sw.parallelize(models.build("llama"), sw.make_mesh(dp=2, fsdp=2))
        optimizer = torch.optim.AdamW(model.parameters())
        with sw.record() as log:
            model.forward_backward(models.batch("llama"))
            optimizer.step()
        for parameter in model.parameters():
            for tensor in (parameter, parameter.grad, optimizer.state[parameter]["exp_avg"]):
                assert tensor.to_local().numel() <= 0.55 * parameter.numel()
        return [event.op for event in log if event.nbytes > 140]

    ops = sw.simulate(run, ranks=4)[0]
    # Four blocks, the embedding, the norm and the head. Backward needs no embedding, and the head is still at hand.
    assert (ops.count("all_gather"), ops.count("reduce_scatter"), ops.count("all_reduce")) == (7 + 5, 7, 1)


def test_gathered_weights_are_freed(monkeypatch):
    gathered, most, gather = [], [], SimulatedGroup.all_gather

    def alive():
        return sum(storage() is not None for storage in gathered)

    def watched(group, xs, outs, *args, **kwargs):
        if group.index == 0:
            most.append(alive())
            gathered.append(weakref.ref(outs[0].untyped_storage()))
        gather(group, xs, outs, *args, **kwargs)

    def run(rank):
        model = sw.parallelize(models.build("llama"), sw.make_mesh(fsdp=2))
        loss = model(**models.batch("llama")).loss
        between = alive()
        loss.backward()
        return between, alive()

    monkeypatch.setattr(SimulatedGroup, "all_gather", watched)
    assert sw.simulate(run, ranks=2)[0] == (1, 0)
    assert len(most) == 12 and max(most) <= 1  # a simulated peer may still be inside the call before


@pytest.mark.parametrize(("mesh", "schedule"), [("fsdp=2", "1f1b"), ("pp=2,fsdp=2", "zero-bubble")])
def test_prefetching(monkeypatch, mesh, schedule):
    started = []

    def start_all_gather(group, xs, outs, counts, note=None):
        arrived = [torch.empty_like(out) for out in outs]
        group.all_gather(xs, arrived, counts, note)
        started.append(note)
        return lambda: [out.copy_(value) for out, value in zip(outs, arrived, strict=True)]

    monkeypatch.setattr(SimulatedGroup, "overlaps", lambda *_: True)
    monkeypatch.setattr(SimulatedGroup, "start_all_gather", start_all_gather)
    models.assert_matches_one_device("llama", mesh, schedule=schedule)
    assert started.count("model.layers.1") >= 2 * 2 * 2 - 2 * ("pp" in mesh)  # ranks, later steps and directions


@pytest.mark.parametrize("write", ["weight", "activation"])
def test_writes_before_backward_are_refused_as_on_one_device(write):
    def run(rank):
        model, outputs = sw.parallelize(Net(lambda: nn.Linear(6, 6)), sw.make_mesh(fsdp=2)), []
        model.blocks[0].register_forward_hook(lambda module, args, output: outputs.append(output))
        loss = model(**rows())
        with torch.no_grad():
            (model.blocks[1].weight if write == "weight" else outputs[0]).mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    sw.simulate(run, ranks=2)


@pytest.mark.parametrize(
    ("name", "mesh"),
    [("llama", "fsdp=2"), ("llama", "pp=2"), ("gpt2", "dp=2,tp=2"), ("llama", "sp=2"), ("vit", "fsdp=2")],
)
def test_bfloat16_computes_while_float32_is_kept_and_reduced(name, mesh):
    plain = models.build(name).float()
    batch = {key: value.float() if value.is_floating_point() else value for key, value in models.batch(name).items()}

    def run(rank, model):
        model, seen = sw.parallelize(model, sw.make_mesh(mesh), compute_dtype=torch.bfloat16, recompute=True), set()
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.register_forward_hook(lambda module, args, output: seen.add(output.dtype))
        loss = model.forward_backward(batch)
        assert seen == {torch.bfloat16}
        assert {(each.dtype, each.grad.dtype) for each in model.parameters()} == {(torch.float32, torch.float32)}
        return loss.item(), gradients(model)

    loss, found = sw.simulate(run, (plain,), ranks=models.ranks_of(mesh))[0]
    expected = plain(**batch).loss
    expected.backward()
    assert 0 < abs(loss - expected.item()) < 0.02
    wanted = torch.cat([plain.get_parameter(name).grad.flatten() for name in found])
    assert (torch.cat([each.flatten() for each in found.values()]) - wanted).norm() < 0.05 * wanted.norm()


def test_bfloat16_gathers_half_the_bytes_and_reduces_all():
    def traffic(rank, dtype):
        model = sw.parallelize(models.build("llama").float(), sw.make_mesh(fsdp=2), compute_dtype=dtype)
        with sw.record() as log:
            model.forward_backward(models.batch("llama"))
        return [sum(event.nbytes for event in log if event.op == op) for op in ("all_gather", "reduce_scatter")]

    full, half = (sw.simulate(traffic, (dtype,), ranks=2)[0] for dtype in (None, torch.bfloat16))
    assert half == [full[0] / 2, full[1]]


def test_bfloat16_with_float_inputs_and_batch_norm():
    model, batch = Net(writing_block).float(), {key: value.float() for key, value in rows().items()}
    expected = copy.deepcopy(model)(**batch)

    def run(rank, model):
        return sw.parallelize(model, sw.make_mesh(fsdp=2), compute_dtype=torch.bfloat16).forward_backward(batch)

    torch.testing.assert_close(sw.simulate(run, (model,), ranks=2)[0], expected.detach(), rtol=0.02, atol=0)


@pytest.mark.parametrize("options", [{"compute_dtype": torch.int8}, {"compute_dtype": "bf16"}, {"recompute": "yes"}])
def test_bad_options(options):
    def run(rank):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            sw.parallelize(NoBlocks(), sw.make_mesh(dp=1), **options)

    sw.simulate(run, ranks=1)


@pytest.mark.parametrize(("spec", "dtype"), [("fsdp=2", None), ("dp=2", torch.bfloat16)])
def test_a_shallow_copy_of_a_model_with_gathered_weights_is_refused_with_the_reason(spec, dtype):
    def work(rank):
        model = sw.parallelize(torch.nn.Sequential(torch.nn.Linear(2, 2)), sw.make_mesh(spec), compute_dtype=dtype)
        with pytest.raises(TypeError, match="cannot be pickled"):
            copy.copy(model)

    sw.simulate(work, ranks=2)
