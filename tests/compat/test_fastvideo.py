import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwise as sw
from shardwise.compat import fastvideo
from shardwise.compat.fastvideo import nccl_info
from tests.tensor.oracle import values


def loaded(rank, rows=2, frames=21):
    """Latents, text, the latents' mask and the text's mask."""
    shapes = (3, frames, 2, 2), (5, 4), (frames, 2, 2), (5,)
    latents, text, mask, text_mask = (values(rows, *shape, seed=rank) for shape in shapes)
    return latents, text, mask > 0, (text_mask > 0).long()


def joined(batches):
    return [torch.cat(each) for each in zip(*batches, strict=True)]


def assert_exchanged(results, ranks):
    latents, *rest = joined(map(loaded, ranks))
    assert torch.equal(torch.cat([each[0] for each in results], 2), latents)
    for result in results:
        torch.testing.assert_close(list(result[1:]), rest, rtol=0, atol=0)


@pytest.mark.parametrize(("ranks", "sp_size"), [(3, 3), (8, 8), (4, 2)])
def test_each_rank_gets_its_frames_of_its_groups_samples(ranks, sp_size):
    def run(rank):
        fastvideo.initialize_sequence_parallel_state(sp_size)
        result = fastvideo.prepare_sequence_parallel_data(*loaded(rank))
        assert (nccl_info.global_rank, nccl_info.group_id, nccl_info.rank_within_group) == (
            rank,
            *divmod(rank, sp_size),
        )
        return result

    results = sw.simulate(run, ranks=ranks)
    for first in range(0, ranks, sp_size):
        assert_exchanged(results[first : first + sp_size], range(first, first + sp_size))
    assert nccl_info.sp_size == 1


def test_one_rank_gets_its_inputs_back():
    batch = loaded(0)
    assert all(a is b for a, b in zip(fastvideo.prepare_sequence_parallel_data(*batch), batch, strict=True))


def test_the_fields_can_be_patched_and_restored():
    with mock.patch.object(nccl_info, "sp_size", 2):
        with mock.patch.object(nccl_info, "sp_size", 4):
            assert vars(nccl_info)["sp_size"] == 4
        assert nccl_info.sp_size == 2
    assert nccl_info.sp_size == 1


def with_process_groups(rank):
    nccl_info.group, nccl_info.sp_size = dist.new_group([0, 1]), 2
    by_hand = fastvideo.prepare_sequence_parallel_data(*loaded(rank))
    fastvideo.initialize_sequence_parallel_state(2)
    assert dist.get_rank(nccl_info.group) == rank
    return by_hand, fastvideo.prepare_sequence_parallel_data(*loaded(rank))


def test_groups_of_torch_distributed():
    for results in zip(*sw.launch(with_process_groups, ranks=2), strict=True):
        assert_exchanged(results, range(2))


@pytest.mark.parametrize(("length", "heads"), [(6, 3), (7, 5)])
def test_tokens_for_heads_and_back(length, heads):
    whole, weights = values(2, length, heads, 4), values(2, length, heads, 4, seed=1)

    def run(rank):
        fastvideo.initialize_sequence_parallel_state(3)
        mine = whole.chunk(3, 1)[rank].clone().requires_grad_()
        by_heads = fastvideo.all_to_all_4D(mine)
        assert torch.equal(by_heads, whole.chunk(3, 2)[rank])
        assert torch.equal(fastvideo.all_to_all_4D(by_heads, scatter_dim=1, gather_dim=2), mine)
        (by_heads * weights.chunk(3, 2)[rank]).sum().backward()
        assert torch.equal(mine.grad, weights.chunk(3, 1)[rank])

    sw.simulate(run, ranks=3)


def test_all_gather_keeps_its_own_slice_of_the_gradient():
    whole, weights = values(2, 5), values(2, 5, seed=1)

    def run(rank):
        fastvideo.initialize_sequence_parallel_state(2)
        mine = whole.chunk(2, 1)[rank].clone().requires_grad_()
        gathered = fastvideo.all_gather(mine)
        assert torch.equal(gathered, whole)
        (gathered * weights).sum().backward()
        assert torch.equal(mine.grad, weights.chunk(2, 1)[rank])

    sw.simulate(run, ranks=2)


def test_broadcast_is_in_place_from_the_groups_first_rank():
    def run(rank):
        fastvideo.initialize_sequence_parallel_state(2)
        x = torch.full((2,), float(rank), requires_grad=True)
        fastvideo.broadcast(x)
        return x[0].item()

    assert sw.simulate(run, ranks=4) == [0, 0, 2, 2]


def test_the_loader_cycles_drops_no_rows_and_passes_images_through():
    def run(rank):
        fastvideo.initialize_sequence_parallel_state(2)
        loader = [loaded(rank), loaded(rank, frames=1), loaded(rank, rows=1)]
        slices = list(itertools.islice(fastvideo.sp_parallel_dataloader_wrapper(loader, "cpu", 2, 2, 3), 8))
        assert [len(each[0]) for each in slices] == [3, 1, 2, 2] * 2
        torch.testing.assert_close(slices[2], loader[1])
        return joined(slices[4:6])

    assert_exchanged(sw.simulate(run, ranks=2), range(2))


def test_mistakes():
    def run(rank):
        with pytest.raises(ValueError, match="divides the 3 ranks"):
            fastvideo.initialize_sequence_parallel_state(2)
        with pytest.raises(ValueError, match="gave no batch"):
            next(fastvideo.sp_parallel_dataloader_wrapper([], "cpu", 1, 1, 1))
        with pytest.raises(ValueError, match="initialize_sequence_parallel_state"):
            next(fastvideo.sp_parallel_dataloader_wrapper([loaded(0)], "cpu", 1, 3, 1))
        with pytest.raises(ValueError, match="batch, length, heads, width"):
            fastvideo.all_to_all_4D(torch.ones(2, 2, 2))
        nccl_info.sp_size = 2
        with pytest.raises(ValueError, match=r"has the ranks \[0, 1, 2\]"):
            fastvideo.all_gather(torch.ones(2, 2))

    sw.simulate(run, ranks=3)


def test_the_state_lasts_until_the_group_is_destroyed():
    def body(rank):
        states = [fastvideo.get_sequence_parallel_state()]
        for size in (1, 2):
            fastvideo.initialize_sequence_parallel_state(size)
            states.append(fastvideo.get_sequence_parallel_state())
        fastvideo.destroy_sequence_parallel_group()
        return [*states, fastvideo.get_sequence_parallel_state(), fastvideo.nccl_info.group]

    assert sw.simulate(body, ranks=2) == [[False, False, True, False, None]] * 2
