import torch

from shardwise.training.checksums import checksums


def test_small_changes_change_a_checksum():
    x = torch.tensor([[1.0, -2.0, 3.0], [4.0, 5.0, 0.0]], dtype=torch.float64)
    ids = torch.tensor([0, -1, 5])
    tensors = [x, -x, x.flip(0), x.T, x.abs(), x.float(), ids, ~ids, ids.roll(1), ids > 0, ids < 0]
    assert len(set(checksums(tensors))) == len(tensors)


def test_the_place_in_memory_does_not():
    x = torch.arange(17, dtype=torch.uint8)[1:]
    assert len(set(checksums([x, x.clone(), x.repeat_interleave(2)[::2]]))) == 1
