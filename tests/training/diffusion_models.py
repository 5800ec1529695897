"""Tiny diffusion transformers of diffusers, each with a batch."""

import diffusers
import torch

HEADS = {"num_attention_heads": 4, "attention_head_dim": 12, "in_channels": 4, "num_layers": 2}


def wan(frames=3):
    model = diffusers.WanTransformer3DModel(out_channels=4, text_dim=10, freq_dim=8, ffn_dim=80, **HEADS)
    return model, {"hidden_states": (4, frames, 6, 8), "encoder_hidden_states": (5, 10)}, {}


def hunyuan_video():
    sizes = {"text_embed_dim": 10, "pooled_projection_dim": 6, "rope_axes_dim": (4, 4, 4), "num_refiner_layers": 1}
    model = diffusers.HunyuanVideoTransformer3DModel(out_channels=4, num_single_layers=2, **sizes, **HEADS)
    shapes = {"hidden_states": (4, 3, 6, 8), "encoder_hidden_states": (5, 10), "pooled_projections": (6,)}
    mask = torch.arange(5) < torch.tensor([[5], [3], [4], [2]])
    return model, shapes, {"encoder_attention_mask": mask, "guidance": torch.arange(4.0).double()}


def cogvideox():
    sizes = {"sample_width": 8, "sample_height": 6, "sample_frames": 9, "max_text_seq_length": 5}
    model = diffusers.CogVideoXTransformer3DModel(out_channels=4, time_embed_dim=8, text_embed_dim=10, **sizes, **HEADS)
    return model, {"hidden_states": (3, 4, 6, 8), "encoder_hidden_states": (5, 10)}, {}


def flux():
    sizes = {"joint_attention_dim": 10, "pooled_projection_dim": 6, "axes_dims_rope": (4, 4, 4)}
    model = diffusers.FluxTransformer2DModel(num_single_layers=2, **sizes, **HEADS)
    shapes = {"hidden_states": (35, 4), "encoder_hidden_states": (5, 10), "pooled_projections": (6,)}
    return model, shapes, {"img_ids": torch.rand(35, 3), "txt_ids": torch.zeros(5, 3)}


MODELS = {each.__name__: each for each in (wan, hunyuan_video, cogvideox, flux)}


def build(name, **options):
    torch.manual_seed(0)
    model, shapes, rest = MODELS[name](**options)
    batch = {key: torch.randn(4, *shape, dtype=torch.float64) for key, shape in shapes.items()}
    return model.double(), batch | {"timestep": torch.tensor([1, 20, 300, 999])} | rest


def loss_fn(output, batch):
    return (output.sample - batch["hidden_states"]).square().mean()
