"""Which logged key holds which signal."""

import re
from functools import lru_cache

# Best first. Names are compared without case, punctuation, plurals and words such as "mean".
KEYS = {
    "step": "global_step trainer/global_step step _step iteration iter update update_step num_step",
    "epoch": "epoch",
    "total_steps": "total_steps max_steps",
    "reward": """critic/score/mean objective/scores reward env/reward_mean ppo/mean_scores
        raw_reward total_reward reward/all env/all/reward/total episode_reward ep_rew_mean
        reward/overall reward_score critic/rewards/mean objective/rlhf_reward rm_score score
        episode_return episodic_return return accuracy acc success_rate""",
    "reward_variance": "reward_variance reward_var reward_std std_reward env/reward_std",
    "reward_max": "critic/score/max reward_max max_reward",
    "no_signal_groups": "frac_reward_zero_std no_signal_groups",
    "kl": """actor/reward_kl_penalty critic/kl actor/kl_loss kl kl_div kl_divergence ref_kl kl_ref
        kl_to_ref objective/kl""",
    "update_kl": """update_kl actor/ppo_kl ppo_kl policy/approxkl_avg ppo/policy/approxkl approx_kl
        approxkl""",
    "engine_kl": "engine_kl rollout_corr/k3_kl rollout_corr/kl mismatch/mismatch_kl vllm_kl",
    "effective_sample_size": "rollout_corr/rollout_is_eff_sample_size",
    "entropy": """actor/entropy policy/entropy_avg ppo/policy/entropy entropy token_entropy
        actor/entropy_loss entropy_loss""",
    "response_tokens": """response_length completions/mean_length response_tokens completion_tokens
        tokens/responses_len_mean gen_length generation_length output_length gen_tokens length""",
    "truncated": """response_length/clip_ratio completions/clipped_ratio truncated truncated_rate
        truncated_ratio truncation_rate truncation_ratio""",
    "repetition": "repetition",
    "diversity": "diversity",
    "policy_loss": """actor/pg_loss loss/policy_avg ppo/loss/policy policy_loss pg_loss actor_loss
        loss total_loss grpo_loss ppo_loss""",
    "value_loss": "critic/vf_loss loss/value_avg ppo/loss/value value_loss critic_loss vf_loss",
    "explained_variance": "critic/vf_explained_var ppo/val/var_explained explained_variance",
    "clip_fraction": """actor/pg_clipfrac clip_ratio/region_mean policy/clipfrac_avg
        ppo/policy/clipfrac ppo_clip_ratio clip_ratio clip_fraction clipfrac""",
    "grad_norm": "actor/grad_norm grad_norm gradient_norm policy_grad_norm",
    "critic_grad_norm": "critic/grad_norm",
    "lr": "actor/lr actor/lr(1e-4) learning_rate lr ppo/learning_rate policy_lr",
    "kl_coef": """actor/reward_kl_penalty_coeff critic/kl_coeff actor/kl_coef objective/kl_coef
        kl_coef kl_coeff beta""",
    "score": """eval_reward val_reward validation_reward val_score eval_score eval_accuracy eval_acc
        val_accuracy val_acc test_accuracy test_acc""",
    "monitor_score": "monitor_score",
    "step_seconds": "timing_s/step step_time step_seconds",
}

# Keys that hold a name of the user's own, such as a data set's. They rank below those above.
_PATTERNS = (
    ("score", re.compile(r"val_core_.*(acc|reward|score)(_\d+)?")),
    ("score", re.compile(r"val_(.*_)?test_score(_.*)?|eval_.*_pass1")),
    ("reward", re.compile(r"reward_(reward|total)(_fn|_func|_function)?")),
)

_FILLERS = {"mean", "avg", "average", "train", "training", "batch", "metric", "chart"}
_SPELLINGS = {"len": "length", "resp": "response"}


@lru_cache(maxsize=4096)
def plain(key: str) -> str:
    """`key` reduced to its words: `train/Avg Response Len` is `response_length`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower()
    words = [re.sub(r"(?<=[^s])s$", "", word) for word in re.findall(r"[^\W_]+", spaced)]
    if words[:1] == ["rollout"] and words[1:2] != ["corr"]:
        del words[0]
    return "_".join(_SPELLINGS.get(word, word) for word in words if word not in _FILLERS)


_RANKS = {
    plain(key): (signal, rank)
    for signal, keys in KEYS.items()
    for rank, key in reversed(list(enumerate(keys.split())))
}


def meaning(key: str) -> tuple[str, int] | None:
    """The signal that `key` holds and its rank among that signal's keys, lowest best."""
    name = plain(key)
    if name in _RANKS:
        return _RANKS[name]
    for rank, (signal, pattern) in enumerate(_PATTERNS, start=100):
        if pattern.fullmatch(name):
            return signal, rank
    return None
