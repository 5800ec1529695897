"""What the release wrote still opens, and works."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import shardwise as sw
from shardwise.cli import main
from shardwise.pipelining import TensorChunkSpec, make_schedule, split_args_kwargs_into_chunks

STORED = Path(__file__).resolve().parent / "stored"
RELEASED_LOSSES = {3: 2.5785486698150635, 4: 2.5443789958953857, 5: 2.496439218521118, 6: 2.242408275604248}
ROWS = torch.linspace(-2, 2, 21, dtype=torch.float64).view(7, 3)


def unpickled(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def plain_twin(pipe):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    model.load_state_dict(pipe.state_dict())
    return model


def test_a_run_folder_resumes_with_the_released_losses(tmp_path, capfd):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    (run / "run.json").write_text((run / "run.json").read_text().replace("$STORED", json.dumps(str(STORED))[1:-1]))
    with pytest.raises(SystemExit) as caught, torch.random.fork_rng():
        main(["train", "--resume", "--out", str(run), "--mesh", "dp=1", "--steps", "6", "--json"])
    output, errors = capfd.readouterr()
    assert caught.value.code == 0, errors
    steps = [json.loads(line) for line in output.splitlines()]
    assert {step["step"]: step["loss"] for step in steps} == pytest.approx(RELEASED_LOSSES, abs=1e-5)


@pytest.mark.parametrize("training", [True, False])
def test_a_pipe_runs_whole_and_by_stages(training):
    pipe = unpickled("pipe").train(training)
    expected = plain_twin(pipe)(ROWS)
    torch.testing.assert_close(pipe(ROWS), (expected,))
    torch.testing.assert_close(pipe.get_stage_module(1)(pipe.get_stage_module(0)(ROWS)), expected)


def test_a_pipe_is_parallelized_under_a_schedule():
    def step(rank):
        pipe = sw.parallelize(unpickled("pipe"), sw.make_mesh("pp=2,dp=2"), schedule=unpickled("schedule"))
        loss = pipe.forward_backward(
            {"input": ROWS},
            loss_fn=lambda output, batch: output[0].square().mean(),
            weight_fn=lambda batch: len(batch["input"]),
        )
        return loss, {name: parameter.grad.full_tensor() for name, parameter in pipe.named_parameters()}

    plain = plain_twin(unpickled("pipe"))
    expected = plain(ROWS).square().mean()
    expected.backward()
    results = sw.simulate(step, ranks=4)
    torch.testing.assert_close([loss for loss, _ in results], [expected.detach()] * 4)
    gradients = {name: gradient for _, held in results for name, gradient in held.items()}
    torch.testing.assert_close(gradients, {name: parameter.grad for name, parameter in plain.named_parameters()})


def test_a_schedule_is_the_one_that_was_stored():
    assert str(unpickled("schedule")) == str(make_schedule("1f1b", 2, 3))


def test_a_chunk_spec_splits():
    spec = unpickled("chunk_spec")
    assert spec == TensorChunkSpec(1)
    chunks, _ = split_args_kwargs_into_chunks((ROWS,), {}, 3, (spec,))
    torch.testing.assert_close([chunk[0] for chunk in chunks], list(ROWS.split(1, dim=1)))
