"""The manual is true: its examples run, its links lead somewhere, and it covers every command."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import tree_sitter_bash
from tree_sitter import Language, Parser

from tests.release import commands_page
from tests.release.running import ROOT, all_commands, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = all_commands()
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

# Two kinds of line are checked and not run. The commands that serve until they are stopped are parsed;
# test_offline starts them. Installing, testing and benchmarking take minutes, and CI itself does the first
# two: the files that such a line names must exist.
SERVERS = ("ui", "mlflow-ui")
SET_UP = re.compile(
    r"(\w+=\S+ )*(\./|\.venv/bin/)?(scripts/|\.ci/|git clone |cd |source |\. |pip |pipx |uv |pytest"
    r"|hyperfine |python3? -m (venv|pip|tests\.|experiments\.)|(python3? |sh |bash )?experiments/)"
)
_PLAIN_NODES = {"command", "command_name", "word", "number", "raw_string", "string", "string_content"}


def blocks(page, *languages):
    text = page.read_text(encoding="utf-8")
    return [textwrap.dedent(code) for language, code in FENCE.findall(text) if language in languages]


def parse(words):
    """Raises unless `stagewise WORDS` is a well-formed command line. Returns the command's name."""
    name = max((name for name in COMMANDS if words[: len(name.split())] == name.split()), key=len)
    assert name, f"{words} names no command"
    COMMANDS[name].make_context(name, words[len(name.split()) :])
    return name


def statements(code):
    tree = Parser(Language(tree_sitter_bash.language())).parse(code.encode())
    assert not tree.root_node.has_error, f"This is not shell:\n{code}"
    return [node for node in tree.root_node.named_children if node.type != "comment"]


def is_plain(node):
    """Whether the shell would do no more than split it into words."""
    is_expanded = node.type == "word" and re.search(rb"[*?~{]", node.text)
    known = node.type in _PLAIN_NODES or node.type == "concatenation"
    return known and not is_expanded and all(map(is_plain, node.named_children))


def run_in_bash(text, monkeypatch):
    """Its variables hold for the lines after it."""
    script = f"set -aeo pipefail\n{{\n{text}\n}} >&2\nenv -0"
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, f"{text}\n{done.stderr}"
    for pair in done.stdout.split("\0")[:-1]:
        monkeypatch.setenv(*pair.split("=", 1))


def run_statement(node, monkeypatch):
    text = node.text.decode().replace(".venv/bin/stagewise", "stagewise")
    if SET_UP.match(text):
        for path in re.findall(r"(?:scripts|experiments|tests|\.ci)/[\w./-]+", text):
            assert (ROOT / path).exists(), text
    elif is_plain(node) and text.startswith("stagewise "):
        words = shlex.split(text.replace("\\\n", ""))[1:]
        (parse if words[0] in SERVERS else run)(words)
    else:
        run_in_bash(text, monkeypatch)


@pytest.fixture(scope="module")
def demo_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    run(["demo", "--track", "none", "--home", str(folder)])
    return folder


@pytest.fixture
def after_demo(demo_home, home, tmp_path, monkeypatch):
    """A new home after `stagewise demo`, and a working folder with the checkout's example jobs."""
    shutil.copytree(demo_home, home)
    shutil.copytree(ROOT / "experiments" / "jobs", tmp_path / "work" / "experiments" / "jobs")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", "bash")], ids=lambda p: p.name)
def test_the_shell_examples_run(page, after_demo, monkeypatch):
    for code in blocks(page, "sh", "bash"):
        for node in statements(code):
            run_statement(node, monkeypatch)


def test_the_python_examples_run(after_demo, capsys):
    exec("\n".join(blocks(ROOT / "docs" / "python.md", "python")), {})
    assert "--tensor-model-parallel-size" in capsys.readouterr().out


@pytest.mark.parametrize(
    "line",
    [
        "stagewise search --no-such-option",
        "stagewise show nothing | cat",
        "stagewise ui --prot 1",
        "scripts/none",
    ],
)
def test_a_wrong_example_is_caught(line, after_demo, monkeypatch):
    with pytest.raises(Exception, match=r"no-such-option|nothing|--prot|scripts/none"):
        run_statement(statements(line)[0], monkeypatch)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_has_an_example_that_parses(name):
    shown = run([*name.split(), "--help"])
    assert "Example: stagewise " in shown
    example = COMMANDS[name].help.partition("Example: stagewise ")[2]
    assert parse(shlex.split(example)).startswith(name)


@pytest.mark.parametrize("name", commands_page.runnable_commands())
def test_a_commands_page_shows_it(name):
    text = (ROOT / "docs" / commands_page.PAGE_OF[name]).read_text(encoding="utf-8")
    assert re.search(rf"(stagewise |`|scripts/){name}\b", text)


def test_the_commands_page_is_current():
    assert commands_page.PAGE.read_text(encoding="utf-8") == commands_page.page_text(), (
        "Run: python -m tests.release.commands_page"
    )


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_relative_links_resolve():
    dead = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {link}")
    assert dead == []
