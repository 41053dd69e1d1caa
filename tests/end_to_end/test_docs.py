"""The manual's examples run, and its links lead somewhere."""

import re
import runpy

import pytest
from support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_snippets(page, folder):
    """They are one script. TVMScript must be read from a file."""
    (script := folder / "snippets.py").write_text("\n".join(blocks(page, "python")))
    return runpy.run_path(str(script))


@pytest.mark.parametrize(
    ("page", "name"),
    [
        ("README.md", "executable"),
        ("docs/api.md", "executable"),
        ("docs/checking.md", "result"),
        ("docs/emulator.md", "result"),
        ("docs/extending.md", "kernel"),
        ("docs/guard.md", "executable"),
        ("docs/moe.md", "kernels"),
        ("docs/passes.md", "result"),
        ("docs/state.md", "kernel"),
        ("docs/testing.md", "embedding_module"),
    ],
)
def test_a_pages_snippets_run_as_they_stand(page, name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert name in run_snippets(page, tmp_path)


def test_the_architecture_shows_what_each_phase_really_gives(tmp_path):
    made = run_snippets(page := "docs/architecture.md", tmp_path)
    stages, plan, source = blocks(page, "text")
    assert (stages, plan) == (f"{made['stages']}\n", f"{made['plan']}\n")
    assert source in made["source"]


def test_the_attention_page_shows_its_real_report(tmp_path):
    made = run_snippets(page := "docs/attention.md", tmp_path)
    assert blocks(page, "text") == [f"{made['report']}\n"]


@pytest.mark.parametrize(
    ("example", "printed"),
    [
        ("moe.py", "padding skipped"),
        ("own_op.py", "ops: multiply, user.bag_mean, nn.relu"),
        ("own_rule.py", "ThreadPerRow"),
    ],
)
def test_an_example_checks_itself(example, printed, capsys):
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    assert not ended.value.code
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
