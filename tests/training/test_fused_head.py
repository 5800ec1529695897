import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise.tensor import softmax_terms
from shardwise.training.fsdp.prefetch import saving_notes
from shardwise.training.multiplications import counting
from shardwise.training.plan import Options, make_plan
from tests.models import ranks_of
from tests.training import small

WORDS, WIDTH = 1300, 6
CLASS_WEIGHTS = torch.linspace(0.1, 3, WORDS, dtype=torch.float64)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Three chunks, of which backward computes some again."""
    monkeypatch.setattr(softmax_terms, "_CPU_CHUNK", 1)
    monkeypatch.setattr(softmax_terms, "_ALWAYS_KEPT", 1)


class Speller(nn.Module):
    def __init__(self, head="own"):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(small.Layer() for _ in range(3))
        self.kind = head
        if head != "matmul":
            self.head = nn.Linear(WIDTH, WORDS, bias=head == "own").requires_grad_(head != "frozen")
        if head == "tied":
            self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return x @ self.embedding.weight.T if self.kind == "matmul" else self.head(x)


def words(rows=7, length=6):
    tokens, labels = torch.randint(WORDS, (2, rows, length), generator=torch.Generator().manual_seed(1))
    ignored = torch.arange(length) >= torch.arange(rows)[:, None]  # the first rank of three has hardly a target
    return {"tokens": tokens, "labels": labels.masked_fill(ignored, -100)}


def flat(logits, batch, **how):
    return F.cross_entropy(logits.view(-1, WORDS), batch["labels"].view(-1), **how)


def shifted(logits, batch):
    return F.cross_entropy(logits[:, :-1].contiguous().view(-1, WORDS), batch["labels"][:, 1:].reshape(-1))


FUSED = {
    "plain": flat,
    "shifted": shifted,
    "reshaped": lambda x, batch: F.cross_entropy(x[..., 1:, :].reshape(-1, WORDS), batch["labels"][:, :-1].flatten()),
    "classes second": lambda x, batch: F.cross_entropy(x.permute(0, 2, 1)[..., 1:], batch["labels"][:, 1:]),
    "soft-capped": lambda x, batch: flat(torch.tanh(x / 0.7) * 0.7, batch),
    "scaled and summed": lambda x, batch: flat(3 * x, batch, reduction="sum") / 9,
    "smoothed and weighted": lambda x, batch: flat(x, batch, weight=CLASS_WEIGHTS, label_smoothing=0.2),
    "weighted by token": lambda x, batch: (flat(x, batch, reduction="none") * batch["tokens"].flatten()).mean(),
}


def written(logits, batch):
    view, half = logits.view(-1, WORDS), logits / 2
    view.mul_(3)
    return flat(logits, batch) + flat(half, batch)


def hooked_after(logits, batch):
    loss = flat(logits * 2, batch)
    logits.register_hook(lambda gradient: gradient.clamp(min=-0.01))
    return loss


def hooked_and_used_after(logits, batch):
    """The hook must see the sum of both gradients."""
    capped = torch.tanh(logits)
    loss = shifted(capped, batch)
    logits.register_hook(lambda gradient: gradient.clamp(min=-0.01))
    return loss + capped.logsumexp(-1).square().mean()


def written_after(logits, batch):
    return flat(logits, batch) + logits.div_(2).square().mean()


COMPUTED = {
    "hooked and used after the loss": hooked_and_used_after,
    "written to after the loss": written_after,
    "z-loss": lambda x, batch: flat(x, batch) + x.logsumexp(-1).square().mean(),
    "twice": lambda x, batch: flat(x, batch) + shifted(x, batch),
    "some classes": lambda x, batch: F.cross_entropy(x[..., 2:].flatten(0, 1), batch["tokens"].flatten() % 7),
    "written to": written,
    "hooked after the loss": hooked_after,
    "checkpointed": lambda x, batch: checkpoint(flat, x, batch, use_reentrant=False),
}
VOCABULARY = {"head.weight": sw.Shard(0), "embedding.weight": sw.Shard(0)}


@pytest.mark.parametrize("mesh", ["dp=3", "fsdp=2,sp=2", "tp=3", "pp=2"])
@pytest.mark.parametrize("name", FUSED | COMPUTED)
def test_any_loss_gives_the_one_device_step(name, mesh):
    options = {"plan": VOCABULARY} if "tp" in mesh else {}
    small.assert_step_matches(small.seeded(Speller, "tied"), words(), mesh, (FUSED | COMPUTED)[name], **options)


@pytest.mark.parametrize("head", ["own", "tied", "frozen", "matmul"])
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("dp=2", {"microbatches": 3}),
        ("fsdp=3", {"microbatches": 2, "recompute": True}),
        ("dp=2,tp=2", {}),
        ("pp=2", {"schedule": "zero-bubble"}),
    ],
)
def test_any_head_gives_the_one_device_step(head, mesh, options):
    small.assert_step_matches(small.seeded(Speller, head), words(rows=5), mesh, FUSED["soft-capped"], **options)


def test_nothing_is_mistaken_for_a_gathered_bias_that_has_been_freed():
    """FSDP knows its weights by id, and the fused loss saves its tensors after the head has returned."""
    values = [torch.zeros(3) for _ in range(100)]
    ids, hooks = set(map(id, values)), saving_notes(None, None, values)
    del values
    reborn = [each for each in [torch.ones(3) for _ in range(1000)] if id(each) in ids]
    assert reborn and all(hooks.unpack_hook(hooks.pack_hook(each)) is each for each in reborn)


def multiplications(model, batch, mesh, loss_fn, **options):
    def step(rank, model):
        model = sw.parallelize(model, sw.make_mesh(mesh), **options)
        with counting() as count:
            model.forward_backward(batch, loss_fn=loss_fn)
        return count.total

    return sum(sw.simulate(step, (model,), ranks=ranks_of(mesh)))


def test_few_logits_on_a_rank_are_simply_computed(monkeypatch):
    model, batch = small.seeded(Speller), words(rows=8)
    monkeypatch.setattr("shardwise.tensor.lazy_logits._FEWEST_LOGITS", batch["labels"].numel() * WORDS)
    one, two = (multiplications(model, batch, mesh, flat) for mesh in ("dp=1", "dp=2"))
    assert one < two == 3 * batch["labels"].numel() * WIDTH * (3 * WIDTH + WORDS)


@pytest.mark.parametrize(
    ("name", "head", "mesh", "options"),
    [
        *((name, "own", "dp=2", {}) for name in FUSED),
        ("plain", "matmul", "dp=2", {}),
        ("plain", "tied", "fsdp=2", {"microbatches": 2}),
        ("shifted", "own", "sp=2", {}),
        ("soft-capped", "own", "tp=2", {"plan": VOCABULARY}),
        ("plain", "own", "pp=2", {}),
    ],
)
def test_ignored_targets_cost_the_head_nothing(name, head, mesh, options):
    batch = words()
    batch["labels"][:] = -100
    batch["labels"][-1, 2] = 5
    found = multiplications(small.seeded(Speller, head), batch, mesh, FUSED[name], **options)
    trunk = 2 * 3 * 3 * batch["tokens"].numel() * WIDTH * WIDTH
    assert 3 * WORDS * WIDTH <= found <= 3 * WORDS * WIDTH + trunk


def test_the_logits_are_never_whole_in_memory():
    def step(rank, model):
        model, saved = sw.parallelize(model, sw.make_mesh("dp=1")), []

        def loss_fn(logits, batch):
            loss = flat(logits, batch)
            saved.append(logits._lazy is not None)
            return loss

        with torch.profiler.profile(profile_memory=True) as profile:
            model.forward_backward(batch, loss_fn=loss_fn)
        return saved, max(event.self_cpu_memory_usage for event in profile.events())

    batch = words(rows=40)
    ((lazy, largest),) = sw.simulate(step, (small.seeded(Speller),), ranks=1)
    assert lazy == [True] and 0 < largest <= 240 * 512 * 8


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2", "tp=2"])
def test_logits_that_are_read_after_the_optimizers_step_are_those_of_the_old_weights(mesh):
    def run(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0, fused=True)
        logits = model(batch["tokens"])
        flat(logits, batch).backward()
        optimizer.step()
        return small.whole(logits.detach()), small.gradients(model)

    model, batch = small.seeded(Speller, "tied"), words()
    found = sw.simulate(lambda rank, model: run(sw.parallelize(model, sw.make_mesh(mesh))), (model,), ranks=2)
    torch.testing.assert_close(found, [run(copy.deepcopy(model))] * 2, **small.EXACT)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2"])
def test_the_heads_operands_may_change_before_the_loss(mesh):
    class Restless(Speller):
        def forward(self, tokens):
            hidden = self.embedding(tokens) * 1
            logits = self.head(hidden)
            hidden.zero_()
            self.head.weight.data.mul_(2)
            return logits

    def run(model):
        return model.evaluate(batch, loss_fn=flat)

    model, batch = small.seeded(Restless), words()
    found = sw.simulate(lambda rank, model: run(sw.parallelize(model, sw.make_mesh(mesh))), (model,), ranks=2)
    with torch.no_grad():
        torch.testing.assert_close(found, [flat(model(batch["tokens"]), batch)] * 2, **small.EXACT)


def test_a_gradient_penalty_and_a_gradient_that_is_retained_after_the_loss():
    def run(model):
        loss = FUSED["soft-capped"](model(batch["tokens"]), batch)
        (gradient,) = torch.autograd.grad(loss, model.embedding.weight, create_graph=True)
        gradient.square().sum().backward()
        logits = model(batch["tokens"])
        loss = shifted(logits, batch)
        logits.retain_grad()
        loss.backward()
        return small.whole(logits.grad), small.gradients(model)

    model, batch = small.seeded(Speller, "tied"), words()
    found = sw.simulate(lambda rank, model: run(sw.parallelize(model, sw.make_mesh("dp=2"))), (model,), ranks=2)
    torch.testing.assert_close(found, [run(copy.deepcopy(model))] * 2, **small.EXACT)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2"])
def test_the_gradient_of_the_logits_and_of_what_was_made_of_them(mesh):
    def run(model):
        logits = model(batch["tokens"])
        capped = torch.tanh(logits)
        rows = capped.view(-1, WORDS)
        loss = flat(rows, batch)
        found = torch.autograd.grad(loss, [logits, capped, rows], create_graph=True)
        penalty = found[0].square().sum()
        found += torch.autograd.grad(penalty, logits, retain_graph=True)
        (loss + penalty).backward()
        logits = model(batch["tokens"])
        flat(logits, batch).backward(inputs=[logits])
        return [small.whole(each.detach()) for each in (*found, logits.grad)], small.gradients(model)

    model, batch = small.seeded(Speller, "tied"), words()
    found = sw.simulate(lambda rank, model: run(sw.parallelize(model, sw.make_mesh(mesh))), (model,), ranks=2)
    torch.testing.assert_close(found, [run(copy.deepcopy(model))] * 2, **small.EXACT)


@pytest.mark.parametrize("read_first", [False, True])
def test_a_loss_that_is_kept_does_not_keep_the_logits(read_first):
    def run(rank, model):
        logits = sw.parallelize(model, sw.make_mesh("dp=1"))(batch["tokens"])
        loss = FUSED["soft-capped"](logits, batch)
        if read_first:
            logits.argmax(-1)
        loss.backward()
        memory = StorageWeakRef(logits.to_local().untyped_storage())
        del logits
        return memory.expired()

    batch = words()
    assert sw.simulate(run, (small.seeded(Speller),), ranks=1) == [True]


def test_a_late_write_to_one_of_two_views_of_the_logits_is_refused():
    def loss_fn(logits, batch):
        rows = logits.view(-1, WORDS)
        loss = flat(rows, batch)
        rows.mul_(2)
        return loss + logits.square().mean()

    with pytest.raises(sw.RankError, match="changed in place after their cross-entropy"):
        small.step_on_mesh(small.seeded(Speller), words(), "dp=1", loss_fn)


@pytest.mark.parametrize("mesh", ["dp=2", "fsdp=2", "pp=2"])
def test_logits_are_read_without_gradients(mesh):
    def loss_fn(logits, batch):
        return flat(logits, batch) + (logits.argmax(-1) % 7).double().mean()

    def run(rank, model):
        return sw.parallelize(model, sw.make_mesh(mesh)).evaluate(batch, loss_fn=loss_fn)

    model, batch = small.seeded(Speller), words()
    found = sw.simulate(run, (model,), ranks=2)
    torch.testing.assert_close(found, [loss_fn(model(batch["tokens"]), batch).detach()] * 2, **small.EXACT)


def test_one_rank_may_look_at_its_logits():
    def loss_fn(logits, batch):
        if isinstance(logits, sw.DTensor) and not sw.rank():
            logits.to_local()
        return flat(logits, batch)

    small.assert_step_matches(small.seeded(Speller), words(), "fsdp=2,tp=2", loss_fn, plan=VOCABULARY)


def test_banned_words_and_large_logits():
    model = small.seeded(Speller)
    with torch.no_grad():
        model.head.bias.sub_(1e4)[:600] = -torch.inf
    batch = words()
    batch["labels"] = batch["labels"].where(batch["labels"] < 0, batch["labels"].clamp(min=600))
    small.assert_step_matches(model, batch, "dp=2", flat)


def test_a_target_past_the_classes_is_refused():
    batch = words()
    batch["labels"][-1, 0] = WORDS
    with pytest.raises(sw.RankError, match=f"Target {WORDS} is out of bounds"):
        small.step_on_mesh(small.seeded(Speller), batch, "dp=1", flat)


def test_mixed_precision_is_as_near_to_float64_as_with_whole_logits():
    def error(loss_fn):
        (loss, found), _ = small.step_on_mesh(model, batch, "fsdp=2", loss_fn, compute_dtype=torch.bfloat16)
        assert loss.dtype == torch.float32
        return (found["embedding.weight"] - exact).norm()

    model, batch = small.seeded(Speller, "tied"), words()
    exact = small.plain_step(model, batch, flat)[1]["embedding.weight"]
    model.float()
    assert error(flat) < 1.2 * error(lambda logits, batch: flat(logits + torch.zeros(()), batch))


def test_a_pipeline_gives_the_last_stage_more_blocks_when_few_tokens_have_a_target():
    def blocks_of_last_stage(batch):
        plan = make_plan(model, {"pp": 2}, Options(sample=batch))
        return sum(plan.split.stage_of.values())

    model, batch = small.seeded(Speller), words()
    model.layers = nn.ModuleList(small.seeded(small.mlp, 100) for _ in range(6))
    few = batch["labels"].where(batch["labels"] > 1200, -100)
    assert blocks_of_last_stage(batch | {"labels": batch["tokens"]}) == 2
    assert blocks_of_last_stage(batch | {"labels": few}) == 3
