"""What it takes to repeat a study or a run: the command, the seeds and the versions."""

from collections.abc import Mapping

from autotune.report import text
from autotune.report.answer import folder_argument
from autotune.report.answer.sentences import Fact, command
from autotune.report.answer.study import sweep_arguments
from autotune.report.overview import Overview
from autotune.store.run_records import Value

Settings = Mapping[int, Mapping[str, Value]]


def provenance(overview: Overview, settings: Settings) -> dict[str, object]:
    manifest = overview.manifest
    path = folder_argument(overview.folder, shared=True)
    # A folder of its own, since the same folder would be resumed and found finished.
    again = f"{overview.folder.path.resolve().name if path == '.' else path}-again"
    arguments = ["train", f"{path}/config.yaml", "--out", again]
    if manifest:
        arguments = sweep_arguments(manifest, again) if manifest.command else []
    facts = [Fact("Seeds", _seeds(overview, settings)), Fact("Versions", _versions(overview))]
    line = command("", *arguments).line if arguments else None
    return {"command": line, "facts": [fact for fact in facts if fact.text]}


def _seeds(overview: Overview, settings: Settings) -> str:
    reruns = overview.confirmation.reruns if overview.confirmation else []
    seeds = {
        "training": {str(each["seed"]) for each in settings.values() if "seed" in each},
        "confirmation": {str(seed) for rerun in reruns for seed in rerun.seeds},
    }
    said = (f"{use}: {text.listed(sorted(each))}" for use, each in seeds.items() if each)
    return "; ".join(map(text.one_line, said))


def _versions(overview: Overview) -> str:
    versions = dict(overview.manifest.versions) if overview.manifest else {}
    for trial in [overview.best] if overview.best else overview.ended[:1]:
        if result := overview.run(trial).read_result():
            versions |= result.versions
    return ", ".join(f"{name} {version}" for name, version in versions.items())
