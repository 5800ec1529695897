"""A model that changes after `parallelize` trains as one that changed on one device."""

import copy

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import shardwise as sw
from shardwise.pipelining import SplitPoint, pipeline
from tests import models
from tests.training import small

BATCH = small.tagging()
slow = lambda value: pytest.param(value, marks=pytest.mark.slow)  # noqa: E731
MESHES = ["fsdp=3", "pp=2", slow("dp=3"), slow("fsdp=2,pp=2")]


class Headed(small.Tagger):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 11)

    def forward(self, tokens):
        return self.head(self.trunk(self.embedding(tokens))) + getattr(self, "offset", 0)


def steps(model, optimizer, count=2):
    """Clipped steps, of a plain model too."""
    norms = []
    for _ in range(count):
        if hasattr(model, "forward_backward"):
            model.forward_backward(BATCH, loss_fn=small.cross_entropy)
        else:
            small.cross_entropy(model(BATCH["tokens"]), BATCH).backward()
        norms.append(small.whole(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        optimizer.step()
        optimizer.zero_grad()
    return norms, copy.deepcopy(getattr(model, "full_state_dict", model.state_dict)())


def assert_as_on_one_device(program, model, mesh, tolerance=small.EXACT, **options):
    def run(rank, model):
        return program(model, lambda model: sw.parallelize(model, sw.make_mesh(mesh), **options), rank)

    found = sw.simulate(run, (model,), ranks=models.ranks_of(mesh))
    expected = program(copy.deepcopy(model), lambda model: model, 0)
    for each in found:
        torch.testing.assert_close(each, expected, **tolerance)


def new_head(model):
    model.head = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 11)).double()


def new_weight(model):
    model.layers[2].linear.weight = nn.Parameter(torch.randn(6, 6, dtype=torch.float64))


def new_buffer(model):
    model.register_buffer("offset", torch.randn(11, dtype=torch.float64))


def copied_block(model):
    model.layers.append(copy.deepcopy(model.layers[2]))


def frozen(model):
    model.layers[1].requires_grad_(False)


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("change", [new_head, new_weight, new_buffer, copied_block, frozen])
def test_a_change_between_steps_is_placed_trained_clipped_and_saved(mesh, change, tmp_path):
    def program(model, place, rank):
        model = place(model)
        steps(model, torch.optim.SGD(model.parameters(), lr=0.5), 1)
        torch.manual_seed(rank)
        change(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        result = steps(model, optimizer)
        if hasattr(model, "forward_backward"):
            assert all(isinstance(each, sw.DTensor) for each in model.parameters())
            sw.save(tmp_path, model, optimizer)
        else:
            sw.load(tmp_path, model, optimizer)
        return result, steps(model, optimizer, 1)

    assert_as_on_one_device(program, small.seeded(Headed), mesh)


@pytest.mark.parametrize("mesh", MESHES)
def test_an_optimizer_from_before_parallelize_trains_the_model(mesh):
    def program(model, place, rank):
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)
        return steps(place(model), optimizer)

    assert_as_on_one_device(program, small.seeded(Headed), mesh)


class Listed(Headed):
    def __init__(self):
        super().__init__()
        self.gains = [self.layers[0].linear.bias]

    def trunk(self, x):
        return super().trunk(x) * self.gains[0]


@pytest.mark.parametrize("mesh", MESHES)
def test_other_references_follow_a_parameter(mesh):
    def program(model, place, rank):
        return steps(place(model), torch.optim.SGD(model.parameters(), lr=0.5))

    assert_as_on_one_device(program, small.seeded(Listed), mesh)


def test_a_new_dtype_and_unfreezing_in_any_order():
    def program(model, place, rank):
        model = place(model.float().requires_grad_(False)).double()
        for parameter in list(model.parameters())[:: -1 if rank else 1]:
            parameter.requires_grad_()
        return steps(model, torch.optim.SGD(model.parameters(), lr=0.5))

    assert_as_on_one_device(program, small.seeded(Headed), "dp=2,pp=2")


def test_a_pipe_leaves_the_traced_module_its_parameters():
    def run(rank, model):
        pipe = pipeline(model, (torch.ones(2, 6, dtype=torch.float64),), split_spec={"2": SplitPoint.BEGINNING})
        optimizer = torch.optim.SGD(pipe.parameters())
        sw.parallelize(pipe, sw.make_mesh(pp=2))
        assert {type(each) for each in model.parameters()} == {nn.Parameter}
        with pytest.raises(ValueError, match="Make the optimizer after"):
            optimizer.step()

    sw.simulate(run, (small.seeded(small.mlp, 2),), ranks=2)


def test_a_change_that_differs_between_ranks_is_refused_until_it_is_mended():
    def run(rank, model):
        sw.parallelize(model, sw.make_mesh(pp=2))
        model.head = nn.Linear(6, 11 + rank).double()
        for _ in range(2):
            with pytest.raises(sw.ShardwiseError, match=r"not alike on all ranks: they differ in head\.weight"):
                model.full_state_dict()
        model.head = nn.Linear(6, 11).double()
        return steps(model, torch.optim.SGD(model.parameters()))

    torch.testing.assert_close(*sw.simulate(run, (small.seeded(Headed),), ranks=2))


class Counting(small.Layer):
    def forward(self, x):
        self.register_buffer("width", torch.tensor(x.shape[-1]))
        return super().forward(x)


def test_a_buffer_that_one_stage_registers_is_saved():
    def program(model, place, rank):
        return steps(place(model), torch.optim.SGD(model.parameters(), lr=0.5))

    assert_as_on_one_device(program, small.seeded(small.Tagger, layer=Counting), "pp=2")


def trained(model):
    data = models.batches("llama", [(4, 6), (3, 5)])
    return (models.train if hasattr(model, "forward_backward") else models.train_plain)(model, data)


@pytest.mark.parametrize("mesh", ["fsdp=2,pp=2", slow("tp=3"), slow("dp=2"), slow("pp=2")])
def test_peft_round_a_model_on_a_mesh(mesh, tmp_path):
    def program(model, place, rank):
        on_mesh = hasattr(place(model), "forward_backward")
        torch.manual_seed(rank)
        config = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"], task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
        result = trained(model)
        if on_mesh:
            sw.save(tmp_path / "run", model)
            model.save_pretrained(tmp_path / "adapter")
        else:
            adapted = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter")
            torch.testing.assert_close(adapted.state_dict(), model.state_dict(), **models.TOLERANCE)
            sw.load(tmp_path / "run", adapted)
        return result

    base = models.build("llama", layers=2)
    assert_as_on_one_device(program, base, mesh, models.TOLERANCE)


@pytest.mark.parametrize(
    ("mesh", "wrapped_first"),
    [
        ("pp=2", True),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [("fsdp=2,tp=3", True), ("pp=2", False)]),
    ],
)
def test_merged_adapters_are_saved_and_train_on(mesh, wrapped_first, tmp_path):
    def wrap(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["norm"]))

    def program(model, place, rank):
        model = place(wrap(model)) if wrapped_first else wrap(place(model))
        model.merge_adapter()
        model.unmerge_adapter()
        model = model.merge_and_unload().requires_grad_()
        if hasattr(model, "forward_backward"):
            model.save_pretrained(tmp_path)
        else:
            loaded = hf.LlamaForCausalLM.from_pretrained(tmp_path)
            torch.testing.assert_close(loaded.state_dict(), model.state_dict(), **models.TOLERANCE)
        return trained(model)

    assert_as_on_one_device(program, models.build("llama", layers=2), mesh, models.TOLERANCE)


@pytest.mark.slow
def test_prompt_tuning_after_parallelize_says_what_to_do():
    def run(rank, model):
        config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
        model = peft.get_peft_model(sw.parallelize(model, sw.make_mesh(dp=1)), config)
        with pytest.raises(sw.ShardwiseError, match="Call get_peft_model first"):
            model.forward_backward(models.batch("llama"))
        assert "prompt_encoder.default.embedding.weight" in model.full_state_dict()

    sw.simulate(run, (models.build("llama", layers=1),), ranks=1)


def add_adapter(model):
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))


def resize(model):
    model.resize_token_embeddings(models.VOCABULARY + 4)


@pytest.mark.parametrize("mesh", ["tp=3,pp=2", slow("fsdp=2")])
@pytest.mark.parametrize(
    ("change", "tied"),
    [(resize, True), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(resize, False), (add_adapter, True)])],
)
def test_transformers_own_changes(mesh, change, tied, tmp_path):
    def program(model, place, rank):
        place(model)
        torch.manual_seed(rank)
        change(model)
        result = trained(model)
        if hasattr(model, "forward_backward"):
            model.save_pretrained(tmp_path)
        elif change is resize:
            loaded = hf.LlamaForCausalLM.from_pretrained(tmp_path)
            torch.testing.assert_close(loaded.state_dict(), model.state_dict(), **models.TOLERANCE)
        else:
            loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path).get_base_model()
            torch.testing.assert_close(loaded.state_dict(), model.state_dict(), **models.TOLERANCE)
        return result

    base = models.build("llama", layers=2, tie_word_embeddings=tied)
    assert_as_on_one_device(program, base, mesh, models.TOLERANCE)


def test_a_parameter_that_moves_to_the_next_module_is_noticed():
    class Gain(nn.Module):
        def forward(self, x):
            return x.tanh() * getattr(self, "gain", 1)

    class Gained(small.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = Gain(), Gain()
            self.first.gain = nn.Parameter(torch.randn(6))

        def forward(self, x):
            return self.second(self.first(super().forward(x)))

    def program(model, parallelize, rank):
        model = parallelize(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        steps(model, optimizer)
        layer = model.layers[0]
        layer.second.gain = layer.first.gain
        del layer.first.gain
        return steps(model, optimizer)

    assert_as_on_one_device(program, small.seeded(small.Tagger, 2, Gained), "fsdp=2")
