import pytest

from shardwise import training


@pytest.mark.parametrize("mesh", ["dp=2,tp=2", "pp=2,fsdp=2,sp=2"])
def test_the_built_in_model_passes(mesh, shardwise):
    code, output, errors = shardwise("check", "--mesh", mesh, "--seq-len", 9)
    assert (code, errors) == (0, "")
    assert mesh in output


def test_a_model_folder_passes(shardwise, tiny_llama, data):
    assert shardwise("check", tiny_llama, "--data", data, "--mesh", "pp=2,tp=2", "--microbatches", 3)[0::2] == (0, "")


def test_a_difference_is_a_failure(shardwise, monkeypatch):
    class Report:
        ok = False

        def __str__(self):
            return "they differ"

    monkeypatch.setattr(training, "check", lambda *arguments, **options: Report())
    assert shardwise("check", "--mesh", "dp=2")[:2] == (1, "they differ\n")
