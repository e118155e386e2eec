"""The end of a run of our own trainer: the returned model, its test, and the result."""

import math

from autotune.config.run_config import RunConfig
from autotune.drivers.native.flight import Flight
from autotune.pilot import health
from autotune.pilot.actions import config_key
from autotune.store.checkpoints import write_folder
from autotune.store.run_records import RunResult, versions


def land(flight: Flight, pruned: str | None) -> RunResult:
    """Write the result. A pruned run's describes its last policy, which is not tested or kept."""
    returned = flight.step
    # Choosing restores an earlier snapshot, and its knobs with it.
    settled = flight.pilot.settled(flight.learner.knobs)
    if "algorithm" in settled and flight.config.rollout.n == 1:
        settled["rollout.n"] = 2  # The fewest with which a config may ask for GRPO.
    if pruned is None:
        returned = _choose(flight)
    policy = flight.examiner.current(flight.step)
    problems = flight.examiner.problems(flight.step)
    flight.record_samples("end")
    reason = pruned or flight.stop_reason
    if pruned is None and returned == 0:
        reason = f"{reason or ''} The returned model is only the starting one.".strip()
    result = RunResult(
        status="stopped" if pruned or flight.stop_reason else "completed",
        outcome="pruned" if pruned else "stopped" if flight.stop_reason else "completed",
        reason=reason,
        healthy=not problems,
        problems=problems,
        kl=_finite(policy.kl),
        initial_score=_finite(flight.examiner.start.score),
        score=_finite(policy.score),
        score_error=_finite(policy.score_error),
        initial_test_score=_finite(flight.initial_test.score),
        steps=flight.step,
        returned_step=returned,
        interventions=flight.pilot.interventions,
        settled={config_key(flight.config, key): value for key, value in settled.items()},
        versions=versions(),
    )
    if pruned is None:
        result = _test_and_keep(flight, result)
    result = result.model_copy(update={"seconds": flight.seconds})
    flight.folder.write_result(result)
    flight.folder.checkpoints.remove()
    return result


def _choose(flight: Flight) -> int:
    if not flight.acts:
        return flight.step
    if flight.stop_reason is None:
        flight.perform(flight.pilot.conclude(flight.step))
    why = flight.examiner.choose(flight.step, reward_trusted=not flight.pilot.distrusts_reward)
    returned = flight.examiner.best.step if why else flight.weights_step
    if flight.learner.policy_step == 0:
        returned, why = 0, why or "no step was kept"
    if why:
        which = f"the one from step {returned}" if returned else "only the starting model"
        flight.record("returned_model", f"at the end, {why}; returned {which}")
    return returned


def _test_and_keep(flight: Flight, result: RunResult) -> RunResult:
    config, test = flight.config, flight.learner.evaluate("test")
    if config.checkpoint.save_model:
        write_folder(flight.folder.model_path, flight.learner.save_model)
    state = "healthy" if result.healthy else "not healthy"
    scores = f"test score went from {flight.initial_test.score:.3g} to {test.score:.3g}"
    text = f"The run {result.status} after {result.steps} steps, {state}: {scores}."
    flight.tell("end", f"{text} {result.reason or ''}".strip())
    update = {
        "test_score": _finite(test.score),
        "test_score_error": _finite(test.score_error),
        "equal_length_gain": (
            health.equal_length_gain(flight.initial_test, test)
            if _reward_is_learned(config)
            else None
        ),
    }
    return result.model_copy(update=update)


def _reward_is_learned(config: RunConfig) -> bool:
    from trainer.inputs.sources import reward_config

    reward = reward_config(config, ()) if config.task else config.reward
    return reward.model is not None or reward.judge.url is not None


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
