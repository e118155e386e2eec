"""Episodes through the update: observations are context and nothing else, and runs resume."""

from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.episodes.support import named
from tests.learner.support import gradient, identical, make_learner, relative_gap, tensors, train
from trainer.models.backbone import Backbone
from trainer.sequences import from_tokens, unpadded

DIGITS = {"rollout.environment": named("Digits")[0], "rollout.max_turns": 3}
DIGITS |= {"rollout.max_turn_tokens": 4, "rollout.max_response_tokens": 10}
EVERY_TERM = {"kl.placement": "both", "kl.coef": 0.3, "actor.entropy_coef": 0.1}
EVERY_TERM |= {"reward.overlong_buffer_tokens": 5, "advantage.gamma": 0.9, "actor.epochs": 2}
OBSERVATION = st.lists(st.integers(0, 255), max_size=12).map(tuple)


def with_observations(batch, texts):
    """Each of the batch's observations replaced by the next of `texts`."""
    left = iter(texts * 99)
    swapped = [tuple((at, next(left)) for at, _ in own) for own in batch.sequences.observations]
    return replace(batch, sequences=replace(batch.sequences, observations=tuple(swapped)))


@settings(max_examples=12, phases=[Phase.generate])
@given(
    algorithm=st.sampled_from(["ppo", "grpo", "rloo", "reinforce++", "reinforce++-baseline"]),
    loss=st.sampled_from(["clip", "gspo", "cispo"]),
    mode=st.sampled_from(["token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm"]),
    texts=st.lists(OBSERVATION, min_size=1, max_size=5),
)
def test_observations_change_no_loss_term_except_as_context(algorithm, loss, mode, texts):
    """A model that sees only the token before, and no observation, cannot tell them apart."""
    values = {"algorithm": algorithm, "actor.loss": loss, "actor.loss_aggregation": mode}

    def blind(backbone, trunk, whole):
        own = whole.responses_BT[whole.mask_BT]
        return backbone.model.get_input_embeddings()(own).roll(1, 1) * 5

    outcomes = []
    for change in (lambda batch: batch, lambda batch: with_observations(batch, texts)):
        learner = make_learner(DIGITS | EVERY_TERM | values)
        batch = learner.collect()
        assert any(batch.sequences.observations)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Backbone, "_packed_hidden", blind)
            signals = learner.update(change(batch), measure_kl=True)
        outcomes.append((signals.row() | {"step_seconds": 0}, gradient(learner)))
    assert outcomes[1][0] == pytest.approx(outcomes[0][0], rel=1e-3, abs=1e-5)
    assert relative_gap(outcomes[1][1], outcomes[0][1]) < 1e-3


@pytest.mark.parametrize("fast", [True, False])
@settings(max_examples=5, phases=[Phase.generate])
@given(texts=st.lists(OBSERVATION, min_size=1, max_size=5))
def test_as_context_they_are_read_as_plain_transformers_would(fast, texts):
    learner = make_learner(DIGITS | {"model.fast_path": fast, "model.max_tokens": 64})
    sequences = with_observations(learner.collect(), texts).sequences
    model, ours = learner.models.policy.backbone.model, learner.models.logprobs(sequences)
    for row, tokens in enumerate(unpadded(sequences)):
        read, context, places = dict(sequences.observations[row]), [*sequences.prompts[row]], []
        for number, token in enumerate(tokens):
            context += [*read.get(number, ()), token]
            places.append(len(context) - 2)
        table = model(torch.tensor([context], device=model.device)).logits[0].log_softmax(-1)
        assert ours[row, : len(tokens)].tolist() == pytest.approx(
            table[places, tokens].tolist(), abs=1e-3
        )


@pytest.mark.parametrize("extra", [{}, {"model.lora_rank": 4}, {"rollout.stop": "1"}])
def test_a_later_turn_reads_only_its_new_tokens_and_samples_the_same(extra, monkeypatch):
    from trainer.rollout.pasts import Reader
    from trainer.rollout.sampler import Sampler

    read, original = [], Reader._read
    monkeypatch.setattr(Reader, "_read", lambda *a: read.extend(map(len, a[1])) or original(*a))
    learner = make_learner(DIGITS | extra | {"model.max_tokens": 40})
    kept = learner.collect()
    assert set(read) == {1 + len("48+81=")}
    assert len(read) == sum(map(len, kept.sequences.observations))
    gap = kept.old_logprobs_BT - learner.models.logprobs(kept.sequences)
    assert gap.abs().max() < 1e-3
    monkeypatch.setattr(Sampler, "_has_room_for_pasts", lambda *_: False)
    afresh = make_learner(DIGITS | extra).collect()
    assert unpadded(afresh.sequences) == unpadded(kept.sequences)


def test_rows_that_differ_only_in_what_they_read_are_not_merged():
    learner = make_learner()
    twins = from_tokens([(1, 2)] * 2, [[3, 4]] * 2)
    logprobs = learner.models.logprobs(replace(twins, observations=(((1, (9,)),), ((1, (20,)),))))
    assert logprobs[0, 0] == pytest.approx(logprobs[1, 0]) and logprobs[0, 1] != logprobs[1, 1]


def test_more_episodes_than_seats_go_in_rounds(monkeypatch):
    at_once = make_learner(DIGITS).collect()
    monkeypatch.setattr("trainer.episodes.play.SEATS", 5)
    in_rounds = make_learner(DIGITS).collect()
    assert unpadded(in_rounds.sequences) == unpadded(at_once.sequences)
    assert in_rounds.rewards_B.equal(at_once.rewards_B)


@pytest.mark.parametrize("extra", [{}, {"algorithm": "grpo", "model.lora_rank": 4}])
def test_a_run_resumes_exactly(extra, tmp_path):
    values = DIGITS | extra | {"data.demonstration_column": "answer"}
    whole, first, second = (make_learner(values) for _ in range(3))
    expected = train(whole, 4)
    train(first, 2)
    first.save(tmp_path)
    second.load(tmp_path)
    assert train(second, 2) == expected[2:] and identical(tensors(second), tensors(whole))


@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_the_model_learns_to_need_fewer_turns(algorithm):
    learner = make_learner(DIGITS | {"algorithm": algorithm, "data.batch_size": 16})
    before = learner.evaluate("val")
    steps = train(learner, 20)
    assert learner.evaluate("val").score > before.score + 0.1
    assert sum(one.turns for one in steps[-4:]) < sum(one.turns for one in steps[:4])
