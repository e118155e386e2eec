"""The policy on held-out prompts, with the same random numbers in every run."""

import math
from collections.abc import Hashable, Sequence
from copy import copy
from functools import cached_property

from trainer.config import TrainerConfig
from trainer.data.examples import Prompt
from trainer.episodes.episode import Episode
from trainer.inputs.setup import Setup
from trainer.interface import Evaluation, Sample, Script, Split
from trainer.sequences import Sequences, Tokens, from_tokens
from trainer.state.position import held_out_uniforms
from trainer.step.estimates import mean_and_error, named_figures, prompt_means, prompt_scores
from trainer.step.general_text import SENTENCES
from trainer.step.measures import diversity, repetition
from trainer.step.models import Models
from trainer.step.rollout import Rollouts

_SCRIPTS = 16
_SAMPLES = 8
_PERPLEXITY_PROMPTS = 64
_SENTENCE_TOKENS = 32
_KEPT_STARTS = 8

# Every trial of a sweep starts from the same model. Each entry holds its setup, whose identity is
# part of the key, so that the id cannot pass to another.
_starts: dict[Hashable, tuple[Setup, Evaluation]] = {}


def forget_starts() -> None:
    _starts.clear()


class Evaluator:
    def __init__(
        self, config: TrainerConfig, setup: Setup, models: Models, rollouts: Rollouts
    ) -> None:
        self._config = config
        self._setup = setup
        self._models = models
        self._rollouts = rollouts

    def evaluate_start(self, split: Split, model: Hashable) -> Evaluation:
        """As `evaluate`, for a policy that still equals the reference, which `model` stands for."""
        config, setup = self._config, self._setup
        key = (
            (model, split),
            tuple(map(id, (*self._prompts(split), setup.reward, setup.monitor, setup.stage))),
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
        n, validates = config.n, split == "val"
        uniforms_BT = held_out_uniforms(range(len(prompts)), len(prompts), n, limit, not validates)
        asked = [prompt for prompt in prompts for _ in range(n)]
        episodes = self._rollouts.sample(asked, uniforms_BT, config.greedy)
        monitored = (
            self._rollouts.score([*map(copy, episodes)], setup.monitor) if setup.monitor else []
        )
        self._rollouts.note_unscored(episodes)
        self._rollouts.note_unscored(monitored)
        sampled, values, firsts = self._models.sampled(episodes), _rewards(episodes), episodes[::n]
        mask_BT = sampled.sequences.mask_BT
        if config.greedy or self._config.rollout.truncates:
            kl = self._models.exact_kl(sampled.sequences)
        else:
            reference_BT = self._models.logprobs(sampled.sequences, reference=True)
            kl = float((sampled.logprobs_BT - reference_BT)[mask_BT].mean())
        entropy_BT = -sampled.logprobs_BT if sampled.entropy_BT is None else sampled.entropy_BT
        score, score_error = mean_and_error(prompt_scores(values, n))
        variety, sets = diversity(firsts), [one.held_out_set for one in prompts]
        return Evaluation(
            score=score,
            score_error=score_error,
            rewards=prompt_means(values, n),
            lengths=prompt_means([len(one.tokens) for one in episodes], n),
            finite=math.isfinite(kl) and self._models.policy_is_finite(),
            kl=kl,
            entropy=float(entropy_BT[mask_BT].mean()),
            repetition=repetition(episodes),
            diversity=1.0 if variety is None else variety,
            perplexity=self._perplexity(self._fixed_text) if validates else None,
            monitor_rewards=prompt_means(_rewards(monitored), n) if monitored else None,
            samples=tuple(map(_sample, firsts[:_SAMPLES])),
            responses=tuple(one.shown for one in firsts) if validates else (),
            prompts=tuple(one.prompt.plain for one in firsts) if validates else (),
            unscored=sum(map(math.isnan, values)) / len(values),
            general_perplexity=self.general_perplexity() if validates else None,
            distinct_answers=len({repr(one.ground_truth) for one in prompts} - {"None", "''"}),
            named=named_figures(values, [one.components for one in episodes], sets, config),
            response_rewards=values if n > 1 else (),
            played=setup.stage is not None,
            scripts=_scripts(firsts) if setup.stage and validates else {},
        )

    def _prompts(self, split: Split) -> Sequence[Prompt]:
        return self._setup.val if split == "val" else self._setup.test

    def general_perplexity(self) -> float | None:
        return self._perplexity(self._general_text)

    def _perplexity(self, text: Sequences | None, reference: bool = False) -> float | None:
        if text is None:
            return None
        return float((-self._models.logprobs(text, reference)[text.mask_BT].double().mean()).exp())

    @cached_property
    def _general_text(self) -> Sequences | None:
        """None unless the starting model predicts it far better than a blind guess does: a model
        that never knew English has none to forget."""
        tokenizer = self._setup.tokenizer
        rows = [tokenizer.encode(text)[:_SENTENCE_TOKENS] for text in SENTENCES]
        text = from_tokens([tuple(row[:1]) for row in rows], [row[1:] for row in rows])
        start = self._perplexity(text, reference=True)
        return text if start and start < math.pow(len(tokenizer), 0.75) else None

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


def went_well(episode: Episode) -> bool:
    return math.isfinite(episode.reward) and not any(turn.errors for turn in episode.turns)


def _scripts(episodes: Sequence[Episode]) -> dict[int, Script]:
    """Those that call a tool, if any does, since only they can show that it has broken."""
    sound = {number: one for number, one in enumerate(episodes) if went_well(one)}
    calling = [number for number, one in sound.items() if any(turn.calls for turn in one.turns)]
    return {
        at: [turn.tokens for turn in sound[at].turns] for at in (calling or [*sound])[:_SCRIPTS]
    }


def _rewards(episodes: Sequence[Episode]) -> tuple[float, ...]:
    return tuple(one.reward for one in episodes)


def _sample(episode: Episode) -> Sample:
    reward = episode.reward if math.isfinite(episode.reward) else None
    return Sample(episode.prompt.plain, episode.shown, reward)
