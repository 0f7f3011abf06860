import re

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [pytest.param(x, id=x.name, marks=[pytest.mark.thorough] * (x.name == "extending.md")) for x in PAGES]
)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text("utf-8")
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, {})
    assert [link for link in re.findall(r"]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
