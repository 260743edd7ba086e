"""The manual's links lead somewhere, and the commands that it shows exist."""

import re
import shlex

import click
import pytest

from pytest_gpuconform import cli
from pytest_gpuconform.cli.run import long_names
from tests.stacks import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    titles = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_options_that_the_manual_shows_exist():
    text = "\n".join(page.read_text() for page in PAGES if page.name != "findings.md")
    lines = re.findall(r"(?:^|`|\$ )gpuconform ([a-z]+)( [^`#\n\"'\\]*)", text, re.MULTILINE)
    assert len(lines) > 30
    for name, rest in lines:
        command = cli.group.get_command(click.Context(cli.group), name)
        assert command, name
        own = {spelling for option in command.params for spelling in option.opts}
        for word in shlex.split(rest.partition(" -- ")[0]):
            passed_on = name in ("run", "preflight") and long_names([word]) != [word]
            assert not re.fullmatch(r"--[\w-]+", word) or word in own or passed_on, f"gpuconform {name} {word}"


def test_the_guide_stays_short():
    assert 1000 < sum(len(page.read_text().split()) for page in PAGES if page.parent.name == "guide") < 6000
