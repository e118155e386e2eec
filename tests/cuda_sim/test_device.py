"""The simulated device refuses what a real one would, or the other tests here prove nothing."""

import pytest
import torch


def test_tensors_on_two_devices_do_not_mix():
    on_device = torch.ones(3, device="cuda")
    assert (on_device + torch.tensor(1.0)).tolist() == [2, 2, 2]
    assert on_device[torch.tensor([0])].is_cuda
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(3)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3)[on_device.long()]
    with pytest.raises((RuntimeError, TypeError)):
        on_device.numpy()


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: torch.tensor([1.0], device=x.device),
    ],
)
def test_waits_are_counted_and_break_a_capture(card, read):
    x = torch.ones(3, device="cuda")
    read(x)
    assert card.waits == 1
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        read(x)


def test_a_graph_knows_addresses_and_not_names():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x * 10
        x += 1
    assert x.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert (x.tolist(), y.tolist()) == ([3, 3], [20, 20])
    x = x.clone()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_memory_is_counted_once_capped_and_given_back(card, no_garbage_collection):
    before = card.allocated
    card.capacity = before + 6000
    whole = torch.zeros(1000, device="cuda")
    part = whole[:10]
    del whole
    assert card.allocated == before + 4000
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(1000, device="cuda")
    del part
    assert card.allocated == before
