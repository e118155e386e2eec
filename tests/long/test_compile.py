"""`model.compile` through the real compiler, which takes a minute and needs a C++ compiler."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.models.test_policy import check_loss, disturbed
from tests.models.tiny import random_sequences, save_model


@pytest.mark.parametrize("settings", [{"lora_rank": 4}, {"fast_path": False}])
def test_a_compiled_update_is_right_and_is_not_compiled_for_each_batch(tmp_path, settings):
    torch.compiler.reset()
    counters.clear()
    path = save_model(tmp_path, "llama", num_hidden_layers=3)
    policy = disturbed(path, compile=True, **settings)
    graphs = []
    for size in range(4):
        sequences = random_sequences([(5 + size, [3, 2, 6 + size])] + [(3, [4])] * (1 + size))
        check_loss(policy, sequences)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] > 0
    assert graphs[-1] == graphs[1]
