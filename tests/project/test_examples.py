import re

import pytest
from helpers import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = {
    page.name: "\n".join(blocks)
    for page in PAGES
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}


@pytest.mark.slow
def test_distilgpt2_matches_the_cpu_without_a_copy():
    done = run(ROOT / "examples" / "distilgpt2.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "device: unimem:0" in done.stdout
    assert "tokens equal the CPU's: True" in done.stdout
    assert "losses equal the CPU's: True" in done.stdout
    assert " 0 copies (0 B)" in done.stdout


@pytest.mark.parametrize("page", SNIPPETS)
def test_the_snippets_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = run("-c", SNIPPETS[page])
    assert done.returncode == 0, done.stderr
