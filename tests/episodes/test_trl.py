"""The same episodes under TRL's `GRPOTrainer` and under ours, from the same user's code."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from tests.episodes import worlds
from tests.episodes.support import END, call, learner_for
from tests.learner.support import relative_gap, tensors
from trainer.episodes.episode import Turn
from trainer.sequences import from_tokens, unpadded

SCRIPTS = [
    [call("increment", step=2), call("multiply", a=3, b=4), "It is 12."],
    ["No tool for me."],
    [f"First this.\n{call('increment', step=5)}\n{call('increment', step='x')}", "Done"],
    [call("absent"), call("increment", step=1), "Well."],
]
ROW = {"prompt": [{"role": "user", "content": "Count up."}], "target": 7}


def speaker(tokenizer):
    """Gives the next turn of each episode that has one."""
    turns = ([tokenizer.encode(one[k] + END) for one in SCRIPTS if one[k:]] for k in range(3))
    return lambda: next(turns)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_ids_masks_loss_and_gradient_agree(chat_model, template, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    folder = chat_model(template)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    rewards = [worlds.counted, worlds.last_words]
    settings = {"per_device_train_batch_size": 4, "num_generations": 4, "scale_rewards": "none"}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    peer = GRPOTrainer(
        folder,
        rewards,
        GRPOConfig(str(tmp_path), max_completion_length=512, report_to="none", **settings),
        Dataset.from_list([ROW]),
        processing_class=tokenizer,
        tools=[worlds.multiply],
        environment_factory=worlds.IncrementEnv,
    )
    say = speaker(tokenizer)
    peer._generate_single_turn = lambda *_, **__: (say(), None)
    peer.model.train()
    peer.current_gradient_accumulation_steps = 1
    theirs = peer._generate_and_score_completions([ROW] * 4)
    (loss := peer._compute_loss(peer.model, theirs)).backward()

    values = {"rollout.tools": [worlds.multiply], "rollout.environment": worlds.IncrementEnv}
    values |= {"reward.function": rewards, "data.batch_size": 1, "rollout.n": 4, "kl.coef": 0}
    values |= {
        "advantage.divide_by_std": False,
        "actor.betas": (0, 0.9),
        "actor.max_grad_norm": 1e9,
    }
    learner = learner_for(folder, tmp_path, values, [ROW | {"id": n} for n in range(9)])
    policy, say = learner.models.policy, speaker(tokenizer)

    def sample(request):
        said = from_tokens(request.prompts, say())
        rows = zip(unpadded(said), policy.logprobs(said, 1.0).tolist(), strict=True)
        return [Turn(tokens, logprobs[: len(tokens)], None, True) for tokens, logprobs in rows]

    policy.sample = sample
    batch = learner.collect()
    signals = learner.update(batch)

    whole, chosen = batch.sequences.interleaved()
    real = theirs["completion_mask"].bool()
    assert [list(prompt) for prompt in whole.prompts] == theirs["prompt_ids"].tolist()
    assert unpadded(whole) == [
        r[m].tolist() for r, m in zip(theirs["completion_ids"], real, strict=True)
    ]
    assert chosen.tolist() == theirs["tool_mask"].bool()[real].tolist() and not chosen.all()
    assert signals.policy_loss == pytest.approx(loss.item(), rel=1e-4)
    ours = tensors(learner, "policy/mean")
    expected = [peer.model.get_parameter(name.partition("model.")[2]).grad for name in ours]
    flat = (torch.cat([one.flatten() for one in side]) for side in (ours.values(), expected))
    assert relative_gap(*flat) < 1e-3
