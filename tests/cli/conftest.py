import json

import pytest
import torch

from shardwise.cli import main

WORDS = ["the", "a", "rank", "mesh", "cuts", "sums", "holds", "sends", "every", "piece", "tensor", "row"]


@pytest.fixture
def shardwise(capfd):
    """Runs the command line in this process, and gives its exit code, standard output and standard error."""

    def call(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as caught, torch.random.fork_rng():
            main([str(argument) for argument in arguments])
        output, errors = capfd.readouterr()
        code = caught.value.code
        return (1, output, f"{errors}{code}\n") if isinstance(code, str) else (code, output, errors)

    return call


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "[red]data.jsonl"
    texts = [" ".join(WORDS[(n * n + 5 * k) % len(WORDS)] for k in range(2 + 3 * n)) for n in range(9)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A model folder with a tokenizer, stored in bfloat16 with tied embeddings as small models are."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("llama")
    vocabulary = {word: index for index, word in enumerate(["<end>", "<unknown>", *WORDS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unknown>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=16,
        attention_dropout=0.3,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder
