"""The explorer in headless Chromium: the one on the PATH, or else Playwright's."""

import shutil
from collections import Counter
from contextlib import suppress
from importlib.resources import files
from random import Random

import pytest

from hardware_profiles.units import format_size
from planner import InfeasibleError, Plan, Rule, Table
from planner.pipeline import solve_problem
from support.jobs import QUICK, quick_plan, sized
from support.plans import HOSTILE, PLANS, by_hand, named
from support.random_jobs import random_problem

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
    found = WIDE.tables[WIDE.tables.table.str.fullmatch("wh.*3")].sort_values("device_bytes")[::-1]
    assert column(page, "table") == list(found.table)
    assert column(page, "device") == list(map(format_size, found.device_bytes))
    press(page, "table")
    assert column(page, "table")[:3] == ["whole3", "whole13", "whole23"]
    page.get_by_label("type", exact=True).select_option("row_wise")
    assert page.get_by_role("status").inner_text().startswith("0 of 80 tables")


def test_search_takes_globs_and_lists_an_exact_name_first(opened):
    names = [*(f"t{index}" for index in range(1, 300)), "odd[1]"]
    tables = [Table(name, 99, 8, module="m", pooling_factors=at) for at, name in enumerate(names)]
    page = opened(by_hand([(table, "table_wise", [0]) for table in tables])._repr_html_())

    def found(query):
        page.get_by_role("searchbox").fill(query)
        return [name.removeprefix("m.") for name in column(page, "table")]

    assert found("t1")[:2] == found("M.T1")[:2] == ["t1", "t199"]
    assert found("t2?") == [f"t{index}" for index in range(29, 19, -1)]
    assert found("t[!1-7]") == ["t9", "t8"]
    assert found("m.*99") == ["t299", "t199", "t99"]
    assert found("odd[1]") == found("odd[") == ["odd[1]"]
    assert found("t[9-0]") == found("(\\") == []


def test_tables_are_filtered_by_time_and_memory(opened):
    page, tables = opened(WIDE._repr_html_()), WIDE.tables
    page.get_by_label("GiB").fill("30.5")
    assert set(column(page, "table")) == {f"whole{index}" for index in range(30, 40)}
    page.get_by_label("GiB").fill("")
    page.get_by_label("At least ms").fill(str(least := tables.total_ms.mean()))
    assert set(column(page, "table")) == set(tables.table[tables.total_ms >= least])
    assert len(column(page, "table")) == 40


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
    waits = f"{plan.ranks.waiting_ms[1]:.4f} ms, of an embedding time of {plan.step_ms:.4f} ms"
    assert f"Waits for others: {waits}" in shown
    assert "table_wise outputs, where the others wait" in shown
    assert "lookups, where" not in shown


def test_the_rounding_of_a_difference_shows_as_no_time(opened):
    widgets = files("planner.report.explorer").joinpath("widgets.js").read_text(encoding="utf-8")
    page = opened(PLANS["crossed, phased"]._repr_html_())
    shown = page.evaluate(f"() => {{ {widgets}; return [7.93e-17, 0.00012, -0.5].map(ms); }}")
    assert shown == ["0", "0.0001200", "-0.5000"]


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


def alternatives(page):
    """For each table by name, the cells of its rows of alternatives."""
    return page.evaluate("""() => Object.fromEntries(
      [...document.querySelectorAll("table[aria-label=Tables] td button")].map((link) => {
        link.click();
        const rows = document.querySelectorAll("table[aria-label=Alternatives] tbody tr");
        return [link.textContent, [...rows].map((row) => [...row.cells].map((c) => c.textContent))];
      }))""")


def random_plans():
    random = Random(3)
    for theme in ("mixed", "awkward", "bonded", "offloaded", "skewed"):
        problem = random_problem(random, theme, "critical_path", "auto")
        with suppress(InfeasibleError):
            yield Plan(solve_problem(problem, QUICK, ()))


def test_each_alternative_has_the_step_that_explain_gives(opened):
    seen = Counter()
    # b has the only rank that a may take.
    pinned = by_hand(
        [(sized("a", 1), "table_wise", [1]), (sized("b", 1), "table_wise", [0])],
        rules={"*": Rule(apart="x"), "a": Rule(ranks=[0])},
    )
    for plan in (*random_plans(), PLANS["offloaded, phased"], PLANS["overflowing"], pinned):
        for name, (chosen, *others) in alternatives(opened(plan._repr_html_())).items():
            assert float(chosen[1].replace(",", "")) == pytest.approx(plan.step_ms, rel=1e-3)
            explained = {
                (f"{one['sharding_type']}:{one['compute_kernel']}", one["width"], cache): one
                for one in plan.explain(name).to_dict()["alternatives"]
                for cache in [f"{one['load_factor'] * 100:g}%" if one["load_factor"] else ""]
            }
            for text, step, _, width, _, _, *note in others:
                choice, _, cache = text.partition(" ")
                one, note = explained[choice, int(width), cache], "".join(note)
                if "others may have to change" in note:
                    continue
                assert float(step.replace(",", "")) == pytest.approx(one["step_ms"], rel=1e-3)
                assert note == (one["obstacle"] or "").removesuffix(" beside the others")
                seen[note] += 1
    assert seen[""] > 50
    assert seen["no room"]
    assert seen["breaks a pin or group"]


def test_a_large_plan_and_a_diff_say_why(opened):
    plan = PLANS["wide, phased"]
    page = opened(plan.to_html())
    press(page, "rows0")
    best = plan.explain("rows0").alternatives.iloc[1]
    change = best.step_ms / plan.step_ms - 1
    assert f"the estimated embedding time {best.step_ms:#.4g} ms ({change:+.2%})" in panel(
        page, "table"
    )
    assert "grid_shard: opt-in, as" in panel(page, "table")
    assert "use explain" not in panel(page, "table")
    page = opened(WIDE.diff(plan).to_html())
    press(page, "rows0")
    assert panel(page, "table").count(f"({change:+.2%})") == 2


def test_a_row_names_the_ranks_of_all_replicas(opened):
    tables = [sized("a", 1), sized("b", 2)]
    plan = quick_plan(tables, world_size=8, replicas=2, replica_layout="interleaved")
    page = opened(plan._repr_html_())
    page.get_by_label("Rank", exact=True).fill("3")
    assert "Stands for the job's ranks: 6, 7" in panel(page, "rank")
    page.get_by_text("List the ranks").click()
    assert column(page, "job's ranks", "Ranks") == ["0, 1", "2, 3", "4, 5", "6, 7"]
    tried = quick_plan(tables, world_size=8, replicas="auto")
    for markup in (tried._repr_html_(), plan.diff(tried)._repr_html_()):
        assert "each way to group the ranks" in opened(markup).locator("body").inner_text()


def test_all_of_it_works_by_keyboard(opened):
    page = opened(WIDE._repr_html_())
    # Where a notebook listens for its own commands. Any message fails the test.
    page.evaluate("document.onkeydown = ({key}) => { if (key != 'Tab') console.log(key) }; 0")
    for key in ("Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    assert panel(page, "rank").startswith("Rank 126")
    page.get_by_role("searchbox").press("Enter")
    assert page.locator(":focus").inner_text() == column(page, "table")[0]
    page.get_by_role("searchbox").focus()
    for key in ("Tab", "ArrowRight", "Enter", "Tab", "ArrowDown", "Enter"):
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


def test_each_side_of_a_diff_has_its_own_figures_and_the_list_fits(opened):
    old, new = (
        by_hand([(sized("a", 1), "table_wise", [rank]), (sized("b", 1), kind, range(4))])
        for rank, kind in ((1, "row_wise"), (2, "column_wise"))
    )
    page = opened(old.diff(new).to_html(), viewport={"width": 800, "height": 700})
    for side, plan, rank in (("old", old, 1), ("new", new, 2)):
        assert (
            page.get_by_text(f"{side}: Estimated embedding time: {plan.step_ms:#.4g} ms").count()
            == 1
        )
        for peak in ("Slowest", "Fullest"):
            press(page, "All ranks")
            press(page, f"{peak} ({side})")
            assert panel(page, "rank").startswith(f"Rank {rank}")
    box = page.get_by_role("group", name="Tables")
    assert box.evaluate("box => box.scrollWidth <= box.clientWidth")
    assert page.get_by_role("status").inner_text().endswith("Upper line: old. Lower line: new.")
    assert (
        box.get_by_role("row").filter(has_text="moved").locator("td").nth(4).inner_text() == "1\n2"
    )
    # On a phone the list scrolls sideways, and no header breaks within a word.
    page.set_viewport_size({"width": 360, "height": 700})
    assert len({one.bounding_box()["height"] for one in box.locator("th button").all()[3:]}) == 1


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
    box.evaluate("box => box.scrollTo(1000, 1000)")
    assert box.evaluate("box => box.scrollLeft") > 100
    assert box.locator("td").first.bounding_box()["x"] == pytest.approx(box.bounding_box()["x"])
    header = box.locator("th").first
    assert header.bounding_box()["y"] == pytest.approx(box.bounding_box()["y"], abs=1)
    playwright.expect(header).to_have_css("color", "rgb(255, 255, 255)")
    playwright.expect(header).to_have_css("background-color", "rgb(18, 18, 18)")
