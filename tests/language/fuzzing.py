"""A mutation fuzzer. `python -m tests.language.fuzzing SECONDS [SEED]` runs it for that much processor time."""

import random
import re
import sys
import time
from collections import Counter
from functools import cache

from tests.language.checking import VALID_DIRECTORY, check_file, run_at_random
from whip.language.parse.lexer import NUMBER, STRING, WORD, tokenize

_UNUSUAL_TOKENS = [
    *'{}()[]<>,.:|?!@-+*/"#\\\0\ufeff\ud800é\r\n', '"""', "{{", "}}", "->", "=>", "<-", "==", '"{{ x }}"', '""',
    "[]", "{ }", "null", "0", "-1", "1e308", "9223372036854775807", "0.0", "0s", "99999999d",
    "not", "exists", "in", "_", "Some", "None",
]  # fmt: skip


@cache
def load_seed_programs():
    """Return `(file name, tokens)` for each valid program, and for each workflow with its shared declarations."""
    programs = []
    for path in sorted(VALID_DIRECTORY.glob("*.whip")):
        text = path.read_text(encoding="utf-8")
        blocks = re.findall(r"(?ms)^(?:@\w+\s+)*workflow [^\n]*\{\n.*?^\}$", text)
        shared = text
        for block in blocks:
            shared = shared.replace(block, "")
        shared = re.sub(r'(?ms)^test "[^\n]*\{\n.*?^\}$', "", shared)
        standalone = [
            shared + block for block in blocks if check_file(VALID_DIRECTORY, path.name, shared + block).program
        ]
        for source in [*standalone, text]:
            kinds, texts, _ = tokenize(source, 0)
            programs.append((path.name, list(zip(kinds, texts, strict=True))[:-1]))
    return programs


def build_mutant(rng):
    name, tokens = rng.choice(load_seed_programs())
    tokens = list(tokens)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 8])):
        # Prefer later tokens, because the shared declarations come first.
        position = max(rng.randrange(len(tokens)), rng.randrange(len(tokens)))
        _mutate_tokens(tokens, position, rng)
    return name, "".join(text + ("\n" if text in "{}" else " ") for _, text in tokens)


def _mutate_tokens(tokens, position, rng):
    kind, probability = tokens[position][0], rng.random()
    nearby = tokens[max(position - 60, 0) : position + 60]
    if probability < 0.45:  # Substitute a token of the same kind, which often keeps the program valid.
        kinds = (STRING, NUMBER) if kind in (STRING, NUMBER) and probability < 0.1 else (kind,)
        tokens[position] = rng.choice([token for token in nearby if token[0] in kinds])
    elif probability < 0.55:
        tokens[position : position + rng.randrange(2)] = [(WORD, rng.choice(_UNUSUAL_TOKENS))]
    elif probability < 0.6:
        offset = rng.randrange(len(tokens[position][1]) + 1)
        tokens[position] = (
            kind,
            tokens[position][1][:offset] + rng.choice(_UNUSUAL_TOKENS) + tokens[position][1][offset + 1 :],
        )
    elif probability < 0.65:
        tokens[position] = rng.choice(rng.choice(load_seed_programs())[1])
    else:
        source = tokens if probability < 0.95 else rng.choice(load_seed_programs())[1]
        start = position if probability < 0.8 else rng.randrange(len(source))
        fragment = _take_balanced_tokens(source, start, rng)
        if probability < 0.72 and len(fragment) < len(tokens):
            del tokens[position : position + len(fragment)]
        else:
            braces = [index + 1 for index in range(position, len(tokens)) if tokens[index][1] in "{}"]
            insert_index = position if probability < 0.8 or not braces else braces[0]
            tokens[insert_index:insert_index] = fragment


def _take_balanced_tokens(tokens, start, rng):
    """Return a slice of `tokens` from `start` whose brackets are balanced."""
    depth, min_length = 0, rng.choice([1, 2, 3, 4, 6])
    for end in range(start, len(tokens)):
        depth += (tokens[end][1] in "{([") - (tokens[end][1] in "})]")
        if depth < 0 or (depth == 0 and end - start + 1 >= min_length):
            return tokens[start : end + (depth == 0)]
    return tokens[start:]


def check_mutant(seed):
    """Compile and run the mutant for `seed`, and return whether it compiled. Any exception is a bug."""
    name, text = build_mutant(random.Random(seed))
    try:
        result = check_file(VALID_DIRECTORY, name, text)
        for diagnostic in result.diagnostics:
            diagnostic.render().encode()
        assert result.program or result.errors
        for workflow in result.program.workflows.values() if result.program else ():
            for attempt in range(2):
                run_at_random(result.program, workflow, seed + attempt)
    except Exception as error:
        error.add_note(f"seed {seed}, a mutant of {name}")
        raise
    return result.program is not None


def main(seconds, first_seed=0):
    import traceback

    counts, crash_locations, slowest, seed = Counter(), set(), 0.0, first_seed
    while (start_time := time.process_time()) < seconds:
        try:
            counts["accepted and run" if check_mutant(seed) else "refused"] += 1
        except Exception as error:
            counts["crashes"] += 1
            if (location := traceback.extract_tb(error.__traceback__)[-1][:2]) not in crash_locations:
                crash_locations.add(location)
                traceback.print_exception(error, limit=-4)
        slowest, seed = max(slowest, time.process_time() - start_time), seed + 1
    print(f"{seed - first_seed:,} mutants: {dict(counts)}; the slowest took {slowest:.2f} s")
    return bool(crash_locations)


if __name__ == "__main__":
    load_seed_programs()
    sys.exit(main(*map(int, sys.argv[1:])))
