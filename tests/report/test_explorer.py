"""The explorer in headless Chromium: the one on the PATH, or else Playwright's."""

import shutil

import pytest

from hardware_profiles.units import format_size
from planner import Table
from support.jobs import quick_plan, sized
from support.plans import HOSTILE, PLANS, by_hand, named

playwright = pytest.importorskip("playwright.sync_api")
pytestmark = pytest.mark.slow
WIDE = PLANS["wide"]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
        path = next(filter(None, found), driver.chromium.executable_path)
        try:
            launched = driver.chromium.launch(executable_path=path)
        except playwright.Error:
            pytest.skip("needs Chromium: playwright install --with-deps chromium")
        yield launched
        launched.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens markup as a file. Any error, dialog or request for another file fails the test."""
    problems, pages = [], []

    def open_page(markup, **settings):
        path = tmp_path / "page.html"
        path.write_text(markup, "utf-8-sig")
        pages.append(page := browser.new_page(**settings))
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not problems


def column(page, name, grid="Tables"):
    table = page.get_by_role("table", name=grid)
    index = table.locator("th").all_text_contents().index(name)
    return table.locator(f"td:nth-child({index + 1})").all_text_contents()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def panel(page, name):
    return page.get_by_role("region", name=f"Chosen {name}").inner_text()


def test_search_filter_and_sort(opened):
    page = opened(WIDE.to_html())
    assert len(column(page, "table")) == 80
    assert not page.get_by_text("Costliest tables").count()
    page.get_by_label("type", exact=True).select_option("table_wise")
    page.get_by_role("searchbox").fill("WH*3")
    press(page, "device")
    found = WIDE.tables[WIDE.tables.table.str.match("wh.*3")].sort_values("device_bytes")[::-1]
    assert column(page, "table") == list(found.table)
    assert column(page, "device") == list(map(format_size, found.device_bytes))
    press(page, "table")
    assert column(page, "table")[:3] == ["whole3", "whole13", "whole23"]
    page.get_by_label("type", exact=True).select_option("row_wise")
    assert page.get_by_role("status").inner_text().startswith("0 of 80 tables")


@pytest.mark.parametrize("name", ["offloaded", "cpu", "overflowing", "idle"])
def test_each_rank_shows_what_the_frames_do(opened, name):
    plan = PLANS[name]
    page, memory = opened(plan._repr_html_()), "host" if name == "cpu" else "device"
    for rank, free in enumerate(plan.ranks[f"free_{memory}_bytes"]):
        page.get_by_label("Rank", exact=True).fill(str(rank))
        held = plan.shards[plan.shards["rank"] == rank].groupby("table")[f"{memory}_bytes"].sum()
        shown = dict(zip(column(page, "table"), column(page, memory), strict=True))
        assert shown == held.map(format_size).to_dict()
        assert f"{format_size(abs(free))} {'over' if free < 0 else 'free'}" in panel(page, "rank")
    page.get_by_label("Rank", exact=True).fill("4")
    assert "Ranks go from 0 to 3" in panel(page, "rank")


def test_a_phase_leads_to_its_slowest_rank(opened):
    plan = PLANS["crossed, phased"]
    page = opened(plan._repr_html_())
    assert column(page, "phase", "Phases") == ["lookups", "table_wise outputs", "row_wise outputs"]
    assert column(page, "slowest rank", "Phases") == ["0", "1", ""]
    page.get_by_role("table", name="Phases").get_by_role("button", name="1", exact=True).click()
    shown = panel(page, "rank")
    waits = f"{plan.ranks.waiting_ms[1]:.4f} ms, of a step of {plan.step_ms:.4f} ms"
    assert f"Waits for others: {waits}" in shown
    assert "table_wise outputs, where the others wait" in shown
    assert "lookups, where" not in shown


def test_the_names_of_phases_stay_text(opened):
    page = opened(PLANS["modules, phased"].to_html())
    assert f"table_wise outputs of {HOSTILE[0]}" in column(page, "phase", "Phases")


def test_a_rank_is_chosen_on_a_chart(opened):
    page = opened(WIDE._repr_html_())
    chart = page.get_by_role("slider").first
    chart.click(position={"x": chart.bounding_box()["width"] * 17.5 / 128, "y": 20})
    assert "whole17" in column(page, "table")
    assert len(column(page, "table")) == 41
    press(page, "Fullest")
    assert panel(page, "rank").startswith("Rank 39")
    press(page, "All ranks")
    assert len(column(page, "table")) == 80


def test_a_table_shows_its_shards_rule_and_alternatives(opened):
    tables = [Table("user", 1_000_001, 128), Table("tiny", 10, 8)]
    plan = quick_plan(tables, constraints={"u*": "row_wise", "tiny": "data_parallel|table_wise"})
    page = opened(plan.to_html())
    press(page, "user")
    shards = plan.shards[plan.shards.table == "user"]
    assert column(page, "first row", "Shards") == [f"{top:,}" for top in shards.row_offset]
    assert column(page, "rows", "Shards") == [f"{rows:,}" for rows in shards.rows]
    assert "'u*' sets sharding_types=['row_wise']" in panel(page, "table")
    assert plan.explain("user").to_dict()["reasons"][0] in panel(page, "table")

    page = opened(plan._repr_html_())
    press(page, "tiny")
    allowed = plan.explain("tiny").alternatives.query("status != 'excluded'")
    choices = allowed.sharding_type + ":" + allowed.compute_kernel
    listed = [text.removesuffix(" *") for text in column(page, "type:kernel", "Alternatives")]
    sizes = dict(zip(listed, column(page, "device", "Alternatives"), strict=True))
    assert sizes == dict(zip(choices, map(format_size, allowed.device_bytes), strict=True))


def test_all_of_it_works_by_keyboard(opened):
    page = opened(WIDE._repr_html_())
    # Where a notebook listens for its own commands. Any message fails the test.
    page.evaluate("document.onkeydown = ({key}) => { if (key != 'Tab') console.log(key) }; 0")
    for key in ("Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    assert panel(page, "rank").startswith("Rank 126")
    page.get_by_role("table", name="Tables").locator("th button").last.focus()
    for key in ("Tab", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    second = column(page, "table")[1]
    assert panel(page, "table").startswith(second)
    page.keyboard.press("Escape")
    assert page.locator(":focus").inner_text() == second


def test_a_diff_shows_both_sides(opened):
    kept = (sized("kept", 1), "table_wise", [0])
    old = by_hand([kept, *((sized(n, 1), "table_wise", [1]) for n in ("split", "gone"))], world=2)
    new = by_hand([kept, (sized("split", 1), "row_wise", range(4))])
    page = opened(old.diff(new).to_html())
    changes = dict(zip(column(page, "table"), column(page, "change"), strict=True))
    assert changes == {"split": "resharded", "gone": "removed", "kept": "unchanged"}
    assert column(page, "moves")[0] == format_size(old.diff(new).moved_bytes)
    press(page, "gone")
    assert "new: not in this plan" in panel(page, "table")
    page.get_by_label("Rank", exact=True).fill("3")
    assert column(page, "table") == ["split"]
    assert "old: there is no rank 3" in panel(page, "rank")


def test_names_stay_text(opened):
    names = [*HOSTILE, "</script><img src=x onerror=alert(1)>", "<!--<script>", "__proto__"]
    for markup in (named(names).to_html(), named(names)._repr_html_()):
        page = opened(markup)
        shown = column(page, "table")
        assert set(names) - set(shown) == {HOSTILE[2]}
        for name in shown:
            press(page, name)
            assert panel(page, "table").startswith(name)


def test_without_scripts_the_summary_shows(opened):
    page = opened(WIDE._repr_html_(), java_script_enabled=False)
    text = page.locator("body").inner_text()
    assert "Costliest tables" in text
    assert "function" not in text


def test_two_outputs_of_a_notebook_keep_apart(opened):
    page = opened(WIDE._repr_html_() + PLANS["cpu"]._repr_html_())
    page.get_by_role("searchbox").first.fill("whole")
    counts = [text[:8] for text in page.get_by_role("status").all_text_contents()]
    assert counts == ["40 of 80", "1 of 1 t"]


def test_a_large_plan_stays_short_and_narrow_with_its_headers_in_view(opened):
    tables = [Table(f"t{index}", 10**6, 64) for index in range(2000)]
    plan = by_hand(
        [(table, "row_wise", range(512)) for table in tables[:200]]
        + [(table, "table_wise", [n % 512]) for n, table in enumerate(tables[200:])],
        world=512,
        local=8,
    )
    page = opened(plan.to_html(), viewport={"width": 360, "height": 700}, color_scheme="dark")
    press(page, "Next")
    press(page, "t150")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.evaluate("document.body.scrollHeight") < 4000
    assert page.locator("*").count() < 6000
    box = page.get_by_role("group", name="Tables")
    box.evaluate("box => box.scrollTop = 1000")
    header = box.locator("th").first
    assert header.bounding_box()["y"] == pytest.approx(box.bounding_box()["y"], abs=1)
    playwright.expect(header).to_have_css("color", "rgb(255, 255, 255)")
    playwright.expect(header).to_have_css("background-color", "rgb(18, 18, 18)")
