"""One run's folder: its config, its records and its result."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from autotune.store import files, ownership
from autotune.store.checkpoints import Checkpoints
from autotune.store.files import Entry
from autotune.store.folder import Folder
from autotune.store.run_records import (
    HeldOut,
    Incident,
    Moment,
    Rollout,
    RunResult,
    SampleSet,
    Source,
    Steering,
)
from trainer.cache import FROM_PYTHON
from trainer.signals import Signals, is_named

if TYPE_CHECKING:
    import pandas

OUTSIDE_TRAINER = "trainer"
"""The folder of a `command`'s launches. Other runs leave the name alone."""


class RunFolder(Folder):
    config_path = Entry("config.yaml")
    metrics_path = Entry("metrics.jsonl")
    model_path = Entry("model")
    """The returned model, or its LoRA adapter."""
    log_path = Entry("run.log")
    """What libraries print, kept off the terminal."""
    from_python_path = Entry(FROM_PYTHON)
    origin_path = Entry("origin.json")
    history_path = Entry(".earlier-prompts")
    """What its model was trained on and held out from, before its present data."""
    _incidents_path = Entry("incidents.jsonl")
    _samples_path = Entry("samples.jsonl")
    _rollouts_path = Entry("rollouts.jsonl")
    _steering_path = Entry("requests.jsonl")
    _held_out_path = Entry("held_out.jsonl")
    _result_path = Entry("result.json")
    _checkpoints_path = Entry("checkpoint")

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self._checkpoints_path)

    @property
    def _record_paths(self) -> tuple[Path, ...]:
        samples = self._samples_path, self._rollouts_path
        return self.metrics_path, self._incidents_path, self._held_out_path, *samples

    def exists(self) -> bool:
        return self.config_path.is_file()

    def unlisted(self) -> list[str]:
        records = []
        with suppress(OSError):
            if b"\nwatchdog:\n" in self.config_path.read_bytes():
                # A user may have saved such a config too, but not beside our records or our lock.
                if all(map(Path.exists, (self.metrics_path, self._incidents_path))):
                    records = [*self.entries(), OUTSIDE_TRAINER]
                elif self.path.joinpath(".lock").exists():
                    records = [self.config_path.name, self._result_path.name]
        if not self._result_path.exists() and ownership.read_list(self.model_path) is None:
            records = [name for name in records if name != self.model_path.name]
        return ownership.unlisted_names(self.path, self.log_path, records)

    def discard(self) -> None:
        """Delete a trial's records, checkpoints and model."""
        self.checkpoints.remove()
        ownership.remove_folder(self.model_path)
        for path in (*self._record_paths, self.config_path, self._result_path, self._steering_path):
            path.unlink(missing_ok=True)

    def write_config(self, text: str) -> None:
        files.write_atomic(self.config_path, text)

    def read_origin(self) -> Source | None:
        return self._record(self.origin_path, Source)

    def append_metrics(self, signals: Signals) -> None:
        files.append_line(self.metrics_path, _encode(signals))

    def read_metrics(self) -> list[Signals]:
        return self._lines(self.metrics_path, _decode)

    def metrics_frame(self) -> "pandas.DataFrame":
        import pandas

        frame = pandas.DataFrame(signals.row() for signals in self.read_metrics())
        return frame if frame.empty else frame.set_index("step")

    def last_step(self) -> int:
        """The last step on record; 0 if none has been taken."""
        return max((row["step"] for row in self._lines(self.metrics_path, _row)), default=0)

    def read_curves(
        self, names: Iterable[str], *, named: bool = False
    ) -> dict[str, tuple[list[int], list[float]]]:
        """Each signal's steps and values, where it was measured. Quicker than `read_metrics`.

        `named` adds all of `Signals.named`.
        """
        rows = self._lines(self.metrics_path, _row)
        if named:
            names = [*names, *sorted(filter(is_named, set().union(*rows)))]
        curves, every_step = {}, [row["step"] for row in rows]
        for name in names:
            if values := [row[name] for row in rows if name in row]:
                always = len(values) == len(rows)
                steps = every_step[:] if always else [row["step"] for row in rows if name in row]
                curves[name] = steps, [math.nan if value is None else value for value in values]
        return curves

    def append_incident(self, incident: Incident) -> None:
        files.append_line(self._incidents_path, incident.model_dump_json())

    def read_incidents(self) -> list[Incident]:
        return self._lines(self._incidents_path, Incident.model_validate_json)

    def append_samples(self, samples: SampleSet) -> None:
        files.append_line(self._samples_path, samples.model_dump_json())

    def read_samples(self) -> list[SampleSet]:
        return self._lines(self._samples_path, SampleSet.model_validate_json)

    def append_rollouts(self, rollouts: Iterable[Rollout]) -> None:
        files.append_line(self._rollouts_path, "\n".join(r.model_dump_json() for r in rollouts))

    def write_rollouts(self, rollouts: Iterable[Rollout]) -> None:
        files.write_lines(self._rollouts_path, (r.model_dump_json() for r in rollouts))

    def read_rollouts(self) -> list[Rollout]:
        return self._lines(self._rollouts_path, Rollout.model_validate_json)

    def append_steering(self, steering: Steering) -> None:
        ownership.claim(self, [self._steering_path.name])
        files.append_line(self._steering_path, steering.model_dump_json())

    def write_steering(self, steering: Iterable[Steering]) -> None:
        ownership.claim(self, [self._steering_path.name])
        files.write_lines(self._steering_path, [one.model_dump_json() for one in steering])

    def read_steering(self) -> list[Steering]:
        return self._lines(self._steering_path, Steering.model_validate_json)

    def copy_records(self, target: "RunFolder") -> None:
        for path in self._record_paths:
            files.write_lines(target.path / path.name, files.read_lines(path))

    def append_held_out(self, held_out: HeldOut) -> None:
        files.append_line(self._held_out_path, held_out.model_dump_json())

    def read_held_out(self, moment: Moment, step: int | None = None) -> HeldOut | None:
        """The latest of its kind, or the one of `step`. A damaged line is as good as none."""
        start = "{" if step is None else f'{{"step":{step},'
        for line in reversed(list(files.read_lines(self._held_out_path))):
            if line.startswith(start) and f'"moment":"{moment}"' in line[:60]:
                with suppress(ValueError):
                    return HeldOut.model_validate_json(line)
        return None

    def write_result(self, result: RunResult) -> None:
        files.write_record(self._result_path, result)

    def read_result(self) -> RunResult | None:
        result = self._record(self._result_path, RunResult)
        return result and result.migrated()

    def final_result(self) -> RunResult | None:
        """The result, unless it is damaged or says that the disk was full: that run can go on."""
        result = self.forgiving().read_result()
        return result if result and result.outcome != "disk_full" else None

    def sync(self) -> None:
        """Put the records on the disk, so that a power cut leaves no gap before a checkpoint."""
        for path in filter(Path.exists, self._record_paths):
            files.sync(path)

    def cut_back(self, step: int) -> None:
        """Drop the result and every record after `step`, so that a resumed run repeats none."""
        self._result_path.unlink(missing_ok=True)
        for path in self._record_paths:
            kept = [line for line in files.read_lines(path) if from_json(line)["step"] <= step]
            files.write_lines(path, kept)


def _row(line: str) -> dict[str, Any]:
    row: dict[str, Any] = from_json(line)
    if "step" not in row:
        raise ValueError("it has no step")
    return row


def _encode(signals: Signals) -> str:
    """JSON has no NaN, so a value that is not finite is null, and one not measured is absent."""
    row = signals.row().items()
    return json.dumps({name: value if math.isfinite(value) else None for name, value in row})


def _decode(line: str) -> Signals:
    row = dict(from_json(line)).items()
    return Signals.of_row({name: math.nan if value is None else value for name, value in row})
