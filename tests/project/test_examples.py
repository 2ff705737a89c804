"""The examples, and the code in the manual."""

import os
import re
import shlex
import subprocess

import pytest
from helpers import ROOT, run
from native import INCLUDES, torch_headers

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *GUIDES]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if blocks(page, language)]


@pytest.mark.slow
def test_distilgpt2_matches_the_cpu_and_its_weights_leave_their_file_once():
    done = run(ROOT / "examples" / "distilgpt2.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "device: unimem:0" in done.stdout
    assert "tokens equal the CPU's: True" in done.stdout
    assert "losses equal the CPU's: True" in done.stdout
    assert " 76 copies (312.5 MiB)" in done.stdout  # The model's own count and size.
    assert re.search(r"76 +312.5 MiB +first write", done.stdout)


@pytest.mark.parametrize("page", pages_with("python"))
def test_a_pages_python_runs_and_then_a_guides_commands(page, tmp_path, monkeypatch):
    """A block that starts with a file's name is saved for the commands."""
    monkeypatch.chdir(tmp_path)
    program = ""
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / named[1]).write_text(block)
        else:
            program += block
    runs = [["-c", program]] if program else []
    for command in "".join(blocks(page, "sh")).splitlines() if page in GUIDES else ():
        name, *arguments = shlex.split(command)
        assert name == "torch-unimem"
        runs.append(["-m", "torch_unimem", *arguments])
    assert runs
    for arguments in runs:
        done = run(*arguments)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", pages_with("cpp"))
def test_a_pages_cpp_compiles(page):
    headers = [*torch_headers(), *(f"-I{folder}" for folder in INCLUDES)]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-Wall", "-Werror", "-fsyntax-only"]
    source = "\n".join(blocks(page, "cpp"))
    subprocess.run([*command, *headers, "-xc++", "-"], input=source, text=True, check=True)


def test_the_manuals_links_and_source_files_exist():
    def anchors(page):
        titles = re.findall(r"^#+ (.+)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    missing = []
    for page in PAGES:
        text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
        for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                missing.append((page.name, path, anchor))
        for name in re.findall(r"`((?:\w+/)+\w+\.(?:h|cpp|py))`", text):
            folders = ROOT, ROOT / "csrc", ROOT / "torch_unimem"
            if not any((folder / name).exists() for folder in folders) and "mtia" not in name:
                missing.append((page.name, name))
    assert missing == []
