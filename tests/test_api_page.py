import inspect
import re
from pathlib import Path

import pytest

import rnnstream as rs
from rnnstream import ops

pytestmark = pytest.mark.once
ROOT = Path(__file__).parents[1]
SPANS = re.findall(r"`([^`]+)`", (ROOT / "docs/api.md").read_text())
WORDS = set(re.findall(r"\w+", " ".join(SPANS)))


def test_it_has_every_public_name():
    members = {name for kind in (rs.Model, rs.Stream, rs.Pool, rs.Framer) for name in dir(kind) if name[0] != "_"}
    assert {*rs.__all__, *ops.__all__, *members, "to_bytes", "from_bytes"} - WORDS == set()


@pytest.mark.parametrize("name", ["load", "from_torch", "from_function", "score", "Model.run", "Model.stream"])
def test_its_signatures_are_the_codes(name):
    owner, _, last = name.rpartition(".")
    parameters = inspect.signature(getattr(rs.Model if owner else rs, last)).parameters
    (span,) = (span for span in SPANS if span.startswith(f"{name[0].lower()}{name[1:]}("))
    assert re.findall(r"\w+", span.partition("(")[2]) == [name for name in parameters if name != "self"]


def test_the_manuals_links_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
