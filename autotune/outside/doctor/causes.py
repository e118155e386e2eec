"""The likely cause of a run's trouble, from what else moved around its onset."""

import re

from autotune.outside.doctor.diagnosis import Diagnosis, OnsetContext
from autotune.watchdog.rules import rule_named
from autotune.watchdog.rules.base import Cause, Cure
from autotune.watchdog.rules.signs import NEGATIVE_KL
from autotune.watchdog.verdict import Verdict

_CRASHES = {
    "out_of_memory": Cause("The job ran out of memory", ("memory",)),
    "communication": Cause(
        "One process waited in vain for another",
        check="Read every rank's own log: one usually died or stalled first.",
    ),
    "preempted": Cause("The scheduler ended the job"),
}
_ON_THE_DEVICE = re.compile(r"CUDA|CUBLAS|HIP|NPU|XPU|MPS|GPU|torch\.|cache blocks|failure \d")
_ON_THE_HOST = re.compile(
    r"(?i)oom[-_ ]?kill|killed|^MemoryError|allocate memory|bad_alloc|MEMLIMIT|OUT_OF_MEMORY|Kill "
)
_HOST_IS_FULL = Cause(
    "The host ran out of memory, not the GPU",
    check="Ask for more host memory, or use less: offload less to the CPU, and run fewer data "
    "loader and reward workers.",
)
_LABELS = {
    "entropy": "entropy",
    "summed_entropy": "entropy",
    "response_tokens": "response length",
    "truncated": "responses cut off at the length limit",
    "kl": "KL",
    "summed_kl": "KL",
    "grad_norm": "the gradient norm",
    "engine_kl": "the KL between engine and trainer",
}
_FIRST_STEPS = 3


def likely_cause(diagnosis: Diagnosis) -> Cause | None:
    trouble, crash = diagnosis.trouble, _why_it_died(diagnosis)
    if trouble is None:
        warned = next((_explain(warning, diagnosis) for warning in diagnosis.warnings), None)
        return crash or warned
    if diagnosis.verdict == "stalled":
        return _why_stalled(diagnosis.context, trouble)
    cause = _explain(trouble, diagnosis)
    return cause._replace(remedies=cause.remedies + (crash.remedies if crash else ()))


def cited_signals(diagnosis: Diagnosis) -> list[str]:
    """The signals that the verdict and the cause rest on, most telling first."""
    findings = filter(None, [diagnosis.trouble, *diagnosis.warnings])
    checks = filter(None, (rule_named(finding.rule).detector for finding in findings))
    # A rule that reads many signals, as those for NaNs do, points at none of them.
    cited = [name for check in checks if len(check.needs) <= 2 for name in check.needs]
    cited += [name for name, _ in _signs(diagnosis.context).values() if diagnosis.trouble]
    if any(rule_named(finding.rule).after_update for finding in diagnosis.findings):
        cited += [use.signal for use in diagnosis.keys if use.signal.startswith("score/")]
    return [*cited, *diagnosis.not_finite] if diagnosis.trouble or diagnosis.warnings else []


def _why_it_died(diagnosis: Diagnosis) -> Cause | None:
    quote = diagnosis.failure.quote if diagnosis.failure else ""
    on_host = _ON_THE_HOST.search(quote) and not _ON_THE_DEVICE.search(quote)
    leak = next((w for w in diagnosis.warnings if w.rule == "host_memory_growing"), None)
    if leak and (on_host or "ActorDied" in quote) and (cause := rule_named(leak.rule).cause):
        return cause._replace(text=f"{cause.text}: {leak.seen}")
    if on_host and diagnosis.ended == "out_of_memory":
        return _HOST_IS_FULL
    return _CRASHES.get(diagnosis.ended)


def _explain(finding: Verdict, diagnosis: Diagnosis) -> Cause:
    context, own = diagnosis.context, rule_named(finding.rule).cause
    if own and finding is not diagnosis.trouble:
        return own
    if finding.onset_step is None:  # It has no date, around which anything could have moved.
        text = "The decline is too gradual, too noisy or too new to show one"
        return Cause(text, check="Compare the last checkpoint with an earlier one before using it.")
    signs = _signs(context)
    if finding.rule == "collapse" and finding.onset_step <= _FIRST_STEPS:
        own = _why_it_broke_at_once(not signs.keys().isdisjoint(("far", "steep", "noisy")))
    cause = own or _why_it_fell(set(signs), context)
    numbers = "; ".join(words for _, words in signs.values())
    return cause._replace(text=f"{cause.text}: {numbers}") if numbers else cause


def _signs(context: OnsetContext) -> dict[str, tuple[str, str]]:
    """The signs that stand out, each with its signal and its numbers."""
    found = {}
    for name in filter(context.before.__contains__, context.after):
        old, new = context.before[name], context.after[name]
        sign = _sign(name, old, new)
        # What has crept since the start of the run hardly moves around the onset.
        crept = name in ("kl", "summed_kl", "entropy", "summed_entropy")
        if crept and sign is None and (sign := _sign(name, context.start[name], new)):
            old, new = context.start[name], context.end.get(name, new)
            # KL grows and entropy falls in every run, so only a drift that goes on is a sign.
            before = context.before[name]
            sign = sign if abs(new - before) > abs(before) / 4 and _sign(name, old, new) else None
        if sign == "negative":
            found[sign] = name, f"KL stood at {new:.3g}"
        elif sign:
            found[sign] = name, _movement(name, old, new)
    return found


def _movement(name: str, old: float, new: float) -> str:
    style = ".0%" if name == "truncated" else ".4g"
    return f"{_LABELS[name]} went from {old:{style}} to {new:{style}}"


def _sign(name: str, old: float, new: float) -> str | None:
    entropy = {"noisy": new > max(2 * old, old + 0.5), "certain": new < old / 3}
    signs = {
        "entropy": entropy,
        "summed_entropy": entropy,
        "response_tokens": {"longer": new > 1.4 * old, "shorter": new < old / 1.6},
        "truncated": {"cut": new > old + 0.3},
        "kl": {"negative": new < -0.02, "far": new > max(3 * old, old + 0.1)},
        "summed_kl": {"negative": new < -1, "far": new > max(3 * old, old + 2)},
        "grad_norm": {"steep": new > 5 * old > 0},
        "engine_kl": {"mismatch": abs(new) > 0.02},
    }
    return next((sign for sign, shows in signs[name].items() if shows), None)


def _why_it_broke_at_once(policy_moved: bool) -> Cause:
    check = (
        "Sample from the trainer's own weights after one update. If they are sound, the rollout "
        "engine was given the wrong ones: check the weight sync, its precision and any adapter."
    )
    text = "The first update, or the first weight sync to the rollout engine, broke the model"
    return Cause(text, ("lr",) if policy_moved else (), check)


def _why_it_fell(signs: set[str], context: OnsetContext) -> Cause:
    decayed = context.lr and context.peak_lr and context.lr < context.peak_lr / 2
    # A run that was sound at twice the learning rate did not fail for the size of its steps.
    remedies: tuple[Cure, ...] = ("kl", "lr") if decayed else ("lr", "kl")
    aside = ""
    if decayed:
        aside = (
            f"The learning rate had already fallen from {context.peak_lr:.2g} to {context.lr:.2g}, "
            "so a lower one alone is unlikely to be the cure."
        )
    if "mismatch" in signs:
        return Cause("The rollout engine and the trainer disagreed", ("correction", "lr"))
    if "negative" in signs:
        text = "The KL estimate turned negative, so its penalty paid the policy to drift"
        return Cause(text, ("lr", "estimator"), NEGATIVE_KL.check)
    if "noisy" in signs:
        why = "Entropy ran away" if decayed else "Updates were too large"
        return Cause(f"{why}, and the text became noise", (*remedies, "entropy_off"), aside)
    if "cut" in signs:
        text = "Responses grew into the length limit, and lost their answers"
        return Cause(text, ("lr", "length"))
    if "steep" in signs:
        return Cause("The gradients exploded", remedies, aside)
    if "far" in signs:
        return Cause("The policy drifted too far from the reference model", ("kl", "lr"), aside)
    if signs & {"certain", "shorter"}:
        return Cause("The policy stopped exploring", (*remedies, "entropy_on"), aside)
    if "longer" in signs:
        return Cause("Responses ran away in length", remedies, aside)
    check = f"Check that the data and the reward did not change at the onset. {aside}"
    return Cause(_no_clear_sign(context), remedies, check.strip())


def _no_clear_sign(context: OnsetContext) -> str:
    compared = [
        (n, old, context.after[n]) for n, old in context.before.items() if n in context.after
    ]
    if not compared:
        return "The log holds too few other signals to show one"
    moves = [
        _movement(name, old, new)
        for name, old, new in compared
        if abs(new - old) > (0.1 if name == "truncated" else 0.15 * abs(old))
    ]
    if moves:
        return f"No signal moved far enough to show one, though {'; '.join(moves)}"
    held = ", ".join(dict.fromkeys(_LABELS[name] for name, *_ in compared))
    return f"The log does not show one. These held steady at the onset: {held}"


def _why_stalled(context: OnsetContext, stall: Verdict) -> Cause:
    if stall.rule == "non_finite":
        return Cause(
            "A fault of the set-up gives NaNs, so no update reaches the weights",
            check="Train in bf16 rather than fp16, try without fused kernels and padding removal, "
            "and look for a response with no scored tokens and for a reward that returns NaN.",
        )
    length, longest = context.after.get("response_tokens"), context.longest_response
    pinned = length == longest and (longest or 0) >= 16 and (longest or 0) % 1 == 0
    cut_off = context.after.get("truncated", float(pinned)) >= 0.8
    if context.responses_differ and context.after.get("grad_norm") == 0:
        return Cause(
            "Responses do differ in reward, yet no gradient reaches the weights: a fault of the "
            "set-up",
            ("length",) if cut_off else (),
            "Check that some parameters are trainable (the adapter's targets, frozen layers, "
            "gradient checkpointing), and that the loss does not mask every token, as masking "
            "truncated responses can.",
        )
    if cut_off:
        limit = f" of {longest:.0f} tokens" if longest else ""
        text = f"Responses hit the length limit{limit} before they give an answer"
        return Cause(text, ("length",))
    if stall.evidence["reward"] > 0:
        return Cause(
            "The reward does not tell one response from another",
            check="Try it on a few responses. If they are all right, use harder prompts.",
        )
    return Cause(
        "No response earns a reward, so the grader may never fire",
        check="Try the reward on a few responses: the answer's format may not be the one that it "
        "looks for. Otherwise start from easier prompts or a fine-tuned model.",
    )
