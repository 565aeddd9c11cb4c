import codecs
import csv
import io
import re
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.ingest.numbers import parse_number
from pipeline.ingest.table import read_table
from pipeline.ingest.text import read_json, read_lines, read_text, read_toml
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_DOCUMENT_BYTES, MAX_LOG_BYTES, MAX_TABLE_ROWS

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
STYLES = {"plain": ("", "."), "english": (",", "."), "german": (".", ","), "french": ("\xa0", ",")}


def written(number, style):
    group, point = STYLES[style]
    return f"{number:,}".translate({ord(","): group, ord("."): point})


def rows_of(path, text):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return [(row.text("name"), row.number("time_us")) for row in read_table(path, ("name", "time_us"))]


@seeded
@given(
    rows=st.lists(
        st.tuples(st.from_regex(r'[a-zé层]([a-z ,;"层]{0,5}[a-z])?', fullmatch=True), st.integers(0, 10**11)),
        max_size=6,
    ),
    delimiter=st.sampled_from(",;\t"),
    style=st.sampled_from(list(STYLES)),
    encoding=st.sampled_from(ENCODINGS),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["Times, by name"], []], [["sep=;"]]]),
    header=st.sampled_from([("name", "time_us"), ("Name ", " Time (µs)"), ("NAME", "time-us")]),
    step=st.sampled_from([1, -1]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_reads_the_same_however_it_is_saved(
    tmp_path_factory, rows, delimiter, style, encoding, newline, title, header, step, quoting
):
    expected = [(name, thousandths / 1000) for name, thousandths in rows] + [("last", 0.5)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([*title, [*header, "extra"][::step], ["", "", ""]])
    writer.writerows([name, written(time_us, style), "x"][::step] for name, time_us in expected)
    assert rows_of(tmp_path_factory.getbasetemp() / "table.csv", text.getvalue().encode(encoding)) == expected


@seeded
@given(
    st.lists(st.sampled_from([b",", b";", b'"', b"\n", b"\r", b"\0", b"\xff", b"1", b".", b"e", b"-", b"a"]))
)
def test_any_bytes_give_finite_numbers_or_a_message(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "noise.csv"
    try:
        rows = rows_of(path, b"name,time_us\n" + b"".join(pieces))
    except InputError as error:
        assert str(path) in str(error)
    else:
        assert rows and all(0 <= time_us < float("inf") for _, time_us in rows)


@pytest.mark.parametrize("text", ["1,2,3", "1.2.3", "12 34", "1_000", "0x10", "nan", "inf", "", "1,23.5"])
def test_what_is_no_number(text):
    assert parse_number(text) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name;time_us\na;1,234\n", "line 2, column time_us: 1,234 could be 1234 or 1.234"),
        ("name,time_us\n\na,1,5\n", "line 3: 3 cells under 2 columns"),
        ("name,time_us\na,-1\n", "-1 is negative"),
        ("name,time_us\na,NaN\n", "not a finite number"),
        ("name,time_us\na,1e300\n", "too large"),
        ("name,time_us\na\n", "the cell is empty"),
        ("name,tme_us\na,1\n", "missing column time_us. Did you mean tme_us"),
        ("name,time_us,Time us\na,1,2\n", "comes twice"),
        ("name,time_us\n", "no rows"),
        ("\n", "is empty"),
        ("name,time_us\n层,1\n".encode("gbk"), "line 2, column name: the text is not UTF-8"),
        (b"PK\x03\x04rest", "workbook"),
    ],
)
def test_a_bad_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path / "bad.csv", text)


def test_unused_columns_may_be_in_any_encoding_and_appended_files_repeat_the_header(tmp_path):
    once = "name,time_us,note\na,1,备注\n".encode("gbk")
    assert rows_of(tmp_path / "twice.csv", once + codecs.BOM_UTF8 + once) == [("a", 1), ("a", 1)]


def test_the_row_limit_is_exact(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text("name\n" + "a\n" * MAX_TABLE_ROWS)
    assert next(iter(read_table(path, ["name"]))).line == 2
    with path.open("a") as file:
        file.write("a")
    with pytest.raises(InputError, match="5,000,000"):
        read_table(path, ["name"])


@pytest.mark.parametrize(
    ("read", "limit"),
    [
        (read_json, MAX_DOCUMENT_BYTES),
        (read_toml, MAX_DOCUMENT_BYTES),
        (lambda p: next(read_lines(p)), MAX_LOG_BYTES),
    ],
)
def test_a_file_past_its_limit_is_refused_unread(tmp_path, read, limit):
    with (tmp_path / "big").open("wb") as file:
        file.truncate(limit + 1)
    with pytest.raises(InputError, match=f"limit is {limit:,} bytes"):
        read(tmp_path / "big")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "a").write_bytes("the cafe\u0301 层\r\n\x1b[31mred\x1b[0m\r".encode(encoding))
    assert read_text(tmp_path / "a").startswith("the café 层\n")
    assert list(read_lines(tmp_path / "a"))[1] == (2, "red")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1,\n}', "line [12]"),
        ('{"a": {"b": 1}', "cut short"),
        ("[1]", "one JSON object"),
        ("[" * 10**5, "nests"),
    ],
)
def test_bad_json(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=message):
        read_json(tmp_path / "a.json")


@seeded
@given(
    nanoseconds=st.integers(1, 10**13),
    unit=st.sampled_from([("Time (ms)", 6), ("time_s", 9), ("time [seconds]", 9), ("TIME-NS", 0)]),
)
def test_a_column_in_another_unit_gives_exactly_the_same_number(tmp_path_factory, nanoseconds, unit):
    header, places = unit
    text = f"name,{header}\na,{Decimal(nanoseconds).scaleb(-places):f}\n"
    assert rows_of(tmp_path_factory.getbasetemp() / "units.csv", text) == [("a", nanoseconds / 1000)]


def test_units_of_size_and_of_rate_and_names_that_only_look_like_them(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("n,a_mib,b (GB),c_gbps,d_per_ms,step_time_min,e_ms,e_s\n1,1.5,2,400,1,1,x,3\n")
    (row,) = table = read_table(path, ("n",))
    assert [row.number(name) for name in ("a_bytes", "b_bytes", "c_gb_per_s", "e_s")] == [1572864, 2e9, 50, 3]
    assert not row.has("d_per_s") and not row.has("step_time_s")
    notices = "\n".join(table.unused_notices(("n", "a_bytes", "b_bytes", "c_gb_per_s", "e_s", "step_time_s")))
    assert re.findall(r"column (\w+)", notices) == ["d_per_ms", "step_time_min", "e_ms", "b_gb"]
    assert "step_time_s are in s." in notices and "name it b_gib" in notices
    with pytest.raises(InputError, match="column e_ms"):
        row.number("e_us")


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ('n,t\n"4,096",1\n', 4096),
        ('n,t\n"4,000",1\n', 4000),
        ("n;t\n4,096;1\n", 4096),
        ("n;t\n4.096;1\n", 4096),
        ("n;t\n4,000;0,5\n", 4),
        ("n;t\n4.096;0.5\n", "not a whole number"),
        ("n;t\n4,000;1\n", "could be 4000 or 4.000"),
    ],
)
def test_a_count_with_a_thousands_mark(tmp_path, text, count):
    (tmp_path / "a.csv").write_text(text)
    (row,) = read_table(tmp_path / "a.csv", ("n", "t"))
    if isinstance(count, int):
        assert row.integer("n") == count
    else:
        with pytest.raises(InputError, match=count):
            row.integer("n")


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("rows", [1, 3000])
def test_a_table_that_ends_inside_a_number_gets_a_notice(tmp_path, encoding, rows):
    for end, notices in (("34\r\n", 0), ("3", 1)):
        (tmp_path / "a.csv").write_bytes(("n,t" + "\n层,12" * rows + end).encode(encoding))
        assert len(read_table(tmp_path / "a.csv", ("n", "t")).unused_notices(("n", "t"))) == notices


def test_a_last_row_of_totals_is_no_data(tmp_path):
    (tmp_path / "a.csv").write_text("name,t\ntotal,1\nb,2\nTotal,3\n,\n")
    table = read_table(tmp_path / "a.csv", ("name", "t"))
    assert [row.number("t") for row in table] == [1, 2]
    assert "line 4: the row of totals" in table.unused_notices(("name", "t"))[0]
