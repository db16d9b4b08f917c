"""Checks that every page has valid examples, commands and links."""

import json
import re
import shlex
import tomllib
from urllib.parse import unquote, urlsplit

import click
import pytest
import yaml

from tests.docs import reference
from tests.support.docs_runner import ROOT, Page
from whip.cli.main import COMMANDS, cli

PAGES = [Page(path) for pattern in ("*.md", "docs/*.md", "scenarios/*/*.md") for path in sorted(ROOT.glob(pattern))]
parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.path.relative_to(ROOT)))


def parse_command_lines(text):
    """Yield the arguments of each `whip` command in `text`, which is shell code or a CI step's `run:`."""
    for line in text.replace("\\\n", " ").splitlines():
        for match in re.finditer(r"(?:^\s*|\$ |run: |&& |\| |\$\()(?:\w+=\S+ )*whip (?=\S)", line):
            arguments = shlex.shlex(line[match.end() :], posix=True, punctuation_chars=True)
            arguments.whitespace_split = True
            yield list(iter(lambda arguments=arguments: _read_argument(arguments), None))


def _read_argument(arguments):
    argument = arguments.get_token()
    return None if argument in ("|", "||", "&&", "&", ";", ")") else argument


def find_unknown_arguments(arguments):
    """Return the items of `arguments` that look like a command or option but do not exist."""
    command, arguments = cli, list(arguments)
    while isinstance(command, click.Group) and arguments and re.fullmatch(r"[a-z][\w-]*", arguments[0]):
        name = arguments.pop(0)
        if name not in command.list_commands(click.Context(command)):
            return [name]
        command = reference.get_subcommand(command, name)
    known = {"-h", "--help", *(name for item in command.params for name in (*item.opts, *item.secondary_opts))}
    return [
        argument
        for argument in arguments
        if re.match(r"--?[a-z]", argument) and argument.partition("=")[0] not in known
    ]


def list_anchors(page):
    tokens = page.tokens
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(page, link):
    parts = urlsplit(link)
    if parts.scheme:
        return False
    target = page.path.parent / unquote(parts.path) if parts.path else page.path
    return not target.exists() or bool(parts.fragment and parts.fragment not in list_anchors(Page(target)))


@parametrize_pages
def test_page_programs_pass_check(page, workspace):
    for program in page.get_blocks("whip"):
        if re.search(r"(?m)^workflow ", program):
            workspace.cli("check", workspace.write_program(program)).assert_ok()


@parametrize_pages
def test_page_examples_parse(page):
    for text in page.get_blocks("python"):
        compile(text, page.path.name, "exec")
    for language, parse in {"toml": tomllib.loads, "json": json.loads, "yaml": yaml.safe_load}.items():
        for text in page.get_blocks(language):
            parse(text)


@parametrize_pages
def test_page_commands_and_options_exist(page):
    console_lines = [
        line for block in page.get_blocks("console") for line in re.findall(r"(?m)^\$ (?:.*\\\n)*.*", block)
    ]
    spans = [span.content for span in page.get_inline_tokens("code_inline")]
    spans += [f"whip {span}" for span in spans if re.match(rf"({'|'.join(COMMANDS)}) --", span)]
    text = "\n".join([*console_lines, *page.get_blocks("sh"), *page.get_blocks("yaml"), *spans])

    assert [
        (arguments, unknown)
        for arguments in parse_command_lines(text)
        if (unknown := find_unknown_arguments(arguments))
    ] == []


@parametrize_pages
def test_page_links_resolve(page):
    links = [item.attrs.get("href") or item.attrs["src"] for item in page.get_inline_tokens("link_open", "image")]

    assert [link for link in links if is_broken(page, link)] == []


def test_checks_detect_invalid_command_option_and_link():
    text = "whip runn\n$ whip run --inptu '{}' | jq -r .run\nA=1 whip flags close x --why\nwhip flags shut"

    assert list(map(find_unknown_arguments, parse_command_lines(text))) == [["runn"], ["--inptu"], ["--why"], ["shut"]]
    assert all(is_broken(Page("pins.md"), link) for link in ("pin.md", "#mark", "running.md#marks"))


def test_readme_links_to_every_page():
    linked = {link.attrs["href"].partition("#")[0] for link in Page(ROOT / "README.md").get_inline_tokens("link_open")}

    assert {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")} - linked == set()


def test_command_reference_matches_help():
    assert Page("cli.md").text == reference.build_reference(), f"run `{reference.REGENERATE}`"


def test_command_help_examples_use_existing_options():
    for arguments, text in reference.iterate_help_texts(*COMMANDS):
        examples = list(parse_command_lines(text.partition("Example")[2].partition("\nOptions:")[0]))

        assert any(tuple(example[: len(arguments)]) == arguments for example in examples), arguments
        assert not any(map(find_unknown_arguments, examples)), arguments
