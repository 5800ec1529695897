"""A small video diffusion transformer on 3 ranks. Each loads its own clips, and then works on 7 frames of all clips."""

import torch
from torch import nn
from torch.nn import functional as F

import shardwise as sw
from shardwise.sequence import exchange_batch

RANKS, STEPS, CLIPS = 3, 12, 2
CHANNELS, FRAMES, SIDE, WORDS = 4, 21, 2, 5
WIDTH, HEADS = 32, 4
FRAME_DIMS = {"latents": 2, "noise": 2, "text": None, "time": None}


class Block(nn.Module):
    """Text and video tokens attend to each other. The noise level scales and shifts them."""

    def __init__(self):
        super().__init__()
        self.modulation = nn.Linear(WIDTH, 2 * WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, tokens, level):
        scale, shift = self.modulation(level).unsqueeze(1).chunk(2, -1)
        normed = F.layer_norm(tokens, (WIDTH,)) * (1 + scale) + shift
        q, k, v = self.qkv(normed).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        tokens = tokens + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class VideoTransformer(nn.Module):
    """Plain PyTorch for one device: nothing here knows about ranks."""

    def __init__(self):
        super().__init__()
        self.video_in, self.text_in = nn.Linear(CHANNELS, WIDTH), nn.Linear(CHANNELS, WIDTH)
        self.time_in = nn.Sequential(nn.Linear(1, WIDTH), nn.SiLU())
        self.positions = nn.Parameter(0.02 * torch.randn(FRAMES * SIDE * SIDE, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.video_out = nn.Linear(WIDTH, CHANNELS)

    def forward(self, latents, noise, text, time):
        """The flow-matching loss: from a noisy clip, predict the way from the clean one to the noise."""
        noisy = latents + time.view(-1, 1, 1, 1, 1) * (noise - latents)
        video = self.video_in(noisy.flatten(2).mT) + self.positions
        tokens, level = torch.cat([self.text_in(text), video], 1), self.time_in(time.unsqueeze(1))
        for block in self.blocks:
            tokens = block(tokens, level)
        return F.mse_loss(self.video_out(tokens[:, WORDS:]).mT.unflatten(2, latents.shape[2:]), noise - latents)


def load(rank, step):
    """One rank's synthetic clips: the text gives each channel a colour, which swells and fades over the frames."""
    generator = torch.Generator().manual_seed(step * RANKS + rank)
    text = torch.randn(CLIPS, WORDS, CHANNELS, generator=generator)
    frames = text.mean(1).unsqueeze(2) * torch.linspace(0, 3, FRAMES).sin()
    latents = frames[..., None, None].repeat(1, 1, 1, SIDE, SIDE)
    noise, time = torch.randn(latents.shape, generator=generator), torch.rand(CLIPS, generator=generator)
    return {"latents": latents, "noise": noise, "text": text, "time": time}


def new_model():
    torch.manual_seed(0)
    return VideoTransformer()


def train(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in batches:
        loss = model(**batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def on_each_rank(rank):
    mesh, model = sw.make_mesh(sp=RANKS), new_model()

    def batch_of(step):
        batch = exchange_batch(load(rank, step), FRAME_DIMS, group=mesh)
        for key in ("latents", "noise"):
            batch[key] = sw.DTensor.from_local(batch[key], mesh, [sw.Shard(FRAME_DIMS[key])])
        return batch

    # The weights stay plain tensors. They count as replicated, so each rank gets their whole gradient.
    return train(model, map(batch_of, range(STEPS))), model.state_dict()


def on_one_device():
    def batch_of(step):
        return {key: torch.cat([load(rank, step)[key] for rank in range(RANKS)]) for key in FRAME_DIMS}

    model = new_model()
    return train(model, map(batch_of, range(STEPS))), model.state_dict()


if __name__ == "__main__":
    losses, weights = sw.launch(on_each_rank, ranks=RANKS)[0]
    print(f"The loss on {RANKS} ranks went from {losses[0]:.4f} to {losses[-1]:.4f}.")
    torch.testing.assert_close((losses, weights), on_one_device(), rtol=1e-4, atol=1e-5)
    print("One device gives the same.")
