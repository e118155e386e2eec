from contextlib import closing

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from autotune.config.loading import load_run_config
from trainer.build import build_learner
from trainer.errors import InputError
from trainer.export import export_model
from trainer.inputs.setup import model_folder
from trainer.step.batch import from_tokens


@pytest.mark.parametrize("rank", [0, 4])
def test_every_exported_folder_loads_as_the_trained_policy(tmp_path, rank):
    config = load_run_config(
        None, ["task=arithmetic", "algorithm=grpo", f"model.lora_rank={rank}", "actor.lr=3e-3"]
    )
    tokens = AutoTokenizer.from_pretrained(model_folder(config)).encode("12+34=46")
    sequences = from_tokens([tuple(tokens[:6])], [tokens[6:]])
    with closing(build_learner(config)) as learner:
        for _ in range(3):
            learner.update(learner.collect())
        learner.save_model(tmp_path / "saved")
        trained, start = (learner.models.logprobs(sequences, ref)[0] for ref in (False, True))

    written = export_model(tmp_path / "saved", model_folder(config), tmp_path / "out")

    assert written == [tmp_path / "out", tmp_path / "out" / "adapter"][: 2 if rank else 1]
    assert not torch.allclose(trained, start, atol=1e-2)
    for folder in written:
        assert AutoTokenizer.from_pretrained(folder).encode("12+34=46") == tokens
        logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits
        assert torch.allclose(logits[0].log_softmax(-1)[[5, 6], tokens[6:]], trained, atol=1e-4)
    with pytest.raises(InputError, match="already"):
        export_model(tmp_path / "saved", model_folder(config), tmp_path / "out")
