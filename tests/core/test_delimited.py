import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench import WorkbenchError
from workbench.core import text_files
from workbench.core.delimited import read_delimited


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.txt"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_delimited(path, known_names={"src", "dst"}, **options)

    return read


@given(
    rows=st.lists(st.lists(st.integers(0, 2**62), min_size=3, max_size=3), min_size=1, max_size=6),
    delimiter=st.sampled_from([",", ";", "\t", " ", "   ", ", ", "|"]),
    header=st.sampled_from([None, ["src", "dst", "time"], ["A", "B", "C"]]),
    preamble=st.sampled_from([[], ["Votes"], ["# made by hand, in 2020", "% and; more"], ["Edge list", ""]]),
    quote=st.sampled_from(["", '"']),
    gap=st.sampled_from([[], [""], ["# a note"]]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    packed=st.booleans(),
)
def test_every_saved_form_reads_alike(
    read, rows, delimiter, header, preamble, quote, gap, newline, encoding, packed
):
    lines = [delimiter.join(f"{quote}{v}{quote}" for v in row) for row in ([header] if header else []) + rows]
    content = newline.join([*preamble, *lines[:2], *gap, *lines[2:]]).encode(encoding)
    table = read(gzip.compress(content) if packed else content)
    assert table.frame.to_numpy().tolist() == rows
    assert table.names == header


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('src,dst\n"Doe, J",NA\nnull,"a ""b"""\n', [["Doe, J", "NA"], ["null", 'a "b"']]),
        ("ann bob\nbob cy\n", [["ann", "bob"], ["bob", "cy"]]),
        (
            "New York;Los Angeles\nLos Angeles;San Jose\n",
            [["New York", "Los Angeles"], ["Los Angeles", "San Jose"]],
        ),
        ("src,dst\n#ml,#ai\n# a note\n#ai,cats\n", [["#ml", "#ai"], ["#ai", "cats"]]),
        ("007,1\n7,2\n", [["007", 1], ["7", 2]]),
        (f"{2**70},1\n{2**70 + 1},2\n", [[str(2**70), 1], [str(2**70 + 1), 2]]),
        ("# Nodes: 3 Edges: 2\n# From\tTo\n1\t2\n2\t3\n", [[1, 2], [2, 3]]),
        ("Title,,\n,,\na,b,\n1,2,\n,,\n3,4,\n", [[1, 2], [3, 4]]),
        ("sep=;\nsrc;dst\n1;2\nsrc;dst\n3;4\n", [[1, 2], [3, 4]]),
        ("src;dst\nJosé;Zoë\n".encode("cp1252"), [["José", "Zoë"]]),
        ("src,dst\n", []),
    ],
)
def test_awkward_files(read, content, rows):
    assert read(content).frame.astype(object).to_numpy().tolist() == rows


def test_decimal_commas(read):
    assert read("1;2;0,5\n2;3;1,250\n").numbers(2).tolist() == [0.5, 1.25]
    with pytest.raises(WorkbenchError, match="line 1: the comma in '1,250' may mark"):
        read("1;2;1,250\n2;3;7\n").numbers(2)


def test_a_possible_header_is_never_guessed(read):
    content = "user,friend\nann,bob\n"
    with pytest.raises(WorkbenchError, match=r"line 1: .*header=True"):
        read(content)
    assert [len(read(content, header=header).frame) for header in (True, False)] == [1, 2]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no rows"),
        ("1\n2\n", "no rows"),
        ("1,2\n\n3,4,5\n6,7\n", "line 3: 3 fields"),
        ("1,2,3\n4,5\n6,7\n", "line 1: 3 fields"),
        ("1,2\n3\n6,7\n", "line 2: column 2 holds ''"),
        ("1,oops\n3,4\n6,7\n", "line 1: column 2 holds 'oops'"),
        ('1,2\n3,"4\n5,6\n', "line 2: a quotation mark"),
        (gzip.compress(b"1,2\n" * 999)[:-12], "Cannot read"),
        (b"\x00\x00\x01\x02\x00\x00", "not a text file"),
        (b"PK\x03\x04....", "spreadsheet"),
    ],
)
def test_errors_name_the_file_and_line(read, content, cause):
    with pytest.raises(WorkbenchError, match=cause) as raised:
        read(content).numbers(1)
    assert "table.txt" in str(raised.value)


def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 1000)
    with pytest.raises(WorkbenchError, match="the limit"):
        read(gzip.compress(b"1,2\n" * 999))
