"""The Python examples of the README and the docs run, each page as one script."""

import re
import sys

import pytest
from helpers import ROOT, run

import tarred_datasets as td

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The tutorial's Python needs its shell commands, so test_tutorial.py runs both.
WITH_EXAMPLES = [page for page in PAGES if EXAMPLE.search(page.read_text()) and page.name != "tutorial.md"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    for folder in ("manifests", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile("\n".join(EXAMPLE.findall(page.read_text())), page.name, "exec"), names)
    assert "td" in names


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in WITH_EXAMPLES if "num_workers" in "".join(EXAMPLE.findall(page.read_text()))],
    ids=lambda page: page.name,
)
def test_the_examples_that_start_workers_run_under_forkserver(page, tmp_path):
    for folder in ("manifests", "examples"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    default = "import multiprocessing\nmultiprocessing.set_start_method('forkserver', force=True)\n"
    (tmp_path / "page.py").write_text("\n".join([default, *EXAMPLE.findall(page.read_text())]))
    run(sys.executable, "page.py", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_every_public_name_exists_and_is_in_the_reference_once():
    listed = re.findall(r"^::: tarred_datasets\.(\w+)$", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(td._HOMES)
    assert [getattr(td, name).__name__ for name in td.__all__] == td.__all__
