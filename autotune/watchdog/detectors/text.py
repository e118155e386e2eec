"""Text that has become repetitive, or the same whatever the prompt."""

from autotune.watchdog.detectors.scene import Scene
from autotune.watchdog.noise import mean, noise
from autotune.watchdog.verdict import Verdict

_FAULTS = {"repetition": "repetitive", "diversity": "the same whatever the prompt"}


def degenerate_text(scene: Scene) -> Verdict | None:
    config = scene.config
    for name, fault in _FAULTS.items():
        track = scene.history[name]
        if len(track) < 3:
            continue
        # Only the first record is sure to show the starting model. Later ones steady it, if sound.
        first, early = track.first, mean(track.values[: min(4, len(track) - 2)])
        if name == "repetition":
            start = max(first, early) if early < first + config.repetition / 2 else first
            margin = config.repetition
        else:
            start = min(first, early) if early > first / 2 else first
            margin = (config.diversity - 1) * start
        if margin == 0:
            continue
        moved = [(value - start) / margin for value in track.last(2)]
        old = scene.standing.get("degenerate_text")
        if old and (mean(track.last(4)) - start) / margin >= 0.5:
            return old
        if min(moved) < 1:
            continue
        sound = len(track) - 2
        while sound > 1 and (track.values[sound - 1] - start) / margin > 0.25:
            sound -= 1
        if sound >= 8 and min(moved) * abs(margin) < config.sigmas / 2 * noise(
            track.values[:sound]
        ):
            continue
        now = mean(track.last(2))
        seen = f"the text is {fault}: {name} went from {start:.2f} to {now:.2f}"
        onset = track.steps[sound]
        return scene.verdict("degenerate_text", "alarm", seen, onset, before=start, after=now)
    return None
