"""The manual's examples run, its links lead somewhere, and its references match the code."""

import doctest
import inspect
import re
import runpy
import shlex
import types
from pathlib import Path

import docstring_parser
import pytest

import jaxrl_sentinel as js
from jaxrl_sentinel.cli import parser

pytestmark = pytest.mark.usefixtures("quick_compiles")

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/**/*.md"))]
REFERENCE = types.SimpleNamespace(**runpy.run_path(str(PROJECT / "docs" / "generate.py")))
PUBLIC = {name: member for group in REFERENCE.public_names().values() for name, member in group.items()}
del PUBLIC["js.AXIS"]  # a string, which has no docstring of its own


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def pages_with(language):
    return pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.stem)


def test_what_is_generated_from_the_code_is_up_to_date():
    stale = [path.name for path, text in REFERENCE.generated().items() if path.read_text("utf-8") != text]
    assert not stale, "Run python docs/generate.py"


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_documents_its_arguments_and_its_result(name):
    member = PUBLIC[name]
    functions = REFERENCE.public_methods(member).values() if inspect.isclass(member) else [member]
    for function in functions:
        doc, signature = docstring_parser.parse(function.__doc__), inspect.signature(function)
        described, arguments = (
            {p.arg_name.lstrip("*") for p in doc.params},
            set(signature.parameters) - {"self"},
        )
        assert described <= arguments if ".compat." in name else described == arguments, (
            function
        )  # Brax's own
        assert doc.returns or signature.return_annotation is None, function


@pytest.fixture(scope="module")
def folder_with_a_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docstrings")
    js.train("fast", steps=2048, out=folder / "runs" / "fast")
    return folder


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstrings_example_runs(name, request, tmp_path, monkeypatch):
    reads_a_run = "runs/fast" in PUBLIC[name].__doc__
    monkeypatch.chdir(request.getfixturevalue("folder_with_a_run") if reads_a_run else tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    results = [runner.run(example) for example in doctest.DocTestFinder().find(PUBLIC[name], name, globs={})]
    assert sum(r.attempted for r in results) and not sum(r.failed for r in results)


@pages_with("python")
def test_a_pages_python_runs(page, pytester, capsys):
    """The blocks of a page make one program. It must print the diagnoses that the page shows."""
    program = pytester.makepyfile(**{"test_page": "\n\n".join(blocks(page, "python"))})
    if tests := program.read_text().count("def test_"):
        for flags in (["--numerics-update"], []):
            pytester.runpytest_inprocess(program, *flags).assert_outcomes(passed=tests)
        return
    runpy.run_path(str(program), run_name="__main__")
    if "print(" in program.read_text():
        shown = re.findall(r"^located: \w+ made \S+", "".join(blocks(page, "text")), re.M)
        printed = capsys.readouterr().out
        assert printed and not [headline for headline in shown if headline not in printed]


@pages_with("sh")
def test_a_pages_commands_and_flags_exist(page, monkeypatch):
    monkeypatch.chdir(PROJECT)
    for line in re.split(r"\n|&&", "".join(blocks(page, "sh")).replace("\\\n", "")):
        match shlex.split(line, comments=True):
            case ["jaxrl-sentinel", *arguments]:
                assert parser.parse(arguments)[0] == arguments[0]
            case ["python", script, *_] if not script.startswith("runs/"):
                assert Path(script).is_file()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
