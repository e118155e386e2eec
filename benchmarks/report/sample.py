"""Remake studies/example, reports/sample.html and docs/report.png: `make samples`."""

import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from autotune.report.html import write_report
from autotune.store.ownership import claim
from autotune.store.study_folder import StudyFolder
from benchmarks.report.browser import launch

ROOT = Path(__file__).parents[2]
_WIDTH = 1180
_EXAMPLE = "search_spaces/arithmetic.yaml steps=30 confirmation.top=1 --trials 7 --confirm"
_QUICK_START = "search_spaces/quickstart.yaml seed=1"


def main() -> None:
    os.chdir(ROOT)
    trim(sweep(_EXAMPLE, "studies/example"))
    sample = write_report(
        sweep(_QUICK_START, "studies/quickstart-seed1"), ROOT / "reports" / "sample.html"
    )
    html = sample.read_text(encoding="utf-8")
    for local in (ROOT, Path.home()):
        if f"{local}/" in html:
            sample.unlink()
            sys.exit(f"the report names {local}; run the study again with relative paths")
    draw_picture(sample)


def sweep(arguments: str, path: str) -> StudyFolder:
    shutil.rmtree(path, ignore_errors=True)
    autotune = Path(sys.executable).with_name("autotune")
    command = [autotune, "sweep", *arguments.split(), "tracking=[]", "--study", path]
    subprocess.run(command, check=True)
    return StudyFolder(Path(path))


def trim(study: StudyFolder) -> None:
    """Keep the records, and of the reruns only the test scores that a comparison pairs."""
    winner = f"{study.read_confirmation().winner:03d}-seed"
    for run in [*(study.run(trial.number) for trial in study.read_trials()), *study.reruns()]:
        kept = {".json", ".jsonl", ".yaml", ".autotune"}
        if run.path.parent.name == "reruns":
            kept = {"held_out.jsonl", ".autotune"} if run.path.name.startswith(winner) else set()
        for path in run.path.iterdir():
            if not {path.name, path.suffix} & kept:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    for name in (study.journal_path.name, study.log_path.name, ".lock", ".holder"):
        (study.path / name).unlink(missing_ok=True)
    # With MLflow's names already listed, `autotune ui` leaves the checkout clean.
    claim(study)


def draw_picture(report: Path) -> None:
    """The answer, and under it the first row of charts."""
    with sync_playwright() as playwright:
        page = launch(playwright).new_page(viewport={"width": _WIDTH, "height": 900})
        page.set_default_timeout(120_000)
        page.goto(report.as_uri())
        answer, charts = (
            page.locator(part).first.bounding_box() for part in (".beside", "#search .card")
        )
        whole = Image.open(io.BytesIO(page.screenshot(full_page=True)))
    cut, top = round(answer["y"] + answer["height"]) + 12, round(charts["y"]) - 12
    picture = whole.convert("RGB").crop((0, 0, _WIDTH, cut + round(charts["height"]) + 24))
    picture.paste(whole.crop((0, top, _WIDTH, top + picture.height - cut)), (0, cut))
    small = picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    small.save(ROOT / "docs" / "report.png", optimize=True)


if __name__ == "__main__":
    main()
