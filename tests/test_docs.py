"""The README and the manual: their code runs, their commands parse, and their links lead somewhere."""

import doctest
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import tyro
from markdown_it import MarkdownIt

from jaxattn import GPTConfig, cli
from jaxattn_train.command import parse_arguments
from tests.manual import ROOT, as_a_user, write_small_model

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens_of(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def fences(page, *languages):
    return [token for token in tokens_of(page) if token.type == "fence" and token.info in languages]


def code_spans(page):
    return [token.content for token in tokens_of(page) if token.type == "code_inline"]


def commands(page):
    """The words after `jaxattn` in each shell line, and in each TOML file's opening comment."""
    text = "".join(fence.content for fence in fences(page, "sh")).replace("\\\n", " ")
    text += "".join(fence.content.partition("\n")[0][1:] + "\n" for fence in fences(page, "toml"))
    lines = [shlex.split(line, comments=True) for line in text.splitlines() if "jaxattn " in line]
    return [words[words.index("jaxattn") + 1 :] for words in lines if "jaxattn" in words]


def anchors(page):
    tokens = tokens_of(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each(PAGES)
def test_links_and_anchors_lead_somewhere(page):
    links = [
        x.attrGet("href") or x.attrGet("src") for x in tokens_of(page) if x.type in ("link_open", "image")
    ]
    broken = []
    for link in (link for link in links if "://" not in link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@each(PAGES)
def test_the_files_and_modules_that_a_page_names_exist(page):
    text = " ".join([*code_spans(page), *(fence.content for fence in fences(page, "sh"))])
    folders = "benchmarks|configs|examples|jaxattn|pallas_kernels|tests|train"
    paths = re.findall(rf"(?<![\w/])(?:{folders})/[\w/.*-]*", re.sub(r"\{.*?\}", "*", text))
    modules = [name.replace(".", "/") for name in re.findall(r"python -m (benchmarks[\w.]*)", text)]
    assert [path for path in paths if not any(ROOT.glob(path))] == []
    assert [name for name in modules if not any(ROOT.glob(f"{name}.py")) and not (ROOT / name).is_dir()] == []


def test_the_readme_links_every_page():
    links = {token.attrGet("href") for token in tokens_of(PAGES[0]) if token.type == "link_open"}
    assert {f"docs/{page.name}" for page in PAGES[1:]} - links == set()


class Parsed(Exception):
    pass


def parse(argv):
    """Run a command up to the end of its parser, which exits at a wrong argument."""
    if argv[0] == "train":
        config = parse_arguments(argv[1:])
        (GPTConfig.checked_fields if config.init_from else GPTConfig.from_dict)(config.model)
        return
    real = tyro.cli

    def parse_and_stop(*arguments, **options):
        real(*arguments, **options)
        raise Parsed

    with mock.patch.object(tyro, "cli", parse_and_stop), pytest.raises(Parsed):
        cli.main(argv)


@each([page for page in PAGES if commands(page)])
def test_every_command_parses(page, tmp_path):
    with as_a_user(tmp_path):
        for argv in commands(page):
            for name in (word for word in argv if word.endswith(".toml")):
                Path(name).write_text(fences(page, "toml")[0].content, encoding="utf-8")
            if argv[0] not in ("--help", "--version") and "--help" not in argv:
                parse(argv)


def test_the_parsing_of_commands_can_fail(tmp_path):
    assert sum(len(commands(page)) for page in PAGES) > 15
    for argv in (["plot", "runs/x", "--output", "x.png"], ["train", "--step", "1"]):
        with as_a_user(tmp_path), pytest.raises(SystemExit, match="2"):
            parse(argv)


def test_every_flag_in_the_text_is_one_of_a_command(tmp_path, capsys):
    for name in cli.COMMANDS:
        with as_a_user(tmp_path), pytest.raises(SystemExit, match="0"):
            cli.main([name, "--help"])
    flag = re.compile(r"(?<![\w-])--[a-z][\w.-]*\w")
    benchmarks = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("benchmarks/**/*.py"))
    known = {"--version", *flag.findall(capsys.readouterr().out + benchmarks)}
    known.add("--no-python")  # torchrun's
    known |= {"--ntasks-per-node", "--gpus-per-node", "--gpus-per-task", "--gpu-bind"}  # srun's
    known |= {f"--model.{key.replace('_', '-')}" for key in ("KEY", *GPTConfig().to_dict())}
    ours = ("--", "jaxattn ", "convert ")
    used = {
        (page.name, name)
        for page in PAGES
        for span in code_spans(page)
        for name in flag.findall(span)
        if span.startswith(ours)
    }
    assert len(used) > 30
    assert sorted(pair for pair in used if pair[1] not in known) == []


@pytest.mark.slow
@each([page for page in PAGES if fences(page, "python", "pycon")])
def test_the_python_runs_from_top_to_bottom(page, tmp_path):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    if (hub_id := "openai-community/gpt2") in "".join(fence.content for fence in fences(page, "python")):
        write_small_model(tmp_path / hub_id)  # a folder of that name wins over the hub
    with as_a_user(tmp_path):
        for fence in fences(page, "python", "pycon"):
            line = fence.map[0] + 1
            if fence.info == "python":
                exec(compile("\n" * line + fence.content, page, "exec"), names)
                continue
            if "capability=(9, 0)" in text:
                pytest.importorskip("jax_triton")  # the plans would say that it is missing
            session = doctest.DocTestParser().get_doctest(fence.content, names, page.name, str(page), line)
            assert doctest.DocTestRunner(verbose=False).run(session).failed == 0
