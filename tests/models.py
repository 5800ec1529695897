"""Tiny float64 models, padded batches for them, and a comparison of training on a mesh with the plain model."""

import copy
import functools
import math

import torch
import transformers as hf
from torch import nn

import shardwise as sw
from shardwise.mesh import parse_mesh

VOCABULARY = 53
NAMES = ("llama", "gpt2", "bert", "vit", "t5")
SHAPES = ((7, 8), (1, 12), (8, 5))  # rows and length of each step's batch
MAX_NORM = 0.5
# transformers computes its losses and some norms in float32, whatever the model's dtype.
TOLERANCE = {"rtol": 1e-5, "atol": 1e-6}


def llama(layers=4, dropout=0.0, **config):
    sizes = {"hidden_size": 36, "intermediate_size": 22, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = {"vocab_size": VOCABULARY, "tie_word_embeddings": True, **sizes, **config}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=layers, attention_dropout=dropout, **config))


def gpt2(layers=3, dropout=0.0, **config):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    sizes = {"n_embd": 20, "n_head": 5, "n_positions": 32, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=layers, **{"vocab_size": VOCABULARY, **rates, **sizes, **config}))


def _encoder(layers, dropout, config):
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
    sizes = {"hidden_size": 20, "num_attention_heads": 5, "intermediate_size": 22}
    return {"num_hidden_layers": layers, **rates, **sizes, **config}


def bert(layers=3, dropout=0.0, **config):
    config = {"vocab_size": VOCABULARY, "max_position_embeddings": 32, **config}
    return hf.BertForMaskedLM(hf.BertConfig(**_encoder(layers, dropout, config)))


def vit(layers=3, dropout=0.0, **config):
    config = {"image_size": 8, "patch_size": 4, "num_labels": 5, **config}
    return hf.ViTForImageClassification(hf.ViTConfig(**_encoder(layers, dropout, config)))


def t5(layers=2, dropout=0.0, **config):
    sizes = {"d_model": 20, "d_kv": 4, "d_ff": 22, "num_heads": 3, "decoder_start_token_id": 0}
    config = {"vocab_size": VOCABULARY, **sizes, **config}
    return hf.T5ForConditionalGeneration(hf.T5Config(num_layers=layers, dropout_rate=dropout, **config))


@functools.cache
def _built(name, seed, options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = {"llama": llama, "gpt2": gpt2, "bert": bert, "vit": vit, "t5": t5}[name](**dict(options)).double()
        for parameter in model.parameters():  # biases of 0 and gains of 1 would hide faults
            nn.init.normal_(parameter.data, mean=float(parameter.ndim == 1 and parameter.data[0] == 1), std=0.2)
    return model.train()


def build(name, seed=0, **options):
    """A fresh model of the named kind. `options` are `layers`, `dropout` and fields of its config."""
    return copy.deepcopy(_built(name, seed, tuple(options.items())))


def batch(name, rows=7, length=8, seed=0):
    """A batch for the named model, with rows padded on the right to different lengths."""
    generator = torch.Generator().manual_seed(seed)

    def padded(length):
        tokens = torch.randint(1, VOCABULARY, (rows, length), generator=generator)
        mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
        return tokens * mask, mask.long(), tokens.masked_fill(~mask, -100)

    if name == "vit":
        pixels = torch.randn(rows, 3, 8, 8, dtype=torch.float64, generator=generator)
        return {"pixel_values": pixels, "labels": torch.randint(5, (rows,), generator=generator)}
    tokens, mask, labels = padded(length)
    if name == "t5":
        labels = padded(length - 2)[2]
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


def batches(name, shapes=SHAPES):
    return [batch(name, rows, length, seed) for seed, (rows, length) in enumerate(shapes)]


def train_plain(model, batches, loss_fn=None):
    """The losses, gradient norms and final weights of clipped SGD steps in plain PyTorch. It changes `model`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses, norms = [], []
    for batch in batches:
        loss = model(**batch).loss if loss_fn is None else loss_fn(model, batch)
        loss.backward()
        losses.append(loss.item())
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    return {"losses": losses, "norms": norms, "weights": dict(model.state_dict())}


def train(model, batches, **options):
    """The same for a model that `sw.parallelize` returned. `options` go to `forward_backward`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses, norms = [], []
    for batch in batches:
        losses.append(model.forward_backward(batch, **options).item())
        norms.append(model.clip_grad_norm_(MAX_NORM).item())
        optimizer.step()
        optimizer.zero_grad()
    return {"losses": losses, "norms": norms, "weights": model.full_state_dict()}


def ranks_of(mesh):
    return math.prod(parse_mesh(mesh).values())


def train_on_mesh(rank, model, batches, mesh, options):
    """What each rank runs, under `sw.simulate` or `sw.launch`."""
    return train(sw.parallelize(model, sw.make_mesh(mesh), **options), batches)


def assert_matches_one_device(name, mesh, *, config=None, shapes=SHAPES, run=sw.simulate, **options):
    """Trains the named model on `mesh` with `sw.parallelize(**options)`, and compares every rank with one device."""
    model, data = build(name, **(config or {})), batches(name, shapes)
    results = run(train_on_mesh, (model, data, mesh, options), ranks=ranks_of(mesh))
    expected = train_plain(model, data)
    for result in results:
        torch.testing.assert_close(result, expected, **TOLERANCE)
