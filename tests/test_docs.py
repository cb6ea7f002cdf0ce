"""The docs' `python` blocks run as they stand. `py` blocks are fragments of a training job."""

import re
from pathlib import Path

import pytest

from planner import load_profile, plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    return [
        pytest.param(text, id=page.stem)
        for page in PAGES
        for text in re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_an_example_runs_and_prints(code, tmp_path, monkeypatch, capsys):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("profile", blocks("yaml"))
@pytest.mark.parametrize("tables", blocks("csv"))
def test_the_example_files_give_a_plan(tables, profile, tmp_path):
    (tmp_path / "tables.csv").write_text(tables)
    (tmp_path / "mine.yaml").write_text(profile)
    result = plan(tmp_path / "tables.csv", load_profile(tmp_path / "mine.yaml"), world_size=2)
    assert len(result.tables) == tables.count("\n") - 1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
