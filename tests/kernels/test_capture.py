import gc

import pytest
import torch

from isotoken.kernels.ops import capture_graph


@pytest.mark.gpu
def test_a_capture_survives_garbage_that_holds_another_graph():
    count = torch.zeros(1, device="cuda").add_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        cycle = [capture_graph(lambda: count.add_(5), torch.cuda.graph_pool_handle())]
        cycle.append(cycle)
        held = [cycle]
        del cycle

        def call():
            held.clear()
            held.extend([] for _ in range(500_000))  # enough to make a full collection due
            count.add_(1)

        capture_graph(call, torch.cuda.graph_pool_handle()).replay()
        assert count.item() == 1
    assert gc.isenabled()
