"""Fine-tunes a tiny Wan video transformer from a saved folder on fsdp=2,sp=2, and keeps a moving average of it."""

import tempfile
from pathlib import Path

import torch
from diffusers import WanTransformer3DModel
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardwise as sw

STEPS, CLIPS, CHANNELS, FRAMES, SIDE, WORDS, TEXT_WIDTH = 4, 2, 4, 4, 4, 3, 8


def batch_for(step):
    """Flow matching: the model is to find the way from a clip to noise, from a point on that way."""
    generator = torch.Generator().manual_seed(step)
    clips, noise = torch.randn(2, CLIPS, CHANNELS, FRAMES, SIDE, SIDE, generator=generator)
    level = torch.rand(CLIPS, generator=generator)
    return {
        "hidden_states": clips.lerp(noise, level.view(-1, 1, 1, 1, 1)),
        "timestep": 1000 * level,
        "encoder_hidden_states": torch.randn(CLIPS, WORDS, TEXT_WIDTH, generator=generator),
        "velocity": noise - clips,
    }


def loss_fn(output, batch):
    return F.mse_loss(output.sample, batch["velocity"])


def fine_tuned(model, forward_backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    for step in range(STEPS):
        forward_backward(batch_for(step))
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(model)
    return average.module


def on_mesh(rank, source, target):
    with torch.device("meta"):
        model = WanTransformer3DModel.from_config(WanTransformer3DModel.load_config(source, subfolder="transformer"))
    frames = {"hidden_states": 2, "velocity": 2}
    model = sw.parallelize(model, sw.make_mesh(fsdp=2, sp=2), weights=source, subfolder="transformer", seq_dims=frames)
    fine_tuned(model, lambda batch: model.forward_backward(batch, loss_fn=loss_fn)).save_pretrained(target)


def on_one_device(source):
    def forward_backward(batch):
        loss_fn(model(**{key: value for key, value in batch.items() if key != "velocity"}), batch).backward()

    model = WanTransformer3DModel.from_pretrained(source, subfolder="transformer").train()
    return fine_tuned(model, forward_backward)


if __name__ == "__main__":
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 16, "num_layers": 2, "freq_dim": 8}
    pretrained = WanTransformer3DModel(in_channels=CHANNELS, out_channels=CHANNELS, text_dim=TEXT_WIDTH, **sizes)
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as target:
        pretrained.save_pretrained(Path(source, "transformer"))
        sw.launch(on_mesh, (source, target), ranks=4)
        result = WanTransformer3DModel.from_pretrained(target)
        torch.testing.assert_close(result.state_dict(), on_one_device(source).state_dict(), rtol=1e-4, atol=1e-5)
    print("diffusers opens the moving average. One device gives the same.")
