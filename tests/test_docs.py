"""The code blocks of the docs and the examples run as printed, and the public API is documented."""

import inspect
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
from click.testing import CliRunner

import kinfit
from kinfit.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REQUIRED_MODULES = {
    "learning.md": ["torch"],
    "protocols.md": ["SimpleITK"],
    "python.md": ["pandas"],
    "train_on_labels.py": ["sklearn"],
    "train_unet.py": ["torch"],
}
REFERENCE_NAMES = re.findall(r"^::: (kinfit\S+)", (ROOT / "docs/reference.md").read_text(), re.M)


def find_code_blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def find_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def require_modules(source):
    for name in REQUIRED_MODULES.get(source.name, ()):
        pytest.importorskip(name)


def run_shell_block(code):
    """Run each `kinfit` line in this process, which has already loaded the libraries."""
    for line in code.splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "kinfit", line
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return kinfit.simulate_cohort(tmp_path_factory.mktemp("docs"), subjects=3, size="tiny").parent


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", list(filter(find_code_blocks, PAGES)), ids=lambda page: page.name)
def test_page_code_blocks_run(page, cohort, working_directory):
    require_modules(page)
    shutil.copytree(cohort, "cohort")
    shutil.copytree(cohort / "sub-01", "study")
    if page.name == "tutorial.md":
        from tests.support.simulated_examination import write_examination

        write_examination(cohort / "sub-01", working_directory)
    namespace = {}  # A block can use the names of the page's earlier ones.
    for language, code in find_code_blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        else:
            run_shell_block(code)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_runs(example, working_directory, monkeypatch):
    require_modules(example)
    if "register_model" in example.read_text():  # It would stay registered for other tests.
        subprocess.run([sys.executable, example], check=True)
    else:
        monkeypatch.setattr(sys, "argv", [str(example)])
        runpy.run_path(example, run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_and_paths_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in find_anchors(target), f"{path}#{anchor}"
    paths = re.findall(r"\b(?:benchmarks|examples|tests|kinfit)/[\w/]+\.py", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_reference_lists_every_public_name():
    public_names = {f"kinfit.{name}" for name in kinfit.__all__ if not name.startswith("_")}
    assert public_names <= set(REFERENCE_NAMES)


@pytest.mark.parametrize("name", REFERENCE_NAMES)
def test_public_docstring_describes_every_parameter(name):
    if name.startswith("kinfit.learn"):
        pytest.importorskip("torch")
    target = resolve_name(name)
    assert inspect.getdoc(target)
    if inspect.isfunction(target):
        entries = re.findall(r"^([*\w, ]+?)(?: :.*)?\n    \S", inspect.getdoc(target), re.MULTILINE)
        assert set(inspect.signature(target).parameters) <= set(re.findall(r"\w+", str(entries)))


def test_manual_names_every_flag():
    documented_flags = set(re.findall(r"--[\w-]+", "".join(page.read_text() for page in PAGES)))
    undocumented_flags = {
        parameter.opts[-1]
        for command in main.commands.values()
        for parameter in command.params
        if parameter.param_type_name == "option"
        and documented_flags.isdisjoint([*parameter.opts, *parameter.secondary_opts])
    }
    assert undocumented_flags <= {"--out"}  # The manual writes it as -o.
