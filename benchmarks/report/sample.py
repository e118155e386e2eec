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


def main() -> None:
    sample = write_report(open_folder(Path(sys.argv[1])), ROOT / "reports" / "sample.html")
    html = sample.read_text(encoding="utf-8")
    for local in (ROOT, Path.home()):
        if f"{local}/" in html:
            sample.unlink()
            sys.exit(f"the report names {local}; run the study again with relative paths")
    with sync_playwright() as playwright:
        viewport = {"width": 1180, "height": 900}
        page = launch(playwright).new_page(viewport=viewport, device_scale_factor=1.5)
        page.goto(sample.as_uri(), timeout=120_000)
        # From the answer down to the first row of charts.
        chart = page.locator("#score-kl").bounding_box()
        clip = {
            "x": 0,
            "y": 0,
            "width": viewport["width"],
            "height": chart["y"] + chart["height"] + 22,
        }
        shot = page.screenshot(full_page=True, clip=clip, timeout=120_000)
    picture = Image.open(io.BytesIO(shot)).convert("RGB")
    small = picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    small.save(ROOT / "docs" / "report.png", optimize=True)


if __name__ == "__main__":
    main()
