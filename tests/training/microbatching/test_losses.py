import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from tests import models
from tests.tensor.oracle import Boxed
from tests.training import small
from tests.training.microbatching.oracle import MESHES, assert_steps_match


def data(seed=1):
    batch, generator = small.tagging(8, seed=seed), torch.Generator().manual_seed(seed)
    rewards = torch.randn(8, dtype=torch.float64, generator=generator) * (torch.arange(8) > 2)
    return batch | {"mask": (batch["labels"] >= 0).double(), "rewards": rewards, "count": 17}


def tokens(out, b):
    return F.cross_entropy(out.transpose(1, 2), b["labels"], reduction="none")


def scores(out, b):
    return -tokens(out, b).sum(1)


def grpo(out, b):
    groups = b["rewards"].view(2, 4)
    advantages = ((groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1)
    logps = -tokens(out, b)
    losses = -(logps - logps.detach()).exp() * advantages[:, None]
    return ((losses * b["mask"]).sum(1) / b["mask"].sum(1).clamp(min=1)).mean()


def masked_in_place(out, b):
    labels = b["tokens"].clone()
    labels[b["mask"] == 0] = -100
    return F.cross_entropy(out.transpose(1, 2), labels)


def scaled_in_a_list(out, b):
    weights = [b["mask"].clone(), b["rewards"].abs()]
    torch._foreach_mul_(weights, 3.0)
    return tokens(out, b).sum() / (weights[0].sum() + weights[1].sum())


def added_in_place(out, b):
    loss = ce(out, b)
    loss += 0.1 * out.logsumexp(-1).square().mean()
    loss /= 2
    return loss


def into_a_plain_tensor(out, b):
    loss = torch.zeros((), dtype=torch.float64)
    loss += ce(out, b)
    return loss


def dice(out, b):
    p = out.sigmoid()[..., 0]
    return 1 - 2 * (p * b["mask"]).sum() / (p.sum() + b["mask"].sum())


def contrastive(out, b):
    logits, matches = out[:, 0] @ out[:, 1].t(), torch.arange(len(out))
    return F.cross_entropy(logits, matches) + F.cross_entropy(logits.t(), matches)


def dpo(out, b):
    chosen, rejected = scores(out, b).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def hooked(hook):
    def loss_fn(out, b):
        out = out * 1
        out.register_hook(hook)
        return ce(out, b)

    return loss_fn


def gradient_penalty(out, b):
    (gradient,) = torch.autograd.grad(ce(out, b).sqrt(), out, create_graph=True)
    return gradient.square().sum()


def written_through_a_view(out, b):
    values = scores(out, b).clone()
    first, second = values[:4], values[4:]
    values[:4] += second
    return first.square().mean()


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, norm := x.square().sum().sqrt())
        return norm

    @staticmethod
    def backward(ctx, grad):
        x, norm = ctx.saved_tensors
        return grad * x / norm


ce = small.cross_entropy
ONE_PASS = {
    "hinge": lambda out, b: (1 - scores(out, b) * b["rewards"]).relu().mean(),
    "grpo": grpo,
    "sum over a constant": lambda out, b: tokens(out, b).sum() / 128,
    "sum over a given count": lambda out, b: tokens(out, b).sum() / b["count"],
    "mean times len": lambda out, b: ce(out, b) * len(out),
    "mean plus sum": lambda out, b: ce(out, b) + 1e-3 * out.square().sum(),
    "stacked means": lambda out, b: torch.stack([ce(out, b), ce(out[:, 1:], {"labels": b["labels"][:, :-1]})]).mean(),
    "z-loss in place": added_in_place,
    "labels masked in place": masked_in_place,
    "two masked means": lambda out, b: ((tokens(out, b) + out[..., 0]) * b["mask"] / b["mask"].sum()).sum(),
    "count as a number": lambda out, b: tokens(out, b).sum() / max(b["mask"].sum().item(), 1),
    "selected logits": lambda out, b: F.cross_entropy(out[b["labels"] >= 0], b["labels"][b["labels"] >= 0]),
    "weights by position": lambda out, b: (scores(out, b) * torch.arange(len(out))).sum(0, keepdim=True),
    "softmax of rewards": lambda out, b: (scores(out, b) * b["rewards"].softmax(0)).sum(),
    "first samples only": lambda out, b: scores(out, b)[:3].mean(),
    "batchmean": lambda out, b: F.kl_div(
        out.log_softmax(-1), out.detach().roll(1, -1).softmax(-1), reduction="batchmean"
    ),
    "boxed operands": lambda out, b: (scores(out, b) * Boxed(b["rewards"])).mean() * Boxed(0.5),
    "clamped gradients": hooked(lambda grad: grad.clamp(-0.01, 0.01)),
}
TOTALS_FIRST = {
    "root": lambda out, b: ce(out, b).sqrt(),
    "clamp": lambda out, b: ce(out, b).clamp(min=3.5),
    "dice": dice,
    "total as alpha": lambda out, b: torch.add(ce(out, b), out.mean(), alpha=ce(out, b).detach()),
    "entropy of the mean": lambda out, b: ce(out, b) + torch.special.entr(out.softmax(-1).mean((0, 1))).sum(),
    "over itself": lambda out, b: ce(out, b) / ce(out, b).detach(),
    "branch on the loss": lambda out, b: ce(out, b) * (2 if ce(out, b) > 1 else 3),
    "count from the output": lambda out, b: out.relu().sum() / (out > 0).sum(),
    "detached baseline": lambda out, b: (scores(out, b) - scores(out, b).mean().detach()).square().mean(),
    "into a plain tensor": into_a_plain_tensor,
    "scaled in a list": scaled_in_a_list,
    "boxed factor": lambda out, b: small.whole(ce(out, b)).sqrt() * Boxed(ce(out, b)),
    "gathered by hand": lambda out, b: small.whole(scores(out, b)).cumsum(0).square().mean(),
}
GATHERED = {
    "dpo": dpo,
    "contrastive": contrastive,
    "variance": lambda out, b: (scores(out, b) - scores(out, b).mean()).square().mean(),
    "std": lambda out, b: scores(out, b).std(),
    "hardest": lambda out, b: tokens(out, b).amax(0).mean() + out.max(),
    "all pairs": lambda out, b: (scores(out, b)[:, None] - scores(out, b)[None]).sigmoid().triu().mean(),
    "selected by the output": lambda out, b: out[out > 0].mean(),
}
AT_ONCE = {
    "normalized gradients": hooked(lambda grad: grad / grad.norm()),
    "gradient penalty": gradient_penalty,
    "checkpointed": lambda out, b: checkpoint(lambda x: ce(x, b).exp(), out, use_reentrant=False),
    "custom function": lambda out, b: Norm.apply(out),
    "written through a view": written_through_a_view,
}


def cost_of(loss_fn, mesh, options):
    return assert_steps_match(small.seeded(small.Tagger), [data(1), data(2)], mesh, loss_fn, **options)


@pytest.mark.parametrize(("mesh", "options"), MESHES)
@pytest.mark.parametrize("name", ONE_PASS)
def test_a_loss_that_is_linear_in_its_sums_takes_one_pass(name, mesh, options):
    assert cost_of(ONE_PASS[name], mesh, options) == (3, [])


@pytest.mark.parametrize(("mesh", "options"), MESHES)
@pytest.mark.parametrize("name", TOTALS_FIRST)
def test_a_curve_of_sums_gets_its_totals_first(name, mesh, options):
    cost = cost_of(TOTALS_FIRST[name], mesh, options)
    assert cost.forwards in (6, 9) and not cost.warnings


@pytest.mark.parametrize(("mesh", "options"), MESHES)
@pytest.mark.parametrize("name", GATHERED)
def test_a_loss_that_relates_samples_gathers_only_its_own_inputs(name, mesh, options):
    forwards, (warning,) = cost_of(GATHERED[name], mesh, options)
    assert forwards == 6
    assert f"{__file__}:" in warning and "runs forward twice" in warning and "weight_fn" in warning


@pytest.mark.parametrize(("mesh", "options"), MESHES)
@pytest.mark.parametrize("name", AT_ONCE)
def test_what_cannot_be_taken_apart_runs_at_once(name, mesh, options):
    forwards, (warning,) = cost_of(AT_ONCE[name], mesh, options)
    assert forwards == 1 and "all at once" in warning


@pytest.mark.parametrize("schedule", ["gpipe", "interleaved-1f1b", "zero-bubble", "zbv"])
@pytest.mark.parametrize("loss_fn", [grpo, dice, dpo, gradient_penalty])
def test_every_schedule(loss_fn, schedule):
    assert_steps_match(small.seeded(small.Tagger, 4), [data()], "pp=2", loss_fn, microbatches=5, schedule=schedule)


@pytest.mark.parametrize("mesh", ["fsdp=3", "tp=2,sp=2", "dp=2,fsdp=2"])
@pytest.mark.parametrize("loss_fn", [grpo, dice, dpo, contrastive])
def test_beside_every_other_axis(loss_fn, mesh):
    plan = {"embedding.weight": sw.Shard(0)} if "tp" in mesh else None
    options = {"microbatches": 2, "plan": plan, "recompute": True, "seq_dims": {"tokens": 1, "labels": 1}}
    assert_steps_match(small.seeded(small.Tagger), [data()], mesh, loss_fn, **options)


def test_a_penalty_on_weights_counts_once():
    class Penalised(small.Tagger):
        def forward(self, tokens):
            return super().forward(tokens), self.embedding.weight.square().sum()

    def loss_fn(out, b):
        return ce(out[0], b) * out[1] + out[1]

    assert assert_steps_match(small.seeded(Penalised), [data()], "dp=2", loss_fn, microbatches=3) == (3, [])


@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": None}, {"num_items_in_batch": 9}])
@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_the_models_own_losses_take_one_pass(name, extra):
    batches = [models.batch(name) | extra]
    cost = assert_steps_match(models.build(name, layers=2), batches, "pp=2", None, models.TOLERANCE)
    assert cost == (4, [])


def test_two_means_with_their_own_counts_take_one_pass():
    config = models.build("bert", layers=1).config
    batch = models.batch("bert") | {"next_sentence_label": torch.tensor([0, 1, -100, 1, 0, -100, 1])}
    model = small.seeded(hf.BertForPreTraining, config)
    assert assert_steps_match(model, [batch], "dp=2", None, microbatches=2) == (2, [])


@pytest.mark.parametrize("mesh", ["dp=2", "pp=2"])
def test_what_a_loss_logs_is_the_whole_batchs(mesh):
    def step(rank, model):
        numbers, tensors, total = [], [], 0

        def loss_fn(out, b):
            nonlocal total
            loss = ce(out, b)
            tensors.append((loss.detach().exp(), out.detach()))
            if rank == 1:
                numbers.append(loss.item())
            return loss

        model = sw.parallelize(model, sw.make_mesh(mesh), microbatches=3)
        loss = model.forward_backward(data(), loss_fn=loss_fn)
        for perplexity, logits in tensors:
            assert perplexity.item() == pytest.approx(loss.exp().item())
            with pytest.raises(sw.ShardwiseError, match="one microbatch's part"):
                logits.full_tensor()
        assert numbers == pytest.approx([loss.item()] * len(numbers)) and bool(numbers) == (rank == 1)
        return loss, small.gradients(model)

    model = small.seeded(small.Tagger)
    small.assert_same_step(sw.simulate(step, (model,), ranks=2), small.plain_step(model, data(), ce))


def test_a_teacher_on_the_same_mesh_joins_the_step():
    def distil(teacher):
        def loss_fn(out, b):
            with torch.no_grad():
                target = teacher(b["tokens"])
            return F.mse_loss(out, target)

        return loss_fn

    def step(rank, model, teacher, mesh):
        model, teacher = (sw.parallelize(each, sw.make_mesh(mesh), microbatches=2) for each in (model, teacher))
        with sw.record() as log:
            loss = model.forward_backward(data(), loss_fn=distil(teacher))
        assert len(log) < 40
        return loss, small.gradients(model)

    model, teacher = small.seeded(small.Tagger), small.seeded(small.Tagger, 2)
    results = sw.simulate(step, (model, teacher, "fsdp=2"), ranks=2)
    small.assert_same_step(results, small.plain_step(model, data(), distil(teacher)))
    with pytest.raises(sw.RankError, match="Call it before the step"):
        sw.simulate(step, (model, teacher, "pp=2"), ranks=2)
