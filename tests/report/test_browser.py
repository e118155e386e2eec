import html
import json
import os
import re
from decimal import Decimal
from pathlib import Path

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright

from autotune.outside.doctor.doctor import diagnose
from autotune.outside.doctor.page import Curves, write_log_report
from autotune.report.html import write_comparison, write_report
from autotune.store.run_records import Rollout
from autotune.store.study_folder import StudyFolder
from autotune.store.study_records import Range
from benchmarks.report.browser import find_chromium, launch
from tests.report.folders import (
    RANGES,
    add_rollouts,
    confirm,
    make_run,
    make_study,
    varied_trials,
)

MARKUP = '</script><img src=x id=mark><a href="x"><b>{{7*7}}</b></a>&amp;%{x}'
EXAMPLE = Path(__file__).parents[2] / "studies" / "example"
PHONE = {"width": 390, "height": 800}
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

    def open_report(path, address=""):
        page.goto("about:blank")
        page.goto(path.as_uri() + address)
        assert page.get_attribute("body", "data-drawn"), faults
        assert all(page.eval_on_selector_all(".chart", f"charts => charts.map({MARKS})"))
        return page

    yield open_report
    page.evaluate("location.protocol === 'file:' && localStorage.clear()")
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


def assert_address(page, ending):
    """`page.url` hears of a change only some time after the click that made it."""
    expect(page).to_have_url(re.compile(f"{re.escape(ending)}$"), timeout=120_000)


def column(page, number):
    return page.locator(f"#trials tbody td:nth-child({number})").all_inner_texts()


def test_a_study_draws_sorts_picks_and_fits_a_phone(visit, tmp_path):
    study = make_study(tmp_path / "s", varied_trials(14), kl_budget=0.25)
    confirm(study, {0: 0.5, 1: 0.6, 8: 0.8}, winner=8)
    page = visit(write_report(study, tmp_path / "r.html"))
    for chart in ("score-kl", "progress", "learning", "parallel", "timeline"):
        assert page.locator(f"#{chart}.js-plotly-plot").count() == 1
    assert page.locator("#slices .js-plotly-plot").count() == len(RANGES)
    assert page.inner_text("#importance .bars").startswith("actor.lr")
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
    assert "before the rollback at step 6" in page.inner_text("#samples")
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
        {"score": 0.6, "steps": 20, "returned_step": 15, "params": {"kl.coef": 0.2}},
        {"healthy": False},
    ]
    study = make_study(folder / "s", trials)
    add_rollouts(study.run(0))
    nearly = {"prompt": "p", "response": "r", "pick": "best"}
    study.run(1).append_rollouts(Rollout(step=n, reward=0.9996, **nearly) for n in (1, 9))
    return write_report(study, folder / "r.html")


def lines(page):
    return page.evaluate(
        "document.querySelector('#curves .chart').data.filter(t => t.line).map(t => t.x.at(-1))"
    )


def test_trials_overlay_and_the_address_restores_them(visit, explored):
    page = visit(explored)
    assert lines(page) == [12]
    assert page.evaluate("document.querySelector('#slices .chart').data.at(-1).x[0]") < 0
    page.check("#trials tr[data-key='1'] input")
    assert lines(page) == [12, 20]
    page.click("nav a:has-text('Curves')")
    assert_address(page, "#trial?trials=0,1")
    page.reload()
    assert lines(page) == [12, 20]
    page.click("[aria-label='Remove trial 0']")
    assert lines(page) == [20]
    assert "Lost to trial 0: its validation score was 0.600" in page.inner_text("#trial-reason")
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
    page.select_option("#response-step", "")
    page.select_option("#picker", "1")
    page.fill("#reward-from", "1")
    assert heads.all_inner_texts() == ["step 1, reward 1", "step 9, reward 1"]


def test_an_episode_is_shown_as_a_conversation_whose_text_stays_text(visit, tmp_path):
    function = {"name": "search", "arguments": {"for": "x"}}
    messages = [{"role": "user", "content": "Find x."}]
    messages += [{"role": "assistant", "content": "", "tool_calls": [{"function": function}]}]
    messages += [{"role": "tool", "content": MARKUP}, {"role": "assistant", "content": "Here."}]
    run = make_run(tmp_path / "run")
    run.write_rollouts(
        [Rollout(step=1, prompt="", response="", reward=1, pick="best", messages=messages)]
    )
    write_report(run, tmp_path / "report.html")
    page = visit(tmp_path / "report.html")
    turns = ["Find x.", 'search({"for": "x"})', MARKUP, "Here."]
    assert page.locator("#response-list .turn p").all_inner_texts() == turns
    assert page.locator("#response-list .turn span").all_inner_texts() == [
        one["role"] for one in messages
    ]


def test_an_incident_leads_to_its_responses_and_back_returns(visit, explored):
    page = visit(explored)
    page.fill("#reward-from", "100")
    link = page.locator("#events a")
    link.scroll_into_view_if_needed()
    was = page.evaluate("scrollY")
    link.click()
    assert_address(page, "#responses?trials=0&step=6")
    heads = ["step 6, reward 6", "step 6, reward 0.5", "step 6, reward -6"]
    assert page.locator("#response-list b").all_inner_texts() == heads
    assert in_view(page, "#response-list li")
    page.go_back()
    page.wait_for_function(f"() => Math.abs(scrollY - {was}) < 2")
    assert page.inner_text("#response-count") == "1 to 8 of 36"
    page = visit(explored, "#responses?trials=0&step=6")
    assert page.locator("#response-list b").all_inner_texts() == heads
    page = visit(explored, "#responses?trials=1&step=7")
    assert "none of step 7; the nearest is step 9" in page.inner_text("#responses-note")


def in_view(page, selector):
    box, size = page.locator(selector).first.bounding_box(), page.viewport_size
    return 0 <= box["x"] <= size["width"] - box["width"] and 0 <= box["y"] < size["height"]


def click_at(page, chart, x, y):
    """Clicks where the chart draws a pair of values."""
    page.locator(chart).first.scroll_into_view_if_needed()
    left, top = page.eval_on_selector(
        chart,
        """(chart, [x, y]) => {
            const [{ xaxis, yaxis }, box] = [chart._fullLayout, chart.getBoundingClientRect()];
            return [box.x + xaxis._offset + xaxis.c2p(x), box.y + yaxis._offset + yaxis.c2p(y)];
        }""",
        [x, y],
    )
    was = page.evaluate("scrollY")
    page.mouse.move(left, top)
    page.wait_for_selector(f"{chart} .hovertext")
    page.mouse.down()
    page.mouse.up()
    return was


@pytest.mark.parametrize(
    ("chart", "x", "y", "address"),
    [
        ("#learning", 12.5, 0.525, "#trial?trials=1"),
        ("#parallel", 0.5, 0.711, "#trial?trials=1"),
        ("#timeline", 16, 1, "#trial?trials=1"),
        ("#timeline", 6, 0, "#responses?trials=0&step=6"),
    ],
)
def test_a_line_is_clicked_between_its_points(visit, explored, chart, x, y, address):
    page = visit(explored)
    was = click_at(page, chart, x, y)
    assert_address(page, address)
    page.go_back()
    page.wait_for_function(f"() => Math.abs(scrollY - {was}) < 2")
    assert page.input_value("#picker") == "0"


def test_a_link_to_a_trial_that_does_not_exist_says_so(visit, explored):
    page = visit(explored, "#trial?trials=99,1")
    assert page.inner_text("#missing") == "This report has no trial 99."
    assert in_view(page, "#missing") and page.input_value("#picker") == "1"
    page.click("nav a:has-text('Trials')")
    assert page.inner_text("#missing") == ""


def test_the_keyboard_steps_through_the_overlay_list_and_picking_swaps(visit, explored):
    page = visit(explored)
    page.focus("#overlay")
    for key in ("ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    assert (page.input_value("#overlay"), lines(page)) == ("1", [12])
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    assert lines(page) == [12, 20]
    page.select_option("#picker", "1")
    assert lines(page) == [20, 12]


def test_dragging_over_a_value_selects_it_and_opens_nothing(visit, explored):
    page = visit(explored)
    cell = page.locator("#trials tr[data-key='1'] td").nth(2)
    cell.scroll_into_view_if_needed()
    box = cell.bounding_box()
    page.mouse.move(box["x"] + 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 2, box["y"] + box["height"] / 2, steps=3)
    page.mouse.up()
    assert page.evaluate("String(getSelection())").strip() == "0.600"
    assert "#" not in page.url


def test_the_theme_is_remembered_and_changes_nothing_else(visit, explored):
    page = visit(explored)
    paper = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.click("#later")
    page.click("#theme")
    assert page.inner_text("#response-count") == "9 to 16 of 36"
    dark = page.evaluate(paper)
    page.reload()
    assert page.evaluate(paper) == dark != light


def test_it_works_in_a_sandboxed_frame_as_in_mlflow(visit, explored, tmp_path):
    page = visit(explored)
    frame = (
        f'<iframe sandbox="allow-scripts" srcdoc="{html.escape(explored.read_text())}"></iframe>'
    )
    page.evaluate("frame => document.body.innerHTML = frame", frame)
    inner = page.frame_locator("iframe")
    inner.locator("#theme").click()
    inner.locator("#events a").click()
    assert inner.locator("#response-step").input_value() == "6"


def test_a_phone_keeps_the_links_and_a_trials_number_in_sight(visit, page, explored):
    page.set_viewport_size(PHONE)
    visit(explored, "#trial-table")
    assert in_view(page, "nav a:last-of-type")
    assert page.evaluate(
        "(trials.parentElement.scrollLeft = 9999, trials.parentElement.scrollLeft)"
    )
    assert in_view(page, "#trials tbody a")
    assert page.locator("#trials input").first.bounding_box()["width"] >= 24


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
    page.click("#add")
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


def table(page, selector):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return {
        label: rest for label, *rest in page.eval_on_selector_all(f"{selector} tbody tr", cells)
    }


def test_a_study_and_a_run_of_another_task_are_not_ranked(visit, tmp_path):
    study = make_study(tmp_path / "a" / "s", [{"score": 0.5}, {"score": 0.7}])
    run = make_run(tmp_path / "b" / "s", steps=20, config={"task": "other", "tracking": ["wandb"]})
    page = visit(write_comparison([study, run], tmp_path / "r.html"))
    assert page.inner_text("h1").startswith("They cannot be ranked: b/s differs from a/s in task")
    assert table(page, "#differences")["tracking"] == ["–", '["wandb"]']
    assert table(page, "#figures")["Validation score"] == ["0.700", "0.800"]
    assert table(page, "#searched")["actor.lr"][1] == "not searched\n3e-05"
    assert lines(page) == [12, 20]
    assert serious_violations(page) == []


def test_two_studies_of_one_task_with_different_ranges(visit, tmp_path):
    low = make_study(tmp_path / "low", [{"score": 0.5}, {"score": 0.7, "said": "dull"}])
    ranges = {"actor.lr": Range(low=1e-4, high=0.01, log=True), "kl.coef": RANGES["kl.coef"]}
    trial = {"score": 0.776, "params": {"actor.lr": 0.0004616}, "said": "dull"}
    high = make_study(tmp_path / "high", [trial], parameters=ranges)
    confirm(high, {0: 0.758}, winner=0)
    page = visit(write_comparison([low, high], tmp_path / "r.html"))
    assert (
        page.inner_text("h1") == "high is ahead, 0.068 above low: test score 0.758 against 0.690."
    )
    searched, figures = table(page, "#searched"), table(page, "#figures")
    assert searched["actor.lr"] == [
        "1e-6 to 0.001, log scale\nbest: 3e-5",
        "1e-4 to 0.01, log scale\nbest: 4.62e-4",
    ]
    assert searched["data.batch_size"] == ["16, 32\nbest: 16", "not searched\n16"]
    assert not searched.keys() & table(page, "#differences").keys()
    assert figures["Test score"] == ["0.690", "0.758\nmean on 3 fresh seeds"]
    assert re.findall(r"test score (\S+),", page.inner_text("#sides")) == ["0.690", "0.758"]
    assert figures["Gain"] == ["+0.290", "+0.358"]
    assert figures["Its standard error"][0] == "0.020"
    assert figures["Its 95% interval over seeds"][1] == "0.733 to 0.783"
    assert "best" not in page.text_content("#picker")
    [card] = page.locator("#samples .card").all_inner_texts()
    assert card.startswith("The movie was dull")
    assert "low, trial 1 at the end" in card and "high, trial 0 at the end" in card
    page.select_option("#picker", "2.0")
    assert_address(page, "trials=2.0,1.1")


def test_three_folders_fit_a_phone_with_every_number_whole(visit, page, tmp_path):
    runs = [
        make_run(tmp_path / "first-long-name", score=0.768, lr=0.0004616),
        make_run(tmp_path / "second", score=0.7, rollback=True),
        make_run(tmp_path / "third", score=0.9, healthy=False),
    ]
    page.set_viewport_size(PHONE)
    visit(write_comparison(runs, tmp_path / "r.html"))
    assert page.inner_text("h1").startswith("first-long-name is ahead, 0.068 above second")
    assert "third has no model to use (unhealthy)" in page.inner_text("#answer")
    assert table(page, "#figures")["Learning rate in force"][1] == "1e-5 to 3e-5"
    numbers = page.evaluate("""() => [...document.querySelectorAll(".sides td")]
        .filter((cell) => !isNaN(cell.innerText || "none"))
        .map((cell) => {
            const range = new Range();
            range.selectNodeContents(cell);
            return [cell.innerText, [...range.getClientRects()].map((line) => line.right)];
        })""")
    assert {"0.758", "0.0004616", "0.890"} <= {said for said, _ in numbers}
    assert all(len(ends) == 1 and ends[0] < PHONE["width"] for _, ends in numbers)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


def stored(path):
    said = path.read_text() if path.exists() else ""
    return json.loads(said) if path.suffix == ".json" else list(map(json.loads, said.splitlines()))


def assert_shows(said, *values):
    """The numbers in a text are these, each rounded to the digits that it is given with."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?(?:e-?\d+)?", said)
    values = [value for value in values if value is not None]
    assert len(numbers) == len(values), (said, values)
    for number, value in zip(numbers, values, strict=True):
        unit = 10.0 ** Decimal(number).as_tuple().exponent
        assert abs(float(number) - value) <= 0.5001 * unit, (said, values)


def test_each_figure_on_the_page_is_the_folders(visit, tmp_path):
    """On real records, read here as plain JSON."""
    page = visit(write_report(StudyFolder(EXAMPLE), tmp_path / "r.html"))
    confirmation, swept = stored(EXAMPLE / "confirmation.json"), stored(EXAMPLE / "study.json")
    trials = [stored(path) for path in sorted(EXAMPLE.glob("trials/*/trial.json"))]
    fresh = {one["number"]: one for one in confirmation["reruns"] if not one["settled"]}
    winner = confirmation["winner"]
    mean, start = fresh[winner]["mean"], trials[winner]["initial_test_score"]
    assert_shows(page.inner_text("h1").partition(":")[2], mean, start)
    bars = page.locator("#answer .bars .number").all_inner_texts()
    rivals = [fresh[number]["mean"] for number in sorted(fresh) if number != winner]
    assert_shows(" ".join(bars), start, *rivals, mean)
    for row, one in zip(table(page, "#reruns").values(), confirmation["reruns"], strict=True):
        shown = one["mean"], *one["interval"], 100 * one["failure_rate"], *one["test_scores"]
        assert_shows(" ".join(row), *shown)
    rows = {int(label.split()[0]): row for label, row in table(page, "#trials").items()}
    for trial in trials:
        folder = EXAMPLE / "trials" / f"{trial['number']:03d}"
        metrics, row = stored(folder / "metrics.jsonl"), rows[trial["number"]]
        figures = [trial[name] for name in ("score", "test_score", "kl", "forgetting", "steps")]
        assert_shows(" ".join(row[1:7]), *figures, trial["interventions"] or None)
        for key, cell in zip(swept["parameters"], row[7:], strict=True):
            assert_setting(cell, trial, key, metrics)
        page.select_option("#picker", str(trial["number"]))
        assert_up_close(page, folder, metrics)
        if trial["number"] != winner:
            assert f"trial {winner}" in page.inner_text("#trial-reason")


def assert_setting(cell, trial, key, metrics):
    sampled, *moves = cell.splitlines()
    assert_shows(sampled, trial["params"][key])
    signal = {"actor.lr": "lr", "kl.coef": "kl_coef"}.get(key)
    values = [row[signal] for row in metrics if signal in row]
    moved = any(value != pytest.approx(trial["params"][key], rel=0.01) for value in values)
    assert "in force" in cell or not moved
    for said in moves:
        ends = [min(values), max(values)][: 1 + (" to " in said)]
        assert_shows(said, *(ends if said.startswith("in force") else [trial["settled"][key]]))


def assert_up_close(page, folder, metrics):
    charts = page.eval_on_selector_all("#curves .chart", "all => all.map(chart => chart.data)")
    drawn = ("reward", "score", "kl", "entropy", "lr", "kl_coef", "forgetting")
    for signal, (line, *_) in zip(drawn, charts, strict=True):
        points = {row["step"]: row[signal] for row in metrics if signal in row}
        assert dict(zip(line["x"], line["y"], strict=True)) == pytest.approx(points, rel=1e-5)
    result = stored(folder / "result.json")
    if result["outcome"] != "pruned":
        star = charts[1][1]
        assert (star["x"], star["y"]) == ([result["returned_step"]], [result["score"]])
        assert f"returned, step {result['returned_step']}" in page.inner_text("#curve-legend")
    events = page.locator("#events li:not(.empty)").all_inner_texts()
    rates = {row["step"]: row["lr"] for row in metrics if "lr" in row}
    for said, incident in zip(events, stored(folder / "incidents.jsonl"), strict=True):
        assert said.startswith(f"step {incident['step']}\n")
        quoted = re.search(r"learning rate from (\S+ to \S*\d)", said)
        if quoted and incident["action"] == "undo":  # Only the try that stands is on the chart.
            assert_shows(quoted[1], incident["knobs_before"]["lr"], rates[incident["step"]])
        elif quoted and incident["step"] + 1 in rates:
            assert_shows(quoted[1], rates[incident["step"]], rates[incident["step"] + 1])
    heads = page.locator("#response-list .note").all_inner_texts()
    for said, one in zip(heads, stored(folder / "rollouts.jsonl")[:8], strict=True):
        assert_shows(said, one["step"], one["reward"], one["advantage"])
    moments = [one["samples"] for one in stored(folder / "samples.jsonl")]
    for row, card in enumerate(page.locator("#samples .card").all()):
        assert card.locator("p").first.inner_text() == moments[0][row]["prompt"]
        assert_shows(card.locator("b").last.inner_text(), moments[-1][row]["reward"])


def test_markup_stays_text(visit, tmp_path):
    trial = {"params": {MARKUP: "<b>b</b>"}, "said": MARKUP, "rollback": True, "reason": MARKUP}
    parameters = {MARKUP: Range(choices=["<b>b</b>", "<a href=x>a</a>"])}
    study = make_study(tmp_path / "s", [trial], name=MARKUP, parameters=parameters)
    add_rollouts(study.run(0), said=MARKUP)
    page = visit(write_report(study, tmp_path / "r.html"))
    for part in (
        "#name",
        "#trials",
        "#parallel",
        "#events",
        "#samples",
        "#response-list",
    ):
        assert MARKUP in page.text_content(part), part
    page.evaluate("Plotly.Fx.hover('timeline', [{curveNumber: 1, pointNumber: 0}])")
    assert "<b>{{7*7}}</b>" in page.text_content("#timeline .hovertext")
    assert page.locator("#mark, main img, main a:not([href^='#'])").count() == 0


@pytest.mark.parametrize(
    ("trials", "headline"),
    [
        ([{"state": "failed"}] * 3, "Every trial failed"),
        ([{"score": -0.5}, {"state": "running"}], "Best so far"),
        ([], "No winner yet"),
        ([{"state": "running", "rollback": True}] * 2, "No winner yet"),
        ([{"healthy": False, "rollback": True}] * 2 + [{"state": "failed"}], "No winner."),
    ],
)
def test_failed_and_unfinished_studies(visit, tmp_path, trials, headline):
    page = visit(write_report(make_study(tmp_path / "s", trials, asked=3), tmp_path / "r.html"))
    assert headline in page.inner_text("h1")
    assert len(column(page, 1)) == len(trials)
    for number, trial in enumerate(trials):
        page.click(f"#trials tr[data-key='{number}'] a")
        assert ("out of memory" in page.inner_text("#trial-reason")) == ("failed" in trial.values())
        assert ("steps taken back" in page.inner_text("#curve-legend")) == ("rollback" in trial)


def test_a_single_run_unfolds_its_other_signals(visit, tmp_path):
    page = visit(write_report(make_run(tmp_path / "run", rollback=True), tmp_path / "r.html"))
    assert page.locator(".chart").count() == 6
    page.click("#more summary")
    page.wait_for_selector("#more .card:has-text('Value loss') .js-line", state="attached")
    assert "autotune train run/config.yaml" in page.inner_text("#repeat")


def test_a_log_with_values_that_are_not_finite(visit, tmp_path):
    log, out = tmp_path / "train.csv", tmp_path / "r.html"
    rows = (f"{n},{n / 10},nan,{'inf' if n > 5 else 1}\n" for n in range(1, 10))
    log.write_text("step,reward,kl,loss\n" + "".join(rows))
    curves = Curves()
    page = visit(write_log_report(out, log, diagnose(log, on_record=curves.add), None, curves))
    assert "not finite" in page.inner_text("#curve-legend")
    assert "alarm" in page.inner_text("#events")
