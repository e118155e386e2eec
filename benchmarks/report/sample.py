"""Remake reports/sample.html and docs/report.png: `python -m benchmarks.report.sample STUDY`."""

import io
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from autotune.report.html import write_report
from autotune.store.study_folder import open_folder
from benchmarks.report.browser import launch

ROOT = Path(__file__).parents[2]
_WIDTH = 1180


def main() -> None:
    sample = write_report(open_folder(Path(sys.argv[1])), ROOT / "reports" / "sample.html")
    html = sample.read_text(encoding="utf-8")
    for local in (ROOT, Path.home()):
        if f"{local}/" in html:
            sample.unlink()
            sys.exit(f"the report names {local}; run the study again with relative paths")
    draw_picture(sample)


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
