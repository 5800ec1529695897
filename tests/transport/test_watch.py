from shardwise.transport.calls import Site
from shardwise.transport.watch import Wait, never_released


def waits(*alternatives):
    return (Wait(0, Site("call", "line"), tuple(map(frozenset, alternatives))),)


def test_a_chain_that_ends_at_a_running_rank_is_released():
    assert never_released({0: waits({1}), 1: waits({2})}) == {}


def test_a_cycle_holds_those_who_wait_for_it_even_if_they_also_wait_for_others():
    assert never_released({0: waits({1}), 1: waits({0, 9}), 2: waits({1}), 3: waits({9})}).keys() == {0, 1, 2}


def test_a_receive_from_anyone_needs_only_one_running_rank():
    assert never_released({0: waits({1}, {2}), 1: waits({0})}) == {}
    assert never_released({0: waits({1}, {2}), 1: waits({0}), 2: waits({1})}).keys() == {0, 1, 2}


def test_a_rank_is_released_by_any_of_its_threads():
    assert never_released({0: waits({1}) + waits({2}), 1: waits({0})}) == {}
