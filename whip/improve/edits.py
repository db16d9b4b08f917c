"""Detects forbidden changes in a candidate, and substitutes a rewritten prompt into program source. Pure."""

import re
from collections.abc import Iterator, Mapping
from difflib import unified_diff

import msgspec
from msgspec import structs

from whip.language import ir
from whip.language.compiler import Program, Prompt
from whip.language.parse.expressions import PLACEHOLDER_PATTERN
from whip.language.parse.lexer import decode_string
from whip.language.walk import walk_nodes
from whip.loader.program_loader import LoadedProgram
from whip.program import spec
from whip.program.protocols import WorkflowProgram
from whip.rule_engine.program import RuleProgram
from whip.schema.digest import compute_digest

_TRIPLE_QUOTE = '"""'
_NO_LOCATION = spec.SourceLocation("", 0, 0)


def find_forbidden_changes(baseline: WorkflowProgram, candidate: WorkflowProgram) -> list[str]:
    """Describe each gauge, campaign, tool, assertion, command or test in which `candidate` differs from `baseline`."""
    old, new = set(_iter_protected_hashes(baseline)), set(_iter_protected_hashes(candidate))
    return sorted({description for description, _ in old ^ new})


def find_forbidden_code_changes(baseline: LoadedProgram, candidate: LoadedProgram) -> list[str]:
    """Describe each gauge and outward tool in which the Python program `candidate` differs from `baseline`."""

    def iter_hashes(loaded: LoadedProgram) -> Iterator[tuple[str, object]]:
        for name, gauge in loaded.workflow.gauges.items():
            code = loaded.hash_code(gauge.judge.python) if isinstance(gauge.judge, spec.PythonJudge) else gauge.judge
            yield f"gauge `{name}`", (code, gauge.bar, gauge.range)
        for tool in (loaded.tools[flow.name, name] for flow in loaded.reachable_workflows for name in flow.tools):
            if not tool.repeatable:
                yield f"tool `{tool.name}`", (loaded.hash_code(tool.reference), tool.idempotent, tool.same_if)

    return sorted({description for description, _ in set(iter_hashes(baseline)) ^ set(iter_hashes(candidate))})


def _iter_protected_hashes(program: WorkflowProgram) -> Iterator[tuple[str, str]]:
    return _iter_rule_hashes(program.checked) if isinstance(program, RuleProgram) else iter(())


def _iter_rule_hashes(program: Program) -> Iterator[tuple[str, str]]:
    for workflow in program.workflows.values():
        for name, gauge in workflow.gauges.items():
            yield f"gauge `{name}`", compute_digest((workflow.name, structs.replace(gauge, location=_NO_LOCATION)))
        for name, campaign in workflow.campaigns.items():
            yield f"campaign `{name}`", compute_digest((workflow.name, campaign))
        for name, tool in workflow.tools.items():
            yield f"tool `{name}`", compute_digest(structs.replace(tool, location=_NO_LOCATION))
        for agent in workflow.agents.values():
            yield from ((f"tool `{tool}` of agent `{agent.name}`", "") for tool in agent.tools)
        for assertion in workflow.assertions:
            yield f"an assertion of `{workflow.name}`", compute_digest(assertion.condition)
        nodes = walk_nodes(tuple(rule.body for rule in workflow.rules))
        yield from (("a command", node.command) for node in nodes if isinstance(node, ir.Exec))
    for test in program.tests:
        steps = [(type(step).__name__, structs.replace(step, location=_NO_LOCATION, text="")) for step in test.steps]
        yield f"test `{test.name}`", compute_digest((test.workflow, steps))


def get_rewritable_prompts(program: WorkflowProgram) -> list[Prompt]:
    """Return the prompts that the proposer may rewrite: those in the project's own files, except judges' prompts."""
    prompts = program.checked.prompts if isinstance(program, RuleProgram) else ()
    return [prompt for prompt in prompts if not prompt.judge and not prompt.file.startswith(("../", "/"))]


def find_placeholders(text: str) -> list[str]:
    return list(dict.fromkeys(match[0] for match in re.finditer(PLACEHOLDER_PATTERN, text) if match[1] is not None))


def restore_placeholders(text: str, original: str) -> str:
    """Append to `text` each line of `original` whose `{{ }}` placeholder it lacks, so the prompt keeps its data."""
    for placeholder in find_placeholders(original):
        if _strip_whitespace(placeholder) not in map(_strip_whitespace, find_placeholders(text)):
            text += "\n" + next((line for line in original.split("\n") if placeholder in line), placeholder)
    return text


def _strip_whitespace(placeholder: str) -> str:
    return "".join(placeholder.split())


def replace_prompt(source: str, prompt: Prompt, text: str) -> str:
    """Return `source` with `prompt` replaced by `text`, quoted so that it is always a single string literal."""
    literal = msgspec.json.encode(text).decode()
    if "\n" in text and _TRIPLE_QUOTE not in text:
        block = _format_block_string(source, prompt, text)
        literal = block if decode_string(block) == text and text.replace("\n", "").isprintable() else literal
    return source[: prompt.start] + literal + source[prompt.end :]


def _format_block_string(source: str, prompt: Prompt, text: str) -> str:
    """Format `text` as a triple-quoted string with the layout of `prompt`, so that a diff shows only changed lines."""
    first, *rest = source[prompt.start : prompt.end].splitlines()
    if rest:
        indent = min((_get_indent(line) for line in rest[:-1] if line.strip()), key=len, default=_get_indent(rest[-1]))
        closing = _get_indent(rest[-1])
    else:
        indent = closing = _get_indent(source[source.rfind("\n", 0, prompt.start) + 1 : prompt.start]) + "  "
    opening = first if rest and not decode_string(f"{first}\n{_TRIPLE_QUOTE}") else _TRIPLE_QUOTE
    lines = [opening, *(indent + line if line else "" for line in text.split("\n")), closing + _TRIPLE_QUOTE]
    return ("\r\n" if "\r\n" in source else "\n").join(lines)


def _get_indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def format_diff(baseline: Mapping[str, str], files: Mapping[str, str]) -> str:
    return "\n".join(
        line
        for path, text in files.items()
        for line in unified_diff(
            _split_lines(baseline.get(path, "")), _split_lines(text), f"a/{path}", f"b/{path}", lineterm=""
        )
    )


def _split_lines(text: str) -> list[str]:
    return re.split(r"\r?\n", text.rstrip("\r\n")) if text else []
