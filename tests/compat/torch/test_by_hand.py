import copy

import pytest
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import shardwise as sw
from shardwise.compat.torch.pipelining import PipelineStage
from tests.compat.torch.scripts import gradients, layers


@pytest.mark.parametrize(("ranks", "full"), [(1, True), (2, False), (4, True)])
def test_stages_driven_by_hand(ranks, full):
    def body(rank):
        model, x, target = layers(4)
        plain, xs, targets, losses = copy.deepcopy(model), x.chunk(3), target.chunk(3), {}
        stages = [PipelineStage(model[index], index, 4, "cpu") for index in range(rank, 4, ranks)]
        for stage in stages:
            stage.has_backward = True
            for chunk in range(3):
                assert not stage.get_fwd_recv_ops(chunk)
                output = stage.forward_one_chunk(chunk, (xs[chunk],))
                stage.get_fwd_send_ops(chunk)
                losses[chunk] = mse_loss(output, targets[chunk]) if stage.is_last else None
        for stage in reversed(stages):
            for chunk in (0, 1, 2) if stage.stage_index % 2 else (2, 0, 1):
                stage.get_bwd_recv_ops(chunk)
                stage.backward_one_chunk(chunk, losses[chunk], full_backward=full)
                stage.get_bwd_send_ops(chunk)
        mse_loss(plain(x), target).backward()
        for stage in stages:
            for chunk in () if full else range(3):
                stage.backward_weight_one_chunk(chunk)
            stage.perform_reduce_grad(3)
            assert not stage.fwd_cache
            assert_close(gradients(stage.submod), gradients(plain[stage.stage_index]))

    sw.simulate(body, ranks=ranks)


def test_neighbours_on_one_rank_and_calls_out_of_order():
    def body(rank):
        model, x, target = layers(2)
        plain = copy.deepcopy(model)
        first, last = (PipelineStage(model[index], index, 2, "cpu") for index in range(2))
        first.has_backward = last.has_backward = True
        with pytest.raises(RuntimeError, match="set_local_fwd_input"):
            last.forward_one_chunk(0, ())
        with pytest.raises(RuntimeError, match="Call backward_one_chunk"):
            last.backward_weight_one_chunk(0)
        last.set_local_fwd_input(first.forward_one_chunk(0, (x,)), 0)
        output = last.forward_one_chunk(0, ())
        with pytest.raises(ValueError, match="loss="):
            last.backward_one_chunk(0)
        last.backward_one_chunk(0, mse_loss(output, target))
        first.set_local_bwd_input(last.get_local_bwd_output(0), 0)
        first.backward_one_chunk(0)
        mse_loss(plain(x), target).backward()
        assert_close(gradients(model), gradients(plain))

    sw.simulate(body, ranks=1)
