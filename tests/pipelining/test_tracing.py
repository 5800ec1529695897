import copy
import dataclasses
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from shardwise._torch import settings
from shardwise.pipelining import SplitPoint, pipe_split, pipeline
from shardwise.pipelining.pipe import as_tuple


def rows(count, width=6):
    return torch.randn(count, width, dtype=torch.float64)


class Skipping(nn.Module):
    """A reused weight, a value and an input that skip a stage, and a reshape by the batch size."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Parameter(rows(6))
        self.first, self.second, self.unused = (nn.Linear(6, 6).double() for _ in range(3))
        self.register_buffer("offset", rows(1), persistent=False)
        self.constant = rows(1)

    def forward(self, x, y=None, scale=2.0):
        count = x.shape[0]
        skip = self.first(x @ self.shared) + self.offset
        pipe_split()
        x = self.second(skip.tanh()).view(count, 2, 3).transpose(1, 2).reshape(count * 6)
        pipe_split()
        return (x.view(count, 6) @ self.shared + skip) * y * self.constant * scale / count


class Calling(nn.Module):
    """Runs `function(self, *args)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.a, self.b = nn.Linear(6, 6).double(), nn.Linear(6, 6).double()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, *args):
        return self.function(self, *args)


def assert_matches(pipe, module, *args, **kwargs):
    """Compares the first output and every parameter's gradient with a copy of the module."""
    found = []
    for model in (copy.deepcopy(module), pipe):
        model.zero_grad()
        torch.manual_seed(1)
        output = model(*args, **kwargs)
        output = output if isinstance(output, torch.Tensor) else output[0]
        output.sin().sum().backward()
        found.append((output, {name: parameter.grad for name, parameter in model.named_parameters()}))
    torch.testing.assert_close(found[1], found[0])


@pytest.fixture(scope="module")
def skipping():
    torch.manual_seed(0)
    module = Skipping()
    return module, pipeline(module, (rows(4),), {"y": rows(4)})


@pytest.mark.parametrize("count", [1, 2, 4, 6, 7])
def test_values_and_gradients_at_any_batch_size(skipping, count):
    module, pipe = skipping
    assert pipe.num_stages == 3
    assert type(pipe(rows(count), rows(count))) is tuple
    assert_matches(pipe, module, rows(count), rows(count))
    assert_matches(pipe, module, y=rows(count), x=rows(count), scale=2.0)


def test_stages_keep_names_and_form_a_chain(skipping):
    module, pipe = skipping
    assert list(pipe.state_dict()) == list(module.state_dict())
    stages = [pipe.get_stage_module(index) for index in range(3)]
    assert [sorted(stage.state_dict()) for stage in stages] == [
        ["first.bias", "first.weight", "shared", "unused.bias", "unused.weight"],
        ["second.bias", "second.weight"],
        ["shared"],
    ]
    assert stages[0].shared is stages[2].shared is module.shared
    x, y = rows(3), rows(3)
    torch.testing.assert_close(stages[2](*stages[1](*stages[0](x, y=y))), module(x, y))
    with pytest.raises(ValueError, match="stages 0 to 2, not 3"):
        pipe.get_stage_module(3)
    with pytest.raises(TypeError, match="takes the 2 values"):
        stages[1](x)


def test_copies_and_pickles(skipping):
    module, pipe = skipping
    for double in (copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))):
        assert double.shared is not pipe.shared
        assert_matches(double, module, rows(5), rows(5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((rows(3), rows(3), 3.0), "scale as 2.0, but is called with 3.0"),
        ((rows(3),), "y as a tensor, but is called with None"),
        ((rows(3, 5), rows(3)), r"x.shape\[1\] == 6"),
        ((rows(3)[None], rows(3)), "x.ndim == 2"),
    ],
)
def test_calls_unlike_the_example_are_refused(skipping, arguments, message):
    with pytest.raises(ValueError, match=message):
        skipping[1](*arguments)


def test_reshape_by_len_of_an_input_with_other_strides():
    module = Calling(lambda m, x: m.a(x.contiguous().view(-1).view(len(x), -1)))
    assert_matches(pipeline(module, (rows(3),)), module, rows(6, 4).T)


def test_a_slice_may_shrink_to_one_row():
    module = Calling(lambda m, x: m.a(x)[1:].relu())
    assert_matches(pipeline(module, (rows(4),)), module, rows(2))


def test_traced_at_one_row():
    module = Skipping()
    assert_matches(pipeline(module, (rows(1), rows(1))), module, rows(5), rows(5))


def test_split_spec_both_modes_and_an_unchanged_module():
    module = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(6, 2))
    module.double()
    before = pickle.dumps(list(map(repr, map(vars, module.modules())))), copy.deepcopy(module.state_dict())
    spec = {"0": SplitPoint.BEGINNING, "1": SplitPoint.END, "2": SplitPoint.BEGINNING, "4": SplitPoint.BEGINNING}
    pipe = pipeline(module, (rows(4),), split_spec=spec)
    assert pickle.dumps(list(map(repr, map(vars, module.modules())))) == before[0]
    torch.testing.assert_close(module.state_dict(), before[1])
    assert pipe.num_stages == 3

    twin, x = copy.deepcopy(module), rows(5)
    twin(x)
    assert_matches(pipe, module, x)
    torch.testing.assert_close(pipe.state_dict(), twin.state_dict())
    assert_matches(pipe.eval(), twin.eval(), rows(1))
    assert module.training
    assert pipe.get_stage_module(1)(x.requires_grad_()).requires_grad  # in place, but not on the leaf


def regions(module, x):
    with torch.autocast("cpu", torch.bfloat16):
        with torch.no_grad():
            fixed = module.b(x)
            pipe_split()
            fixed = fixed + module.a(x)
        low = x.float() @ x.float().T
    return module.a(x) * fixed + low.sum() + torch.randn(6, dtype=x.dtype) + torch.tensor(float("inf")).clamp(max=1)


def recomputed(module, x):
    x = checkpoint(module.a, x, use_reentrant=False)
    pipe_split()
    return module.b(x)


def selected(module, x):
    kept = module.a(x)[x[:, 0] > -1]
    pipe_split()
    return module.b(kept) * x.max().item()


@torch.library.custom_op("shardwise_tests::reverse", mutates_args=())
def reverse(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


reverse.register_fake(torch.empty_like)
reverse.register_autograd(lambda _, gradient: -gradient)


def with_custom_op(module, x):
    x = reverse(module.a(x))
    pipe_split()
    return module.b(x)


@pytest.mark.parametrize("function", [regions, recomputed, selected, with_custom_op])
def test_what_a_forward_may_do(function):
    module = Calling(function)
    pipe = pipeline(module, (rows(4),))
    assert pipe.num_stages == 2
    assert_matches(pipe, module, rows(7))


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def test_containers_in_and_out():
    module = Calling(lambda m, pair, named: Pair(m.a(pair.left) - named["p"], {"q": named["q"], "n": len(pair.left.T)}))
    x = rows(2)
    pipe = pipeline(module, (Pair(x, "tag"), {"p": x, "q": x}))
    pair, named = Pair(rows(3), "tag"), {"q": rows(3), "p": rows(3)}
    torch.testing.assert_close(pipe(pair, named), (module(pair, named).left, {"q": named["q"], "n": 6}))


@pytest.mark.parametrize("example", [1, 2])
def test_a_forward_that_treats_one_sample_apart(example):
    def forward(m, x):
        hidden, extra = (m.b(x), x.sin()) if len(x) == 1 else (m.a(x), 1)
        pipe_split()
        return (m.a(hidden) if len(x) == 1 else hidden.tanh()) * extra

    def body(rank, pipe, x):
        sw.parallelize(pipe, sw.make_mesh(pp=2), microbatches=2)
        return pipe.forward_backward({"x": x}, loss_fn=lambda output, _: output[0].mean())

    class Module(Calling):
        def forward(self, x):
            return forward(self, x)

    module = Module(None)
    pipe = pickle.loads(pickle.dumps(pipeline(module, (rows(example),))))
    for x in (rows(1), rows(3)):
        assert_matches(pipe, module, x)
        handed_on = pipe.get_stage_module(0)(x)
        torch.testing.assert_close(pipe.get_stage_module(1)(*as_tuple(handed_on)), module(x))
    losses = sw.simulate(body, (pipe, x), ranks=2)
    torch.testing.assert_close(losses[0], module(x).mean())


@pytest.mark.parametrize(("limit", "example", "good", "bad"), [(4, 6, 9, 3), (2, 3, 4, 2), (2, 1, 2, 3)])
def test_a_branch_on_a_size_is_guarded(limit, example, good, bad):
    module = Calling(lambda m, x: m.a(x) if x.shape[0] > limit else m.b(x))
    pipe = pipeline(module, (rows(example),))
    assert_matches(pipe, module, rows(good))
    with pytest.raises(ValueError, match=r"holds only where args\[0\].shape\[0\]"):
        pipe(rows(bad))


def test_a_dtype_in_the_code_is_guarded():
    pipe = pipeline(Calling(lambda m, x: m.a(x.to(m.a.weight.dtype))), (rows(2).float(),))
    with pytest.raises(ValueError, match="Convert the module before"):
        pipe.float()(rows(2).float())


def test_a_mode_that_cannot_be_traced_fails_only_when_used():
    module = Calling(lambda m, x: m.a(x) if not m.training or x.sum() > 0 else x).eval()
    pipe = pipeline(module, (rows(2),))
    assert_matches(pipe, module, rows(3))
    with pytest.raises(ValueError, match=r"cannot run in train mode.*branches on a tensor's values"):
        pipe.train()(rows(3))


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


def assigns_buffer(module, x):
    module.count = module.count + 1
    return x


def writes_alias(module, x):
    x = module.a(x)
    part = x[:, :2]
    pipe_split()
    part.mul_(2)
    return x


def shares_written_buffer(module, x):
    x = x * module.count
    pipe_split()
    module.count.add_(1)
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: Reverse.apply(m.a(x)), "lose the backward of Reverse"),
        (lambda m, x: m.a(x).register_hook(print), "hook"),
        (lambda m, x: (x, object()), r"output\[1\] is a object"),
        (assigns_buffer, "assignment to the buffer count"),
        (writes_alias, "Stage 1 writes in place"),
        (shares_written_buffer, r"count is changed in place and used by stages \[0, 1\]"),
    ],
)
def test_what_a_trace_would_lose_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        pipeline(Calling(function), (rows(2),))


def test_bad_arguments():
    module, example = Skipping(), (rows(2), rows(2))
    with pytest.raises(ValueError, match=r"'secnod', which is not a submodule.*'second'"):
        pipeline(module, example, split_spec={"secnod": SplitPoint.END})
    with pytest.raises(ValueError, match="never calls"):
        pipeline(module, example, split_spec={"unused": SplitPoint.END})
    with pytest.raises(TypeError, match=r"Use SplitPoint\.BEGINNING"):
        pipeline(module, example, split_spec={"first": "end"})
    with pytest.raises(TypeError, match="as in"):
        pipeline(module, rows(2))


def test_a_language_model_with_tied_weights():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    module = LlamaForCausalLM(LlamaConfig(vocab_size=31, tie_word_embeddings=True, **sizes)).double()

    def batch(count, length):
        ids = torch.randint(31, (count, length))
        mask = (torch.arange(length) < length - torch.arange(count)[:, None]).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids}

    pipe = pipeline(module, (), batch(2, 5), {"model.layers.1": SplitPoint.BEGINNING})
    assert module.config.use_cache
    assert pipe.get_stage_module(0).model.embed_tokens.weight is pipe.get_stage_module(1).lm_head.weight
    assert_matches(pipe, module, **batch(1, 4))
    assert_matches(pickle.loads(pickle.dumps(pipe)), module, **batch(3, 8) | {"labels": torch.randint(31, (3, 8))})


@pytest.mark.slow
def test_a_module_with_marks_still_compiles_whole(request):
    request.addfinalizer(functools.partial(settings.write, settings.PROCESS_WIDE, settings.read(settings.PROCESS_WIDE)))

    class Marked(nn.Module):
        def forward(self, x):
            x = x.sin()
            pipe_split()
            return x.cos()

    x = rows(3)
    pipeline(Marked(), (x,))
    assert torch.equal(torch.compile(Marked(), backend="eager", fullgraph=True)(x), x.sin().cos())
