"""The callback, on a `GRPOTrainer` whose model calls tools."""

import json

import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen2_5_chat_template

from autotune.outside.doctor.doctor import diagnose
from tests.peers.test_trl import actions, fly

RESPONSES = 16
# Each call is one token, so that a random model makes both those that work and those that fail.
CALLS = [
    f"<tool_call>\n{json.dumps({'name': 'invert', 'arguments': {'n': n}})}\n</tool_call>"
    for n in (0, 2)
]
asked = []


def invert(n: int) -> float:
    """Gives one over a number.

    Args:
        n: The number.
    """
    asked.append(n)
    return 1 / n


class Calculator:
    def reset(self, **_):
        self.result = 0.0

    def invert(self, n: int) -> float:
        """Gives one over a number.

        Args:
            n: The number.
        """
        self.result = invert(n)
        return self.result

    def get_reward(self):
        return self.result


def tool_trainer(path, reward, **given):
    alphabet = {byte: at for at, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=qwen2_5_chat_template
    )
    tokenizer.add_tokens(CALLS)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    config = GRPOConfig(
        str(path),
        max_steps=2,
        learning_rate=1.0,
        per_device_train_batch_size=RESPONSES,
        max_completion_length=256,
        max_tool_calling_iterations=2,
        generation_kwargs={"suppress_tokens": list(alphabet.values())},
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        report_to="none",
    )
    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": "Invert 2."}]}] * 8)
    return GRPOTrainer(model, reward, config, prompts, processing_class=tokenizer, **given)


@pytest.mark.parametrize("given", [{"tools": [invert]}, {"environment_factory": Calculator}])
def test_a_model_that_calls_tools_is_guarded_and_its_calls_are_recorded(tmp_path, given):
    steps = []

    def works(completions, **_):
        steps.append(asked[:])
        asked.clear()
        return [float(any(message["content"] == "0.5" for message in one)) for one in completions]

    trainer = tool_trainer(tmp_path, works, **given)
    result, folder = fly(trainer, {"watchdog.guard.target_kl": 0.01})
    metrics, first = folder.read_metrics(), steps[0]
    assert result.status == "completed" and "undo" in actions(folder)
    assert metrics[0].tool_calls == pytest.approx(len(first) / RESPONSES)
    assert 0 < metrics[0].tool_errors == pytest.approx(first.count(0) / len(first))
    assert folder.read_rollouts()
    for one in folder.read_rollouts():
        assert one.components["works"] == ("0.5" in one.response)
    logged = diagnose(tmp_path / "checkpoint-2").history
    for name in ("tool_calls", "tool_errors"):
        assert logged[name].values == [getattr(one, name) for one in metrics]
