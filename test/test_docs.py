"""The manual's links and paths lead somewhere, and its example of a model family works."""

import re
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from chitu import models
from support.checkpoints import random_model
from support.engine import worst_error

ROOT = Path(__file__).parents[1]
README, PAGES = ROOT / "README.md", sorted(ROOT.glob("docs/*.md"))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative one's file and anchor."""
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: page.name
)
def test_links_resolve(page):
    broken = [
        f"{file.name}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES} <= {file for file, _ in links(README)}


def test_pages_that_the_code_names_exist():
    sources = [*ROOT.glob("chitu/**/*.py"), *ROOT.glob("chitu/**/*.yaml")]
    named = {name for file in sources for name in re.findall(r"docs/\w+\.md", file.read_text())}
    assert named and {ROOT / name for name in named} <= set(PAGES)


def test_no_message_says_to_install_chitu_by_name():
    """The package of that name on PyPI is another project."""
    by_name = re.compile(r"pip install (-\S+ )*[\\'\"]*chitu\b")
    assert not [file for file in ROOT.glob("chitu/**/*.py") if by_name.search(file.read_text())]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_source_files_that_a_page_names_exist(page):
    """A path may leave out its first folders."""
    folders = ("benchmarks", "chitu", "csrc", "script", "test")
    files = [file.as_posix() for folder in folders for file in (ROOT / folder).rglob("*.*")]
    # encoding/ is a folder of DeepSeek's checkpoints.
    named = set(re.findall(r"`(?!encoding/)(\w+/[\w/]+\.(?:py|h|cpp|sh))\b", prose(page)))
    named.discard("chitu/models/seed.py")  # the reader writes it
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def test_the_example_family_matches_transformers(tmp_path, monkeypatch):
    page = (ROOT / "docs/architecture.md").read_text()
    source = re.search(r"## Adding a model family.*?```python\n(.*?) *```", page, re.DOTALL)[1]
    (folder := tmp_path / "families").mkdir()
    (folder / "seed.py").write_text(dedent(source))
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(folder)])
    model = random_model("seed_oss", head_dim=48)
    model.save_pretrained(tmp_path)
    try:
        assert worst_error(tmp_path, model) < 1e-4
    finally:
        sys.modules.pop("chitu.models.seed", None)
