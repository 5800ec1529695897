"""Peak memory per rank to load a Llama of 100M parameters and train it with AdamW on fsdp=4. Needs Linux.

Beside it stand one rank alone in plain PyTorch, and PyTorch's fully_shard (FSDP2) with its distributed loader.
"""

import tempfile
from pathlib import Path

import torch
import transformers as hf
from sequence_memory import resident_mib
from timing import parser, report
from torch.distributed import checkpoint, device_mesh, fsdp

import shardwise as sw

RANKS, SAMPLES, STEPS = 4, 4, 3
SHAPES = {  # both have about 100M parameters; in the second, the embedding and the head are half of them
    "deep": {"vocab_size": 8192, "num_hidden_layers": 12},
    "large vocabulary": {"vocab_size": 32000, "num_hidden_layers": 7},
}


def write_model(folder, **sizes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "use_cache": False, **sizes}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes))
    model.save_pretrained(folder)
    return model.num_parameters()


def on_meta(folder):
    with torch.device("meta"):
        return hf.LlamaForCausalLM(hf.LlamaConfig.from_pretrained(folder))


def alone(folder):
    return hf.LlamaForCausalLM.from_pretrained(folder).train(), slice(None)


def ours(folder):
    return sw.parallelize(on_meta(folder), sw.make_mesh(fsdp=RANKS), weights=folder), slice(None)


def fully_shard(folder):
    """The embedding and the head are units of their own, as here, which gives FSDP2 its lowest peak."""
    model, mesh = on_meta(folder), device_mesh.init_device_mesh("cpu", (RANKS,))
    for module in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
        fsdp.fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    checkpoint.load(model.state_dict(), storage_reader=checkpoint.HuggingFaceStorageReader(folder))
    return model, slice(sw.rank(), None, RANKS)


def train(load, folder, length):
    model, samples = load(folder)
    optimizer, generator = torch.optim.AdamW(model.parameters(), lr=1e-4), torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        tokens = torch.randint(model.config.vocab_size, (SAMPLES, length), generator=generator)[samples]
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def measure(rank, load, tiny, folder, length):
    """The last loss, and by how much loading and training raise the process's resident memory at their peak."""
    torch.set_num_threads(1)
    hf.logging.disable_progress_bar()
    train(load, tiny, length)  # imports modules and loads kernels, which no model's size changes
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = resident_mib("VmRSS")
    return train(load, folder, length), resident_mib("VmHWM") - before


def compare(shape, length):
    with tempfile.TemporaryDirectory() as tiny, tempfile.TemporaryDirectory() as folder:
        write_model(tiny, vocab_size=64, num_hidden_layers=1, hidden_size=48, intermediate_size=48)
        parameters = write_model(folder, **SHAPES[shape])
        [(expected, whole)] = sw.launch(measure, (alone, tiny, folder, length), ranks=1)
        row = {"model": shape, "parameters, M": parameters / 1e6, "one rank, MiB": whole}
        for name, load in (("shardwise", ours), ("FSDP2", fully_shard)):
            losses, peaks = zip(*sw.launch(measure, (load, tiny, folder, length), ranks=RANKS), strict=True)
            torch.testing.assert_close(sum(losses) / RANKS, expected, rtol=1e-4, atol=0)
            row |= {f"{name}, MiB": max(peaks), f"{name}, ratio": max(peaks) / whole}
    return row


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--length", type=int, default=32, help=f"of each of the batch's {SAMPLES} samples")
    options.add_argument("--shape", choices=SHAPES, help="measure only this model")
    chosen = options.parse_args()
    hf.logging.disable_progress_bar()
    report([compare(shape, chosen.length) for shape in ([chosen.shape] if chosen.shape else SHAPES)], chosen.json)
