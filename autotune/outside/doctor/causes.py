"""The likely cause of a run's trouble, from what else moved around its onset."""

import re
from collections.abc import Callable, Iterator

from autotune.outside.doctor.assessment import FEW_RECORDS
from autotune.outside.doctor.diagnosis import Diagnosis
from autotune.watchdog.history import History
from autotune.watchdog.noise import mean, median
from autotune.watchdog.rules import RULES
from autotune.watchdog.rules.base import Cause
from autotune.watchdog.rules.signs import NAMES, NEGATIVE_KL
from autotune.watchdog.verdict import Verdict

_CRASHES = {
    "out_of_memory": Cause(
        "The job ran out of memory",
        ("memory",),
        "If batches are sized by tokens, halve those. If vLLM ran out, lower its share of memory.",
    ),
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
_FIRST_STEPS, _BEFORE = 3, 32

_MISMATCH = Cause("The rollout engine and the trainer disagreed", ("correction", "lr"))
_NEGATIVE = NEGATIVE_KL._replace(remedies=("lr", "estimator"))
_RANDOM = Cause("The policy turned random", ("lr", "kl", "entropy_off"))
_CUT_OFF = Cause("Responses grew into the length limit, and lost their answers", ("lr", "length"))
_STEEP = Cause("The gradients exploded", ("lr", "kl"))
_FAR = Cause("The policy drifted too far from the reference model", ("kl", "lr"))
_CERTAIN = Cause("The policy stopped exploring", ("lr", "kl", "entropy_on"))
_LONGER = Cause("Responses ran away in length", ("lr", "kl"))
_SHORTER = Cause("Responses shrank", ("lr", "kl"))
# Which move of which signal shows which cause, the most telling first.
_SIGNS: tuple[tuple[str, Callable[[float, float], bool], Cause], ...] = (
    ("engine_kl", lambda _, new: abs(new) > 0.02, _MISMATCH),
    ("kl", lambda _, new: new < -0.02, _NEGATIVE),
    ("summed_kl", lambda _, new: new < -1, _NEGATIVE),
    ("entropy", lambda old, new: new > max(2 * old, old + 0.5), _RANDOM),
    ("summed_entropy", lambda old, new: new > 2 * old, _RANDOM),
    ("truncated", lambda old, new: new > old + 0.3, _CUT_OFF),
    ("grad_norm", lambda old, new: new > 5 * old > 0, _STEEP),
    ("kl", lambda old, new: new > max(3 * old, old + 0.1), _FAR),
    ("summed_kl", lambda old, new: new > max(3 * old, old + 2), _FAR),
    ("entropy", lambda old, new: new < old / 3, _CERTAIN),
    ("summed_entropy", lambda old, new: new < old / 3, _CERTAIN),
    ("response_tokens", lambda old, new: new > 1.4 * old, _LONGER),
    ("response_tokens", lambda old, new: new < old / 1.6, _SHORTER),
)


def likely_cause(diagnosis: Diagnosis) -> Cause | None:
    trouble, crash = diagnosis.trouble, _why_it_died(diagnosis)
    if trouble is None:
        check = "Compare the last checkpoint with an earlier one on held-out prompts."
        slight = Cause("The decline is too small or too new for the log to show why", check=check)
        return crash or next((RULES[v.rule].cause or slight for v in diagnosis.warnings), None)
    if diagnosis.verdict == "stalled":
        return _why_stalled(diagnosis.history, trouble)
    cause = _why_it_fell(diagnosis, trouble)
    return cause._replace(remedies=cause.remedies + (crash.remedies if crash else ()))


def signs(history: History, trouble: Verdict) -> Iterator[tuple[str, Cause, str]]:
    """Each signal that moved with the trouble, the cause that it shows, and its numbers."""
    onset = trouble.onset_step or trouble.step
    for name, shows, cause in _SIGNS:
        track = history[name]
        earlier, later = track.between(0, onset - 1), track.between(onset)
        if not (earlier and later):
            continue
        soon = later[: len(track.between(onset, trouble.step)) + FEW_RECORDS]
        old, new, end = median(earlier[-_BEFORE:]), median(soon[-4:]), median(later[-3:])
        # What has crept since the start hardly moves at the onset. KL and entropy creep in every
        # run, so only a drift that goes on is a sign.
        creeps = name.endswith(("kl", "entropy")) and abs(end - old) > abs(old) / 4
        if creeps and not shows(old, new) and shows(start := median(earlier[:3]), new):
            old, new = start, end
        if shows(old, new):
            style = ".0%" if name == "truncated" else ".4g"
            moved = "stood at" if shows(old, old) else f"went from {old:{style}} to"
            yield name, cause, f"{NAMES[name]} {moved} {new:{style}}"


def _why_it_died(diagnosis: Diagnosis) -> Cause | None:
    quote = diagnosis.failure.quote if diagnosis.failure else ""
    on_host = _ON_THE_HOST.search(quote) and not _ON_THE_DEVICE.search(quote)
    leak = next((w for w in diagnosis.warnings if w.rule == "host_memory_growing"), None)
    if leak and (on_host or "ActorDied" in quote):
        return RULES[leak.rule].cause
    if on_host and diagnosis.ended == "out_of_memory":
        return _HOST_IS_FULL
    return _CRASHES.get(diagnosis.ended)


def _why_it_fell(diagnosis: Diagnosis, trouble: Verdict) -> Cause:
    if habit := next(filter(None, (_habit(v) for v in diagnosis.grounds)), None):
        return habit
    moved = list(signs(diagnosis.history, trouble))
    causes = [cause for _, cause, _ in moved]
    if trouble.rule == "collapse" and (trouble.onset_step or 0) <= _FIRST_STEPS:
        causes[0:0] = [
            Cause(
                "The first update, or the first weight sync to the rollout engine, broke the model",
                ("lr",) if {_FAR, _STEEP, _RANDOM} & set(causes) else (),
                "Sample from the trainer's own weights after one update. If they are sound, the "
                "engine got the wrong ones: check the weight sync, its precision and any adapter.",
            )
        ]
    if cause := RULES[trouble.rule].cause or next(iter(causes), None):
        numbers = "; ".join({name: words for name, _, words in moved}.values())
        return cause._replace(text=f"{cause.text}: {numbers}") if numbers else cause
    logged = ", ".join(dict.fromkeys(NAMES[name] for name, *_ in _SIGNS if diagnosis.history[name]))
    text = f"None of these moved far at the onset: {logged}" if logged else "It has too few signals"
    check = "Check that the data, the reward and the settings did not change at the onset."
    return Cause(f"The log does not show one. {text}", ("lr", "kl"), check)


def _habit(finding: Verdict) -> Cause | None:
    """Once a score has fallen with it, a change of behaviour is known to be no gain in skill."""
    rule = RULES[finding.rule]
    check = "Read a few responses. If the reward pays for them, close that gap in it."
    return Cause(rule.cause.text, ("kl",), check) if rule.behaviour and rule.cause else None


def _why_stalled(history: History, stall: Verdict) -> Cause:
    if stall.rule == "non_finite":
        return Cause(
            "A fault of the set-up gives NaNs, so no update reaches the weights",
            check="Train in bf16 rather than fp16, try without fused kernels and padding removal, "
            "and look for a response with no scored tokens and for a reward that returns NaN.",
        )
    lengths, norms = history["response_tokens"].last(4) or [0], history["grad_norm"].last(4)
    pinned = median(lengths) == max(lengths) >= 16 and max(lengths) % 1 == 0
    cut_off = median(history["truncated"].last(4) or [pinned]) >= 0.8
    alike, variances = history["no_signal_groups"].last(16), history["reward_variance"].last(16)
    if norms and not any(norms) and (mean(alike) < 0.9 if alike else median(variances or [0]) > 0):
        return Cause(
            "Responses do differ in reward, yet no gradient reaches the weights: a fault of the "
            "set-up",
            ("length",) if cut_off else (),
            "Check that some parameters are trainable (the adapter's targets, frozen layers, "
            "gradient checkpointing), and that the loss does not mask every token, as masking "
            "truncated responses can.",
        )
    if cut_off:
        return Cause("Responses hit the length limit before they give an answer", ("length",))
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
