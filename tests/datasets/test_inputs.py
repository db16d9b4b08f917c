import csv
import io
import json
import random

import pytest

from whip.datasets.inputs import normalize_input, read_inputs
from whip.datasets.labels import read_labels
from whip.errors import WhipError
from whip.language.compiler import compile_program


def build_workflow(inputs):
    text = f"""
        workflow Main
        {inputs}
        output result {{ priority "urgent" | "routine"  score int  code string }}
        rule go when started => {{ complete result {{ priority "urgent"  score 1  code "7" }} }}
        gauge right {{ judge via expr result.score == expected.points }}
    """
    return compile_program("main.whip", text, None).get_root(None)


TICKET = "class Ticket { ticket_id string  text string  amount float  vip bool }  input ticket Ticket"
TICKETS = [
    {"ticket": {"ticket_id": "007", "text": 'Café, "down";\nagain', "amount": 1234.5, "vip": True}},
    {"ticket": {"ticket_id": "8", "text": "NA", "amount": 2.0, "vip": False}},
]
HEADER = "ticket_id,text,amount,vip\n"
FIRST, SECOND = '007,"Café, ""down"";\nagain",1234.5,true\n', "8,NA,2,false\n"
CSV = HEADER + FIRST + SECOND
UNKEYED_TICKETS = [ticket["ticket"] for ticket in TICKETS]
LINES = "".join(json.dumps(ticket) + "\n" for ticket in UNKEYED_TICKETS)


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, text):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_content


@pytest.fixture
def read_dataset(write_file):
    return lambda name, text, inputs=TICKET, **options: read_inputs(
        write_file(name, text), build_workflow(inputs), **options
    )


FILE_VARIANTS = {
    "plain.csv": CSV,
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "no-last-newline.csv": CSV.rstrip(),
    "title.csv": "Tickets of March\nExported today, by the desk\n\n" + CSV,
    "empty-rows.csv": HEADER + "\n" + FIRST + ",,,\n" + SECOND + "\n\n",
    "joined.csv": HEADER + FIRST + HEADER + SECOND,
    "joined-with-boms.csv": f"\ufeff{HEADER}{FIRST}\ufeff{HEADER}{SECOND}",
    "header-case.csv": "Ticket ID,TEXT,Amount,VIP\n" + FIRST + SECOND,
    "dotted.csv": "ticket.ticket_id,ticket.text,ticket.amount,ticket.vip\n" + FIRST + SECOND,
    "trailing-commas.csv": "".join(line[:-1] + ",,\n" for line in (HEADER, FIRST, SECOND)),
    "padded.csv": 'ticket_id , text , amount , vip\n007 , "Café, ""down"";\nagain" , 1234.5 , true\n8 , NA , 2 , no\n',
    "grouped.csv": HEADER + FIRST.replace("1234.5,true", '"1,234.50",YES') + SECOND,
    "european.csv": 'ticket_id;text;amount;vip\n007;"Café, ""down"";\nagain";1.234,5;TRUE\n8;NA;2,0;FALSE\n',
    "sep-directive.csv": 'sep=|\nticket_id|text|amount|vip\n007|"Café, ""down"";\nagain"|1234.5|1\n8|NA|2|0\n',
    "tabs.tsv": 'ticket_id\ttext\tamount\tvip\n007\t"Café, ""down"";\nagain"\t1234.5\ttrue\n8\tNA\t2\tfalse\n',
    "no-suffix": CSV,
    "bare.jsonl": LINES,
    "keyed.jsonl": "\n\n".join(map(json.dumps, TICKETS)),
    "wrapped.jsonl": "\n".join(json.dumps({"input": ticket}) for ticket in TICKETS),
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "array.json": json.dumps(UNKEYED_TICKETS, indent=2),
    "array.jsonl": json.dumps(TICKETS),
    "export.json": json.dumps({"count": 2, "data": UNKEYED_TICKETS}, indent=1),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_file_format_variants_give_same_inputs(read_dataset, name):
    dataset = read_dataset(name, FILE_VARIANTS[name])

    assert ([row.input for row in dataset.rows], dataset.notes) == (TICKETS, [])


def format_csv(rows, separator, quoting):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("columns", [["text"], ["id", "text"]])
def test_csv_writer_output_round_trips(read_dataset, separator, columns):
    rng = random.Random(1)
    inputs = f"input t {{ {' '.join(f'{name} string' for name in columns)} }}"
    for _ in range(60):
        cells = ("".join(rng.choices("ab ,;\t|\"\n'é{[", k=rng.randrange(8))) + "z" for _ in range(99))
        rows = [{name: next(cells) for name in columns} for _ in range(rng.randrange(1, 6))]
        name, text = "rows.tsv" if separator == "\t" else "rows.csv", format_csv(rows, separator, csv.QUOTE_MINIMAL)
        multiline_cells = [cell for row in rows for cell in row.values() if "\n" in cell and '"' not in cell]
        if separator == "\t" and any("\t" in cell or len(columns) == 1 for cell in multiline_cells):
            with pytest.raises(WhipError, match="could be separate rows"):
                read_dataset(name, text, inputs)
            text = format_csv(rows, separator, csv.QUOTE_ALL)

        dataset = read_dataset(name, text, inputs)

        assert [row.input["t"] for row in dataset.rows] == rows


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ('id\ttext\n1\tHi\n2\t"Never again\n3\tRefund me\n4\tThe pipe is 12"\n5\tBye\n', "id int  text string"),
        ('text\tid\nHi\t1\n"Never again\t2\nRefund me\t3\nThe pipe is 12"\t4\n', "id int  text string"),
        ('text\nHi\n"Never again\nRefund me\nThe pipe is 12"\n', "text string"),
    ],
)
def test_tsv_whose_stray_quotes_could_join_rows_is_refused(read_dataset, text, fields):
    with pytest.raises(WhipError, match=r"a\.tsv: line 3: a quote .* joins lines 3 to 5"):
        read_dataset("a.tsv", text, f"input t {{ {fields} }}")


def test_unquoted_tsv_keeps_literal_quotes(read_dataset):
    dataset = read_dataset("a.tsv", 'id\ttext\n1\t"Help" she said\n', "input t { id int  text string }")

    assert dataset.rows[0].input == {"t": {"id": 1, "text": '"Help" she said'}}


def test_extra_columns_are_ignored_with_one_note(read_dataset):
    dataset = read_dataset("a.csv", "id,agent,team\n1,a,b\n2,c,d\n", "input t { id int }")

    assert [row.input for row in dataset.rows] == [{"t": {"id": 1}}, {"t": {"id": 2}}]
    assert len(dataset.notes) == 1 and "`agent`, `team`" in dataset.notes[0]


@pytest.mark.parametrize(
    ("type", "cell", "value"),
    [
        ("int", "3.0", 3),
        ("int", "1,200", 1200),
        ("float", "−1e3", -1000),
        ("int?", "N/A", None),
        ("string?", "N/A", "N/A"),
        ("string?", "", None),
        ('"free" | "pro"', " Pro ", "pro"),
        ('"free" | "pro"', "ｐｒｏ.", "pro"),
        ('"café" | "bar"', "cafe\u0301", "café"),
        ("string[]", '["a", "b"]', ["a", "b"]),
        ("time", "2027-01-31 09:00:00 UTC", "2027-01-31T09:00:00Z"),
        ("duration", "1h 30m", "1h30m"),
    ],
)
def test_cell_converts_to_field_type(read_dataset, type, cell, value):
    text = 'id,x\n1,"{}"\n'.format(cell.replace('"', '""'))

    assert read_dataset("a.csv", text, f"input t {{ id int  x {type} }}").rows[0].input["t"]["x"] == value


def test_columns_map_to_multiple_inputs_and_nested_records(read_dataset):
    inputs = "class Home { city string  zip int }  input user { name string  home Home? }  input limit int"
    dataset = read_dataset("a.csv", "user.name,user.home.city,user.home.zip,limit\nA,Oslo,150,1\nB,,,2\n", inputs)

    assert [row.input for row in dataset.rows] == [
        {"user": {"name": "A", "home": {"city": "Oslo", "zip": 150}}, "limit": 1},
        {"user": {"name": "B", "home": None}, "limit": 2},
    ]


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.csv", CSV + "9,x,lots,true\n", 'line 5, column `amount`: expected a number, got "lots"'),
        ("a.csv", CSV + "9,x,,true\n", "line 5, column `amount`: the cell is empty"),
        ("a.csv", CSV + "9,x,1\n", "line 5, column `vip`: missing"),
        ("a.csv", CSV + "9,x,y,1,true\n", "line 5: it has 5 cells and the header 4"),
        ("a.csv", CSV + '9,"x,1,true\n', "line 5: a quote"),
        ("a.csv", "ticket_id;text;amount;vip\n1;x;1.234;true\n", 'line 2, column `amount`: "1.234" could be'),
        ("a.csv", CSV.replace("amount", "amuont"), "has no column `amount`"),
        ("a.csv", CSV.replace("vip", "text"), "line 1: there are 2 columns called `text`"),
        ("a.csv", HEADER, "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.csv", CSV.encode("utf-16"), "is not UTF-8 text"),
        ("a.csv", CSV.encode("cp1252"), "is not UTF-8 text"),
        ("a.jsonl", LINES.replace("2.0", '"two"'), 'line 2, column `amount`: expected a number, got "two"'),
        ("a.jsonl", LINES.replace("2.0", "NaN"), "line 2, column `amount`: expected a number"),
        ("a.jsonl", LINES.replace(', "vip": false', ""), "line 2, column `vip`: missing"),
        ("a.jsonl", LINES + "{'a': 1}\n", "line 3: not valid JSON at column 2"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n' + LINES, "line 1: the key 'text' is given twice"),
        ("a.jsonl", LINES + "[" * 100_000, "line 3: it nests too deeply"),
        ("a.jsonl", LINES + "7\n", "line 3: ticket: expected an object"),
        ("a.json", json.dumps(UNKEYED_TICKETS, indent=1)[:-1], "line 14: the list is not closed"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "bytes",
)
def test_invalid_file_error_names_location_and_cause(read_dataset, name, text, expected_message):
    with pytest.raises(WhipError) as raised:
        read_dataset(name, text)

    assert name in str(raised.value) and expected_message in str(raised.value)


def test_row_errors_are_reported_together_up_to_limit(read_dataset):
    with pytest.raises(WhipError) as raised:
        read_dataset("a.csv", HEADER + "1,x,lots,true\n" * 25)

    assert [line.split(": ")[1][:7] for line in str(raised.value).split("\n")[:2]] == ["line 2,", "line 3,"]
    assert str(raised.value).endswith("and 5 more")


@pytest.mark.parametrize(
    ("inputs", "value", "expected"),
    [
        ("input t { id int }", {"id": 1}, {"t": {"id": 1}}),
        ("input t { id int }", {"t": {"id": 1}}, {"t": {"id": 1}}),
        ("input text { text string }", {"text": "a"}, {"text": {"text": "a"}}),
        ("input text { text string }", {"text": {"text": "a"}}, {"text": {"text": "a"}}),
        ("input n int", 3, {"n": 3}),
        ("", None, {}),
    ],
)
def test_single_input_may_be_keyed_or_unkeyed(inputs, value, expected):
    assert normalize_input(build_workflow(inputs), value) == expected


def test_misspelled_input_field_is_rejected():
    with pytest.raises(WhipError, match="did you mean `text`"):
        normalize_input(build_workflow("input t { id int  text string? }"), {"id": 1, "txt": "a"})


def test_missing_input_error_shows_usage():
    with pytest.raises(WhipError, match=r"""--input '{"id": …, "text": …}'"""):
        normalize_input(build_workflow("input t { id int  text string }"), None)


def test_label_converts_to_compared_field_type(read_dataset):
    text = "id,Priority,Points,code,Critical\n1,URGENT,3,7,yes\n2,,,,\n"

    rows = read_dataset("a.csv", text, "input t { id int }", expect_columns=["priority", "points", "code"]).rows

    assert [(row.expected, row.critical) for row in rows] == [
        ({"priority": "urgent", "points": 3, "code": "7"}, True),
        (None, False),
    ]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,expected.score\n1,3\n"),
        ("a.csv", 'id,expected\n1,"{""score"": 3}"\n'),
        ("a.jsonl", '{"input": {"id": 1}, "expected": {"score": 3}}'),
        ("a.jsonl", '{"id": 1, "expected": {"score": "3"}}'),
    ],
)
def test_expected_column_is_detected_without_option(read_dataset, name, text):
    dataset = read_dataset(name, text, "input t { id int }")

    assert ([row.expected for row in dataset.rows], dataset.notes) == ([{"score": 3}], [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id,priority,points,critical\n007,urgent,3,true\n8,routine,4,\n"),
        ("a.csv", "\ufeffLabels\r\n\r\nID;Priority;Points;CRITICAL\r\n007 ;Urgent;3;x\r\n8;routine;4;\r\n8;routine;4;"),
        (
            "a.jsonl",
            '{"id": "007", "priority": "urgent", "points": 3, "critical": true}\n'
            '{"id": 8.0, "priority": "ROUTINE", "points": "4"}',
        ),
    ],
)
def test_labels_are_read_by_key(write_file, name, text):
    labels = read_labels(write_file(name, text), "id", build_workflow(""))

    assert [(label.key, label.expected, label.critical) for label in labels] == [
        ("007", {"priority": "urgent", "points": 3}, True),
        ("8", {"priority": "routine", "points": 4}, None),
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("id,priority\n1,urgent\n1,routine\n", "line 3, column `id`: its labels for '1' conflict with those on line 2"),
        ("id,priority\n,urgent\n", "line 2, column `id`: the row has no key"),
        ("id,points\n1,many\n", "line 2, column `points`: expected an int"),
        ("id,critical\n1,perhaps\n", "line 2, column `critical`: expected true or false"),
        ("ticket,priority\n1,urgent\n", "has no column `id`"),
        ("id\n1\n", "has no column of labels"),
    ],
)
def test_invalid_label_error_names_location_and_cause(write_file, text, expected_message):
    with pytest.raises(WhipError) as raised:
        read_labels(write_file("labels.csv", text), "id", build_workflow(""))

    assert expected_message in str(raised.value)
