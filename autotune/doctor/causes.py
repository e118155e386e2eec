"""The likely cause of a run's trouble, from what else moved around its onset."""

from autotune.doctor.diagnosis import Diagnosis, OnsetContext
from autotune.watchdog.rules import rule_named
from autotune.watchdog.rules.base import Cause

_CRASHES = {
    "out_of_memory": Cause("The job ran out of memory", ("memory",)),
    "communication": Cause(
        "One process waited in vain for another",
        check="Read every rank's own log: one usually died or stalled first.",
    ),
    "preempted": Cause("The scheduler ended the job"),
}
_LABELS = {
    "entropy": "entropy",
    "response_tokens": "response length",
    "truncated": "responses cut off at the length limit",
    "kl": "KL",
    "grad_norm": "the gradient norm",
    "engine_kl": "the KL between engine and trainer",
}
_WORDS = {"cut": "{} went from {:.0%} to {:.0%}", "negative": "{0} stood at {2:.3g}"}


def likely_cause(diagnosis: Diagnosis) -> Cause | None:
    trouble = diagnosis.trouble
    if trouble is None:
        return _CRASHES.get(diagnosis.ended)
    if trouble.rule == "stalled":
        return _why_stalled(diagnosis.context, trouble.evidence["reward"])
    moved = _moved(diagnosis.context)
    cause = rule_named(trouble.rule).cause or _why_it_fell(moved)
    numbers = "; ".join(moved.values())
    remedies = cause.remedies + _CRASHES.get(diagnosis.ended, Cause("")).remedies
    return Cause(f"{cause.text}: {numbers}" if numbers else cause.text, remedies, cause.check)


def _moved(context: OnsetContext) -> dict[str, str]:
    """The signs that stand out, each with its numbers."""
    found = {}
    for name in filter(context.before.__contains__, context.after):
        old, new = context.before[name], context.after[name]
        if sign := _sign(name, old, new):
            found[sign] = _WORDS.get(sign, "{} went from {:.4g} to {:.4g}").format(
                _LABELS[name], old, new
            )
    return found


def _sign(name: str, old: float, new: float) -> str | None:
    signs = {
        "entropy": {"noisy": new > max(2 * old, old + 0.5), "certain": new < old / 3},
        "response_tokens": {"longer": new > 1.4 * old, "shorter": new < old / 1.6},
        "truncated": {"cut": new > old + 0.3},
        "kl": {"negative": new < -0.02, "far": new > max(3 * old, old + 0.1)},
        "grad_norm": {"steep": new > 5 * old > 0},
        "engine_kl": {"mismatch": abs(new) > max(0.02, 3 * abs(old))},
    }
    return next((sign for sign, shows in signs[name].items() if shows), None)


def _why_it_fell(moved: dict[str, str]) -> Cause:
    if "mismatch" in moved:
        return Cause("The rollout engine and the trainer drifted apart", ("correction", "lr"))
    if "negative" in moved:
        return Cause(
            "The KL estimate turned negative, so its penalty paid the policy to drift",
            ("lr", "estimator"),
            "Check that the scored tokens are the sampled ones: no tool output, no re-tokenizing.",
        )
    if "noisy" in moved:
        return Cause(
            "Updates were too large, and the text became noise", ("lr", "kl", "entropy_off")
        )
    if "cut" in moved:
        return Cause(
            "Responses grew into the length limit, and lost their answers", ("lr", "length")
        )
    if "steep" in moved or "far" in moved:
        return Cause("Updates were too large", ("lr", "kl"))
    if "certain" in moved or "shorter" in moved:
        return Cause("The policy stopped exploring", ("lr", "kl", "entropy_on"))
    if "longer" in moved:
        return Cause("Responses ran away in length", ("lr", "kl"))
    return Cause(
        "Nothing else in the log moved with it. Too high a learning rate is the usual cause",
        ("lr", "kl"),
        "Check, too, that the data and the reward did not change at the onset.",
    )


def _why_stalled(context: OnsetContext, reward: float) -> Cause:
    length, longest = context.after.get("response_tokens"), context.longest_response
    pinned = length == longest and (longest or 0) >= 16 and (longest or 0) % 1 == 0
    if context.after.get("truncated", float(pinned)) >= 0.8:
        limit = f" of {longest:.0f} tokens" if longest else ""
        return Cause(
            f"Responses hit the length limit{limit} before they give an answer", ("length",)
        )
    if reward > 0:
        return Cause(
            "The reward does not tell one response from another",
            check="Try it on a few responses. If they are all right, use harder prompts.",
        )
    return Cause(
        "No response earns a reward",
        check="Try the reward on a few responses: the answer's format may not be the one that it "
        "looks for. Otherwise start from easier prompts or a fine-tuned model.",
    )
