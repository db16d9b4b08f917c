"""`whip pin`, `label`, `edit`, `pins` and `unpin`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from whip.cli.options import (
    COUNT,
    FILE,
    JSON,
    add_cap_and_dry_run_options,
    add_search_options,
    create_completer,
    create_concurrency_option,
    json_option,
    model_option,
    open_project,
    program_option,
    root_option,
)
from whip.cli.output import (
    print_json_lines,
    print_lines,
    print_note,
    print_result,
    print_stderr,
    print_warning,
    show_progress,
)
from whip.cli.redaction import add_personal_data_options, resolve_personal_data_options
from whip.report.terminal import pins as formatter
from whip.report.terminal.formatting import format_count, format_list

if TYPE_CHECKING:
    from whip.pins.builder import Corpus

_SEARCH_OPTIONS = ("contains", "where", "failing")
_SHARED_OPTIONS = ("name", "occurrence", "critical", "tags", "personal_data")
# The options that each form of `pin` accepts, by their API parameter names.
_SINGLE_RUN_OPTIONS = (*_SHARED_OPTIONS, "expected", "sealed", "force")
_MULTI_RUN_OPTIONS = (*_SHARED_OPTIONS, "expected", "seal", "sample", *_SEARCH_OPTIONS, "since", "workflow")
_DATASET_OPTIONS = (
    *(*_SHARED_OPTIONS, "file", "seal", "sample", "expect_columns", "program", "root", "model"),
    *("concurrency", "max_calls", "max_spend", "dry_run"),
)


def _complete_target(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    arguments = ctx.params.get("target") or ()
    if arguments and arguments[-1] == "at":
        return create_completer("marks")(ctx, param, prefix)
    return ["at"] * "at".startswith(prefix) + ([] if arguments else create_completer("runs")(ctx, param, prefix))


@click.command()
@click.argument("target", nargs=-1, metavar="[RUN] [at MARK]", shell_complete=_complete_target)
@click.option("--as", "name", required=True, metavar="NAME", help="The pin's name; for many, their names' prefix.")
@click.option("--expect", "expected", type=JSON, help="What judges see as `expected`.")
@click.option("--critical", is_flag=True, help="A gate blocks if this pin fails, whatever the total.")
@click.option("--tag", "tags", multiple=True, metavar="T", shell_complete=create_completer("tags"), help="Repeatable.")
@click.option("--occurrence", type=COUNT, metavar="N", help="If the mark was reached more than once, the Nth time.")
@click.option("--sealed", is_flag=True, help="Keep RUN's pin out of `suppose --all`, for `settle --sealed`.")
@click.option("--force", is_flag=True, help="Replace another pin of this name.")
@click.option("--all", "select_all", is_flag=True, help="Pin every run.")
@click.option("--sample", type=COUNT, metavar="N", help="Pin N runs or rows, chosen without regard to their outcome.")
@add_search_options
@click.option("--since", metavar="AGE", help="Only runs started since: 7d, or 2027-01-31.")
@click.option("--workflow", metavar="NAME", help="Only this workflow's runs.")
@click.option("--seal", type=float, default=0.0, metavar="SHARE", help="Seal this fraction of them, such as 0.5.")
@click.option("--from", "file", type=FILE, metavar="FILE", help="Rehearse each row of a data set, and pin it.")
@click.option("--expect-column", "expect_columns", multiple=True, metavar="C", help="A column of labels. Repeatable.")
@add_personal_data_options
@program_option
@root_option
@model_option
@create_concurrency_option(16)
@add_cap_and_dry_run_options
@json_option
def pin(target: tuple[str, ...], select_all: bool, as_json: bool, **options: Any) -> int:
    """Keep runs as test cases, in pins/NAME.json. With `at MARK`, all before the mark is frozen; else the input.

    Give one RUN (an id, a unique prefix of one, or `last`); or --all, --sample or a filter for many; or --from for
    the rows of a data set, whose outward effects are held. For many, the same command again adds only what is new.

    \b
    Example:
      whip pin last at assessed --as login-case --expect '{"priority": "urgent"}'
      whip pin at assessed --sample 200 --since 7d --seal 0.5 --as week
      whip pin at assessed --from tickets.csv --expect-column priority --as tickets
    """
    run, mark = _parse_target(target)
    resolve_personal_data_options(options)
    if select_all and (run or options["file"] or options["sample"]):
        raise click.UsageError(
            f"--all does not go with {'a RUN' if run else '--from' if options['file'] else '--sample'}"
        )
    if run is not None:
        arguments = _select_options(_SINGLE_RUN_OPTIONS, options, "a RUN")
        pinned = open_project().pin(run, at=mark, **arguments)
        print_result(as_json, pinned, formatter.format_pinned(pinned))
        for warning in pinned.warnings:
            print_warning(warning)
        return 0
    with show_progress("pinning") as progress:
        if options["file"]:
            arguments = _select_options(_DATASET_OPTIONS, options, "--from")
            corpus = open_project().pin_from(at=mark, progress=progress, **arguments)
        elif select_all or options["sample"] or any(options[name] for name in _SEARCH_OPTIONS):
            arguments = _select_options(_MULTI_RUN_OPTIONS, options, "--all, --sample or a filter")
            corpus = open_project().pin_runs(at=mark, progress=progress, **arguments)
        else:
            raise click.UsageError(
                "nothing to pin: pass a RUN, --all, --sample, --contains, --where, --failing or --from"
            )
    if options["dry_run"]:
        estimate = {"dry_run": True, "rows": corpus.rehearsals, "already": corpus.already, "calls": corpus.model_calls}
        print_result(as_json, estimate, formatter.format_pin_estimate(corpus))
    else:
        print_result(as_json, corpus.pins, formatter.format_corpus(corpus, options["name"], mark))
    return _report_warnings(corpus)


def _parse_target(target: tuple[str, ...]) -> tuple[str | None, str | None]:
    match target:
        case ():
            return None, None
        case ("at", mark):
            return None, mark
        case (run, "at", mark):
            return run, mark
        case (run,) if run != "at":
            return run, None
    raise click.UsageError(f"expected `RUN`, `RUN at MARK` or `at MARK`, not `{' '.join(target)}`")


def _select_options(names: tuple[str, ...], options: dict[str, Any], form: str) -> dict[str, Any]:
    """Return the `options` listed in `names`. Raise a usage error if another one was passed, as `form` ignores it."""
    ctx = click.get_current_context()
    for param in ctx.command.params:
        name = param.name or ""
        if name in options and name not in names and ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{param.opts[0]} does not go with {form}")
    return {name: options[name] for name in names}


def _report_warnings(corpus: Corpus) -> int:
    """Print the notes and warnings of `corpus`, and return the exit code."""
    for text in corpus.notes:
        print_note(text)
    for text in corpus.warnings:
        print_warning(text)
    if not corpus.unpinned:
        return 0
    print_warning(formatter.format_unpinned(corpus.unpinned))
    return 4 if any(row.status == "error" for row in corpus.unpinned) else 3


@click.command()
@click.argument("file", type=FILE, required=False)
@click.option("--key", metavar="FIELD", help="FILE's column, and the input's field or `run`, to match on.")
@click.option("--run", metavar="RUN", shell_complete=create_completer("runs"), help="Label this run, without a FILE.")
@click.option("--expect", "expected", type=JSON, help="The label of --run.")
@program_option
@json_option
def label(
    file: Path | None, key: str | None, run: str | None, expected: Any, program: Path | None, as_json: bool
) -> None:
    """Give pins and live runs their expected values, from the other columns of the row that has their key.

    FILE is JSON Lines, a JSON array, CSV, TSV, .xlsx or Parquet. Rows that match nothing are reported. If two rows
    for one key disagree, nothing is changed.

    \b
    Example:
      whip label outcomes.csv --key id
      whip label review.csv --key run
      whip label --run last --expect '{"team": "billing"}'
    """
    if file and key and run is None and expected is None:
        result = open_project().label(file, key=key, program=program)
    elif run and expected is not None and not (file or key or program):
        result = open_project().label_run(run, expected)
    else:
        raise click.UsageError("pass either FILE and --key, or --run and --expect")
    unmatched = [{"line": line, "key": value} for line, value in result.unmatched]
    source = f" from {result.rows - len(unmatched):,} of {format_count(result.rows, 'row')}" if file else ""
    summary = {"rows": result.rows, "pins": result.pins, "runs": result.runs, "unmatched": unmatched}
    print_result(
        as_json,
        summary,
        f"labelled {format_count(result.pins, 'pin')} and {format_count(result.runs, 'live run')}{source}",
    )
    if unmatched and key:
        print_warning(formatter.format_unmatched(result.unmatched, key))


@click.command()
@click.argument("name", shell_complete=create_completer("pins"))
@click.option("--expect", "expected", type=JSON, help="The new expected value; `null` removes it.")
@click.option("--tag", "tags", multiple=True, metavar="T", help="Replaces all its tags. Repeatable.")
@click.option("--no-tags", is_flag=True, help="Remove all its tags.")
@click.option("--critical/--not-critical", default=None, help="Whether a gate blocks if this pin fails.")
@json_option
def edit(name: str, expected: Any, tags: tuple[str, ...], no_tags: bool, critical: bool | None, as_json: bool) -> None:
    """Change the expected value, the tags or the critical flag of the pin NAME, and keep the others.

    \b
    Example:
      whip edit login-case --expect '{"priority": "urgent"}' --tag login --critical
    """
    has_expected = click.get_current_context().get_parameter_source("expected") is ParameterSource.COMMANDLINE
    if tags and no_tags:
        raise click.UsageError("--tag does not go with --no-tags")
    if not (has_expected or tags or no_tags or critical is not None):
        raise click.UsageError("nothing to change: pass --expect, --tag, --no-tags, --critical or --not-critical")
    label = {"expected": expected} if has_expected else {}
    pinned = open_project().edit_pin(name, tags=tags if tags or no_tags else None, critical=critical, **label)
    print_result(as_json, pinned, formatter.format_pins([pinned]))


@click.command()
@click.option("--tag", metavar="T", shell_complete=create_completer("tags"), help="Only those with this tag.")
@json_option
def pins(tag: str | None, as_json: bool) -> None:
    """List the pins.

    \b
    Example:
      whip pins --tag billing
    """
    summaries = open_project().pins(tag=tag)
    if as_json:
        print_json_lines(summaries)
    elif summaries:
        print_lines(formatter.format_pins(summaries))
    else:
        print_stderr(
            f"no pin has the tag `{tag}`" if tag else "there are no pins yet: `whip pin last --as NAME` makes one"
        )


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...", shell_complete=create_completer("pins"))
@click.option("--tag", metavar="T", shell_complete=create_completer("tags"), help="Every pin with this tag.")
@click.option("--reason", metavar="TEXT", help="Why they do not belong in the sample. Their failures stop counting.")
@json_option
def unpin(names: tuple[str, ...], tag: str | None, reason: str | None, as_json: bool) -> None:
    """Remove pins. One that has failed counts against every version, unless --reason is given now or later.

    \b
    Example:
      whip unpin login-case --reason "login moved to another workflow"
    """
    if not names and tag is None:
        raise click.UsageError("name the pins to remove, or give --tag")
    removed = open_project().unpin(names, tag=tag, reason=reason)
    print_result(
        as_json, [{"scenario": name} for name in removed], f"unpinned {format_list(f'`{name}`' for name in removed)}"
    )
