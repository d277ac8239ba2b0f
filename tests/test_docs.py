"""The examples in the README and the docs run, and their lists are whole."""

import re

import pytest

from support.data import COLOR
from support.manual import ROOT, Reader, blocks
from tallybayes import Spec
from tallybayes.spec import KINDS
from tallybayes_worker.cli import COMMANDS
from tallybayes_worker.metrics import WorkerCollector
from tallybayes_worker.runtime.settings import Settings

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_EXAMPLES = [
    "tutorial",
    "text",
    "tags",
    "routing",
    "many-models",
    "ids",
    "repairing",
    "wire",
    "python",
    "arithmetic",
]


@pytest.mark.faults
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in WITH_EXAMPLES)])
def test_a_page_can_be_followed(page, tmp_path, start_redis, binary, spawn):
    assert Reader(tmp_path, start_redis(), binary, spawn).follow(page) > 0


def test_the_example_spec(tmp_path):
    (tmp_path / "spec.toml").write_text(dict(reversed(blocks("docs/spec.md")))["toml"])
    assert len(Spec.load(tmp_path / "spec.toml").features) == 5


def test_the_readme_lists_every_page():
    listed = re.findall(r"\]\(docs/([\w-]+\.md)\)", PAGES[0].read_text())
    assert {page.name for page in PAGES[1:]} <= {*listed}


def test_every_name_is_documented(real_rig):
    rig = real_rig(COLOR)
    families = WorkerCollector([rig.trainer]).collect()
    names = {
        "spec.md": [
            *(Spec.model_fields.keys() - {"features"}),
            *KINDS,
            *(option for kind in KINDS.values() for option in kind.model_fields),
        ],
        "commands.md": [
            *COMMANDS,
            *rig.status,
            *(f"TALLYBAYES_{n.upper()}" for n in Settings.model_fields),
        ],
        "metrics.md": [
            f.name.removeprefix("tallybayes_") + "_total" * (f.type == "counter") for f in families
        ],
    }
    for page, wanted in names.items():
        assert {*wanted} <= {*re.findall(r"`(\w+)", (ROOT / "docs" / page).read_text())}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert anchor in ["", *slugs]
