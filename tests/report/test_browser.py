import math
import os

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

from autotune.report.html import write_comparison, write_log_report, write_report
from autotune.store.run_records import Incident
from autotune.store.study_records import Range
from benchmarks.report.browser import find_chromium, launch
from tests.report.folders import (
    RANGES,
    add_rollouts,
    confirm,
    make_run,
    make_study,
    signals,
    varied_trials,
)

MARKUP = '</script><img src=x id=mark><a href="x"><b>{{7*7}}</b></a>&amp;%{x}'
MARKS = """chart => chart.querySelectorAll(".js-line[d], .point").length"""


@pytest.fixture(scope="module")
def page():
    if not find_chromium() and not os.environ.get("CI"):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield launch(playwright).new_page()


@pytest.fixture
def visit(page):
    """Opens a report, and fails the test on any console error or request."""
    faults = []
    listeners = {
        "console": lambda m: m.type in ("error", "warning") and faults.append(m.text),
        "pageerror": lambda error: faults.append(error.stack),
        "request": lambda request: request.is_navigation_request() or faults.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.set_default_timeout(120_000)
    page.set_viewport_size({"width": 1280, "height": 800})

    def open_report(path):
        page.goto(path.as_uri())
        assert page.get_attribute("body", "data-drawn"), faults
        assert all(page.eval_on_selector_all(".chart", f"charts => charts.map({MARKS})"))
        return page

    yield open_report
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


def column(page, number):
    return page.locator(f"#trials tbody td:nth-child({number})").all_inner_texts()


def test_a_study_draws_sorts_picks_and_fits_a_phone(visit, tmp_path):
    study = make_study(tmp_path / "s", varied_trials(14), kl_budget=0.25)
    confirm(study, {0: 0.5, 1: 0.6, 8: 0.8}, winner=8)
    page = visit(write_report(study, tmp_path / "r.html"))
    for chart in ("score-kl", "progress", "learning", "importance", "parallel", "timeline"):
        assert page.locator(f"#{chart}.js-plotly-plot").count() == 1
    assert page.locator("#slices .js-plotly-plot").count() == len(RANGES)
    assert "KL budget 0.25" in page.text_content("#score-kl")
    assert page.input_value("#picker") == "8"

    page.click("#trials th:has-text('actor.lr')")
    rates = [float(cell.split()[0]) for cell in column(page, 8)]
    assert rates == sorted(rates, reverse=True)
    for _ in range(2):
        page.click("#trials th:has-text('Test')")
    tests = column(page, 4)
    assert tests[-1] == "–"
    assert tests[: tests.index("–")] == sorted(tests[: tests.index("–")])

    page.click("#trials tr[data-key='2']")
    assert "Reward fell" in page.inner_text("#events")
    assert "Before the rollback at step 6" in page.inner_text("#samples")
    shapes = page.evaluate("document.querySelectorAll('#curves .chart')[2].layout.shapes")
    assert [(shapes[0]["x0"], shapes[0]["x1"]), (shapes[1]["y0"], shapes[1]["y1"])] == [
        (3, 6),
        (0.02, 0.08),
    ]
    page.select_option("#picker", "0")
    assert page.inner_text("#events") == "None."

    ink = "getComputedStyle(document.querySelector('#progress .xtick text')).fill"
    light = page.evaluate(ink)
    page.click("#theme")
    assert page.evaluate(ink) != light
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


@pytest.fixture(scope="module")
def explored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explored")
    trials = [
        {"score": 0.9, "rollback": True, "params": {"actor.lr": 1e-7}},
        {"score": 0.6, "steps": 20},
        {"healthy": False},
    ]
    study = make_study(folder / "s", trials)
    add_rollouts(study.run(0))
    return write_report(study, folder / "r.html")


def lines(page):
    return page.evaluate(
        "document.querySelector('#curves .chart').data.filter(t => t.line).map(t => t.x.at(-1))"
    )


def test_trials_overlay_and_the_address_restores_them(visit, explored):
    page = visit(explored)
    assert lines(page) == [12]
    assert "trial 0 at 1e-7, drawn at the edge" in page.inner_text("#slices")
    page.check("#trials tr[data-key='1'] input")
    assert lines(page) == [12, 20]
    page.click("nav a:has-text('Curves')")
    assert page.url.endswith("#trial?trials=0,1")
    page.reload()
    assert lines(page) == [12, 20]
    page.click("[aria-label='Remove trial 0']")
    assert lines(page) == [20]
    assert "Lost: its validation score was 0.600" in page.inner_text("#trial-reason")
    page.go_back()
    page.wait_for_selector("#overlaid li")
    assert lines(page) == [12, 20]


def test_responses_are_browsed_by_step_and_reward(visit, explored):
    page = visit(explored)
    heads = page.locator("#response-list b")
    page.click("#later")
    assert page.inner_text("#response-count") == "9 to 16 of 36"
    page.select_option("#response-order", "low")
    assert heads.first.inner_text() == "step 12, reward -12"
    page.select_option("#response-step", "5")
    page.fill("#reward-from", "0")
    assert heads.all_inner_texts() == ["step 5, reward 0.5", "step 5, reward 5"]


def test_tab_reaches_every_control_and_leaves_it(visit, explored):
    page = visit(explored)
    controls = page.evaluate("""() => {
        const kinds = "a[href], button, select, input, summary, [tabindex='0']";
        const all = document.querySelectorAll(kinds);
        window.controls = [...all].filter((control) => control.checkVisibility());
        return controls.length;
    }""")
    reached = []
    for _ in range(controls + 1):
        page.keyboard.press("Tab")
        reached.append(page.evaluate("controls.indexOf(document.activeElement)"))
    assert reached[:-1] == list(range(controls))
    assert reached[-1] != controls - 1


def serious_violations(page):
    found = Axe().run(page).response["violations"]
    grave = [one for one in found if one["impact"] in ("serious", "critical")]
    return [(one["id"], node["html"]) for one in grave for node in one["nodes"]]


def test_axe_finds_nothing_serious_in_light_or_dark(visit, explored):
    page = visit(explored)
    page.select_option("#overlay", "2")
    assert serious_violations(page) == []
    page.click("#theme")
    assert serious_violations(page) == []


def test_nothing_overflows_a_narrow_phone_or_the_paper(visit, page, explored):
    visit(explored).set_viewport_size({"width": 320, "height": 600})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    edges = "all => all.map(one => one.getBoundingClientRect().right)"
    assert max(page.eval_on_selector_all("main table, main .main-svg", edges)) <= 700
    assert page.is_visible("#trials th button >> nth=0")


def test_a_study_and_a_run_side_by_side(visit, tmp_path):
    study = make_study(tmp_path / "a" / "s", [{"score": 0.5}, {"score": 0.7}])
    run = make_run(tmp_path / "b" / "s", steps=20, config={"task": "other", "tracking": ["wandb"]})
    page = visit(write_comparison([study, run], tmp_path / "r.html"))
    assert page.inner_text("h1") == "a/s and b/s, side by side."
    assert "They differ in task" in page.inner_text("#answer")
    assert '["wandb"]' in page.inner_text("#differences")
    assert "Validation score\t0.700\t0.800" in page.inner_text("#figures")
    assert lines(page) == [12, 20]
    assert serious_violations(page) == []


def test_markup_stays_text(visit, tmp_path):
    trial = {"params": {MARKUP: "<b>b</b>"}, "said": MARKUP, "rollback": True, "reason": MARKUP}
    parameters = {MARKUP: Range(choices=["<b>b</b>", "<a href=x>a</a>"])}
    study = make_study(tmp_path / "s", [trial], name=MARKUP, parameters=parameters)
    add_rollouts(study.run(0), said=MARKUP)
    page = visit(write_report(study, tmp_path / "r.html"))
    for part in (
        "#name",
        "#trials",
        "#settings",
        "#parallel",
        "#events",
        "#samples",
        "#response-list",
    ):
        assert MARKUP in page.text_content(part), part
    page.evaluate("Plotly.Fx.hover('timeline', [{curveNumber: 2, pointNumber: 0}])")
    assert "<b>{{7*7}}</b>" in page.text_content("#timeline .hovertext")
    assert page.locator("#mark, main img, main a:not([href^='#'])").count() == 0


@pytest.mark.parametrize(
    ("trials", "headline"),
    [
        ([{"state": "failed"}] * 3, "Every trial failed"),
        ([{"score": -0.5}, {"state": "running"}], "Best so far"),
        ([], "No winner yet"),
    ],
)
def test_failed_and_unfinished_studies(visit, tmp_path, trials, headline):
    page = visit(write_report(make_study(tmp_path / "s", trials, asked=3), tmp_path / "r.html"))
    assert headline in page.inner_text("h1")
    assert len(column(page, 1)) == len(trials)


def test_a_single_run_unfolds_its_other_signals(visit, tmp_path):
    page = visit(write_report(make_run(tmp_path / "run", rollback=True), tmp_path / "r.html"))
    assert page.locator(".chart").count() == 6
    page.click("#more summary")
    page.wait_for_selector("#more .card:has-text('Value loss') .js-line", state="attached")
    assert "autotune train run/config.yaml" in page.inner_text("#repeat")


def test_a_log_with_values_that_are_not_finite(visit, tmp_path):
    path = write_log_report(
        tmp_path / "r.html",
        name="train.log",
        signals=[
            signals(n, 9, kl=math.nan, entropy=math.inf if n > 5 else 1) for n in range(1, 10)
        ],
        incidents=[Incident(step=6, rule="nan", action="note", severity="alarm", message="NaN")],
        headline="Collapsed at step 6.",
        facts=[("Last good step", "5")],
        healthy=False,
    )
    page = visit(path)
    assert "not finite" in page.inner_text("#curve-legend")
    assert "alarm" in page.inner_text("#events")
