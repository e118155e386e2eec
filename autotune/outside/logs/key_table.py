"""Which logged key holds which signal."""

import re
from functools import lru_cache
from itertools import product

from autotune.outside.logs.trainers import TRAINERS

# The common names, best first. Each trainer's own rank above them. Names are compared without case,
# punctuation, plurals and words such as "mean".
_COMMON = {
    "step": "global_step trainer/global_step step _step iteration iter update update_step num_step",
    "epoch": "epoch",
    "total_steps": "total_steps max_steps",
    "total_epochs": "total_epochs",
    "reward": """reward raw_reward total_reward reward/all env/all/reward/total
        episode_reward ep_rew_mean reward/overall reward_score |
        rm_score score episode_return episodic_return return accuracy acc success_rate""",
    "reward_variance": "reward_variance reward_var reward_std std_reward",
    "reward_max": "reward_max max_reward",
    "no_signal_groups": "no_signal_groups",
    "kl": "kl kl_div kl_divergence ref_kl kl_ref kl_to_ref",
    "update_kl": "update_kl ppo_kl approx_kl approxkl",
    "engine_kl": "engine_kl mismatch/mismatch_kl vllm_kl",
    "entropy": "entropy token_entropy | entropy_loss",
    "response_tokens": """response_length response_tokens completion_tokens | gen_length
        generation_length output_length gen_tokens length""",
    "truncated": "truncated truncated_rate truncated_ratio truncation_rate truncation_ratio",
    "turns": "turns",
    "tool_calls": "tool_calls",
    "tool_errors": "tool_errors",
    "repetition": "repetition",
    "diversity": "diversity",
    "policy_loss": "policy_loss pg_loss actor_loss loss total_loss grpo_loss ppo_loss",
    "value_loss": "value_loss critic_loss vf_loss",
    "explained_variance": "explained_variance",
    "clip_fraction": "ppo_clip_ratio clip_ratio clip_fraction clipfrac",
    "grad_norm": "grad_norm gradient_norm policy_grad_norm",
    "lr": "learning_rate lr | policy_lr",
    "kl_coef": "kl_coef kl_coeff beta",
    "score": """eval_reward val_reward validation_reward val_score eval_score eval_accuracy eval_acc
        validation_accuracy val_accuracy val_acc test_accuracy test_acc""",
    "monitor_score": "monitor_score",
    "host_memory_gb": "host_memory_gb cpu_memory_used_gb",
    "step_seconds": "step_time step_seconds",
}
KEYS: dict[str, list[str]] = {signal: [] for signal in _COMMON}
for _side, _table in product((0, 2), [*(trainer.keys for trainer in TRAINERS), _COMMON]):
    for _signal, _keys in _table.items():
        KEYS.setdefault(_signal, []).extend(_keys.partition("|")[_side].split())

# People's own names, by their words. They rank below those above. Only the words that are listed
# may stand around a signal's, since most others (`max`, `warmup`, `val`) make it another quantity.
_PATTERNS = {
    "score": r"val_test_score",
    "reward": r"reward_(reward|total)(_fn|_func|_function)?",
    "step": r"(grpo|ppo|rloo|dapo|rl|outer)_(step|iter|iteration)|(step|iter)_(idx|index)",
    "response_tokens": r"(policy_)?(response|completion|generation)(_token|_length)+(_count)?",
    "turns": r"((episode|agent|env)_)?(num_|n_)?turn(_count)?(_per_episode)?",
    "tool_calls": r"((episode|agent|env)_)?(num_|n_)?tool_(call|use)(_count)?(_per_episode)?",
    "kl": r"(policy_)?ref(erence)?_(model_|policy_)?kl",
    "entropy": r"(policy|response)(_token)?_entropy",
}
# A validation set or a reward component, and its name. Exports may write `_` for `/` and `@`.
_NAMED = (
    (
        "score",
        re.compile(
            r"val[-_]core[/_](.+?)[/_](?:acc|reward|score)(?:[/_]mean)?(?:[@_]\d+|_at_\d+)?"
        ),
    ),
    ("score", re.compile(r"val[/_](?:.*[/_])??test_score[/_](.+)")),
    ("score", re.compile(r"(?:eval/)?eval_(.+)_pass1")),
    ("score", re.compile(r"(?:eval|val|test)/(?!rewards?/)([^/]+)/(?:acc|accuracy|score|reward)")),
    ("reward", re.compile(r"(?:train/)?reward(?:s|_extra)?/([^/]+)(?:/mean)?")),
)
_STATISTICS = {"", "std", "var", "max", "min", "median", "all", "overall", "total"}

_FILLERS = {"mean", "avg", "average", "train", "training", "batch", "metric", "chart"}
_SPELLINGS = {"len": "length", "resp": "response"}


@lru_cache(maxsize=4096)
def key_words(key: str) -> str:
    """`key` reduced to its words: `train/Avg Response Len` is `response_length`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower()
    words = [re.sub(r"(?<=[^s])s$", "", word) for word in re.findall(r"[^\W_]+", spaced)]
    if words[:1] == ["rollout"] and words[1:2] != ["corr"]:
        del words[0]
    return "_".join(_SPELLINGS.get(word, word) for word in words if word not in _FILLERS)


_RANKS = {
    key_words(key): (signal, rank)
    for signal, keys in KEYS.items()
    for rank, key in reversed(list(enumerate(keys)))
}


@lru_cache(maxsize=4096)
def meaning(key: str) -> tuple[str, int] | None:
    """The signal that `key` holds and its rank among that signal's keys, lowest best."""
    name = key_words(key)
    if name in _RANKS:
        return _RANKS[name]
    for rank, (signal, pattern) in enumerate(_PATTERNS.items(), start=100):
        if re.fullmatch(pattern, name):
            return signal, rank
    return None


@lru_cache(maxsize=4096)
def named_signal(key: str) -> tuple[str, int] | None:
    """`score/NAME` for a validation set, or `reward/NAME` for a component, and a rank."""
    for kind, pattern in _NAMED if len(key) < 300 else ():
        found = pattern.fullmatch(key.replace(" / ", "/"))
        if found and (kind == "score" or key_words(found[1]) not in _STATISTICS):
            return f"{kind}/{found[1]}", int("acc" not in key)
    return None
