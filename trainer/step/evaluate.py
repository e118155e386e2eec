"""The policy on held-out prompts, with the same random numbers in every run."""

import math
from collections.abc import Hashable, Sequence
from functools import cached_property

from trainer.config import TrainerConfig
from trainer.data.examples import Prompt
from trainer.inputs.setup import Setup
from trainer.interface import Evaluation, Sample, Split
from trainer.sequences import Sequences, Tokens
from trainer.state.position import Stream, uniforms
from trainer.step.batch import from_tokens, unpadded
from trainer.step.estimates import mean_and_error, named_figures, prompt_means, prompt_scores
from trainer.step.general_text import GeneralText
from trainer.step.measures import diversity, repetition
from trainer.step.models import Models
from trainer.step.score import Scoring

_SAMPLES = 8
_PERPLEXITY_PROMPTS = 64
_KEPT_STARTS = 8

# Every trial of a sweep starts from the same model. Each entry holds its setup, whose identity is
# part of the key, so that the id cannot pass to another.
_starts: dict[Hashable, tuple[Setup, Evaluation]] = {}


def forget_starts() -> None:
    _starts.clear()


class Evaluator:
    def __init__(
        self, config: TrainerConfig, setup: Setup, models: Models, scoring: Scoring
    ) -> None:
        self._config = config
        self._setup = setup
        self._models = models
        self._scoring = scoring
        self.general_text = GeneralText(setup, models)

    def evaluate_start(self, split: Split, model: Hashable) -> Evaluation:
        """As `evaluate`, for a policy that still equals the reference, which `model` stands for."""
        config, setup = self._config, self._setup
        key = (
            (model, split),
            tuple(map(id, (*self._prompts(split), setup.reward, setup.monitor))),
            (config.eval.n, config.eval.greedy, config.eval.pass_reward),
            config.rollout.model_dump_json(exclude={"n", "importance_cap"}),
            (config.model.device, config.model.dtype, config.model.fast_path),
        )
        if key in _starts:
            return _starts[key][1]
        evaluation = self.evaluate(split)
        # A reward that failed may work next time.
        if not evaluation.unscored and all(map(math.isfinite, evaluation.monitor_rewards or ())):
            _starts[key] = setup, evaluation
        if len(_starts) > _KEPT_STARTS:
            del _starts[next(iter(_starts))]
        return evaluation

    def evaluate(self, split: Split) -> Evaluation:
        setup, prompts = self._setup, self._prompts(split)
        config, limit = self._config.eval, self._config.rollout.max_response_tokens
        n = config.n
        # A prompt's first response gets the same numbers whatever `eval.n` is.
        uniforms_BT = uniforms(n * len(prompts), limit, Stream.EVALUATION, split == "test")
        uniforms_BT = uniforms_BT.view(n, -1, limit).transpose(0, 1).reshape(-1, limit)
        asked = [prompt for prompt in prompts for _ in range(n)]
        sampled = self._models.sample([one.tokens for one in asked], uniforms_BT, config.greedy)
        responses = unpadded(sampled.sequences)
        texts = setup.decode(responses)
        scores = self._scoring(setup.reward, asked, texts)
        monitored = self._scoring(setup.monitor, asked, texts) if setup.monitor else None
        mask_BT = sampled.sequences.mask_BT
        if config.greedy or self._config.rollout.truncates:
            kl = self._models.exact_kl(sampled.sequences)
        else:
            reference_BT = self._models.logprobs(sampled.sequences, reference=True)
            kl = float((sampled.logprobs_BT - reference_BT)[mask_BT].mean())
        entropy_BT = -sampled.logprobs_BT if sampled.entropy_BT is None else sampled.entropy_BT
        rewards = prompt_means(scores.values, n)
        score, score_error = mean_and_error(prompt_scores(scores.values, n))
        variety = diversity([prompt.tokens for prompt in prompts], texts[::n])
        shown = zip(prompts[:_SAMPLES], texts[::n], scores.values[::n], strict=False)
        return Evaluation(
            score=score,
            score_error=score_error,
            rewards=rewards,
            lengths=prompt_means([len(response) for response in responses], n),
            finite=math.isfinite(kl) and self._models.policy_is_finite(),
            kl=kl,
            entropy=float(entropy_BT[mask_BT].mean()),
            repetition=repetition(responses),
            diversity=1.0 if variety is None else variety,
            perplexity=self._perplexity() if split == "val" else None,
            monitor_rewards=None if monitored is None else prompt_means(monitored.values, n),
            samples=tuple(Sample(p.plain, t, r if math.isfinite(r) else None) for p, t, r in shown),
            responses=tuple(texts[::n]) if split == "val" else (),
            prompts=tuple(one.plain for one in prompts) if split == "val" else (),
            unscored=sum(map(math.isnan, scores.values)) / len(texts),
            general_perplexity=self.general_text.perplexity() if split == "val" else None,
            distinct_answers=len({repr(one.ground_truth) for one in prompts} - {"None", "''"}),
            named=named_figures(scores, [one.held_out_set for one in prompts], config),
            response_rewards=scores.values if n > 1 else (),
        )

    def _prompts(self, split: Split) -> Sequence[Prompt]:
        return self._setup.val if split == "val" else self._setup.test

    def _perplexity(self) -> float | None:
        if self._fixed_text is None:
            return None
        logprobs_BT = self._models.logprobs(self._fixed_text)
        return float((-logprobs_BT[self._fixed_text.mask_BT].double().mean()).exp())

    @cached_property
    def _fixed_text(self) -> Sequences | None:
        pairs = map(self._continuation, self._prompts("val")[:_PERPLEXITY_PROMPTS])
        usable = [(start, rest) for start, rest in pairs if rest]
        return from_tokens(*zip(*usable, strict=True)) if usable else None

    def _continuation(self, prompt: Prompt) -> tuple[Tokens, Tokens]:
        """The prompt's best stored response; without one, the prompt's own text."""
        if not prompt.stored:
            return prompt.tokens[:1], prompt.tokens[1:]
        best = max(prompt.stored, key=lambda r: -math.inf if r.score is None else r.score)
        tokens = best.tokens or self._setup.tokenizer.encode(best.text, add_special_tokens=False)
        return prompt.tokens, tuple(tokens[: self._config.rollout.max_response_tokens])
