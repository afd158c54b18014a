"""Edge lists through both of their readers: every row comes back, or the error says why not."""

import csv
import io
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from workbench import WorkbenchError, gnn, motifs
from workbench.core import text_files


@pytest.fixture
def saved(tmp_path):
    def save(content, name="edges.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def gnn_edges(path, **options):
    graph = gnn.load_graph(path, **options)
    ids = graph.node_ids if isinstance(graph.node_ids, list) else graph.node_ids.tolist()
    weights = [] if graph.edge_weight is None else [graph.edge_weight.tolist()]
    return list(zip(*([ids[i] for i in end] for end in graph.edge_index.tolist()), *weights, strict=True))


def motif_edges(path, **options):
    return list(motifs.load_graph(path, **options).to_frame().itertuples(index=False, name=None))


PATH = [(5, 6), (6, 7)]


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        # Nodes that are named like columns
        ("s,u,10\nu,v,1\nv,s,4\n", [("s", "u", 10), ("u", "v", 1), ("v", "s", 4)]),
        ("u,v,1\nw,x,2\n", [("u", "v", 1), ("w", "x", 2)]),
        ("u,v,w\nu,v,1\nv,w,2\n", [("u", "v", 1), ("v", "w", 2)]),
        ("source,target\nstart,end\nstart,a\n", [("start", "end"), ("start", "a")]),
        ("source,target\nsource,a\na,sink\n", [("source", "a"), ("a", "sink")]),
        ("a,b\nb,c\nfrom,to\nc,a\n", [("a", "b"), ("b", "c"), ("from", "to"), ("c", "a")]),
        ("source,target\n#,the\n%,of\n", [("#", "the"), ("%", "of")]),
        ("source,target\na,b\n\ufeffsource,target\nb,c\n", [("a", "b"), ("b", "c")]),
        # Row numbers
        ('"from" "to"\n"1" 5 6\n"2" 6 7\n', PATH),
        ('"V1" "V2"\n"9" 5 6\n"4" 6 7\n', PATH),
        ('"to"\t"from"\n"e1"\t6\t5\n"e2"\t7\t6\n', PATH),
        ("from to\n1 5 6\n2 6 7\n", PATH),
        ('"","V1","V2","V3"\n"1",5,6,0.5\n"2",6,7,2\n', [(5, 6, 0.5), (6, 7, 2)]),
        (",0,1\n0,5,6\n1,6,7\n", PATH),
        (",Unnamed: 0,a,b\n0,3,5,6\n1,8,6,7\n", PATH),
        ("   a  b\n0  5  6\n1  6  7\n", PATH),
        ("No.;a;b\n1;5;6\n2;6;7\n", PATH),
        ("#\tsource\ttarget\n1\t5\t6\n2\t6\t7\n", PATH),
        (",5,6\n,6,7\n", PATH),
        # What only looks like them
        ("source,target\n1,2,0.5\n2,3,1\n", [(1, 2), (2, 3)]),
        ("Edge list\n1 2 5\n2 3 6\n", [(1, 2, 5), (2, 3, 6)]),
        ("id,friend\n1,2\n2,3\n", [(1, 2), (2, 3)]),
        # Names come before positions
        ("target,who\n6,5\n7,6\n", PATH),
        ("recipient,sender\n6,5\n7,6\n", PATH),
        ("weight,who,source\n1,6,5\n", [(5, 6, 1)]),
        ("source,target,start,end\n5,6,0,1\n6,7,1,2\n", PATH),
        ("v,w\n5,6\n6,7\n", PATH),
        ("# target source\n# made in 2020\n6\t5\n7\t6\n", PATH),
        ("target,who\n# a note\n6,5\n7,6\n", PATH),
        ("source,target,0\nann,bob,3\n", [("ann", "bob")]),
        # Ids and numbers
        ("1e+05 2\n100001 2\n", [(100_000, 2), (100_001, 2)]),
        ("1, 2, 3\n2, 3, 4\n", [(1, 2, 3), (2, 3, 4)]),
        ("Edge list\n\n5; 6; 2\n", [(5, 6, 2)]),
        ("710d1d,1990aa\n814461,3fcf02\n", [("710d1d", "1990aa"), ("814461", "3fcf02")]),
        ("(0, 0)\t(0, 1)\n(0, 1)\t(1, 1)\n", [("(0, 0)", "(0, 1)"), ("(0, 1)", "(1, 1)")]),
        (
            "[[Rome]],[[Italy]]\n[[Italy]],[[Europe]]\n",
            [("[[Rome]]", "[[Italy]]"), ("[[Italy]]", "[[Europe]]")],
        ),
        ("4.5,7.2;4.6,8\n4.6,8;4.5,7.2\n", [("4.5,7.2", "4.6,8"), ("4.6,8", "4.5,7.2")]),
        ("a,b;c,1\na,b;c,2\n", [("a", "b;c", 1), ("a", "b;c", 2)]),
        ("from\tto\nDoe, J\tRoe, K\n", [("Doe, J", "Roe, K")]),
        ("source target\na b;c\n", [("a", "b;c")]),
        ("Zo\u00eb,a\na,Zoe\u0308\n", [("Zo\u00eb", "a"), ("a", "Zo\u00eb")]),
        ("5.0,6\n6.0,7\n", PATH),
        ("1e5,ab\nab,10e4\n", [("1e5", "ab"), ("ab", "10e4")]),
        ("ann bob 0,5\nbob cy 1,5\n", [("ann", "bob", 0.5), ("bob", "cy", 1.5)]),
        ("555 01,555 02\n555 02,555 01\n", [("555 01", "555 02"), ("555 02", "555 01")]),
        ("5;6;1.234,5\n6;7;2\n", [(5, 6, 1234.5), (6, 7, 2)]),
        ('5,6,"1,234.5"\n6,7,2\n', [(5, 6, 1234.5), (6, 7, 2)]),
        ("Exported:,2024-01-31\n\n5,6\n6,7\n", PATH),
        # Delimiters inside ids
        ("TP53|71,DB1|41\nTP53|71,DB2|12\n", [("TP53|71", "DB1|41"), ("TP53|71", "DB2|12")]),
        ("Doe, J|Roe, K|3\nLee, A|Wu, X|4\n", [("Doe, J", "Roe, K", 3), ("Lee, A", "Wu, X", 4)]),
        ('"Doe, J" "Roe, K"\n"Roe, K" "Wu, X"\n', [("Doe, J", "Roe, K"), ("Roe, K", "Wu, X")]),
        ('"";"a";"b";"weight"\n"1";"p|1|x";"p|2|x";0,5\n', [("p|1|x", "p|2|x", 0.5)]),
        ("% asym\n5 6\t1\n6 7\t2\n", [(5, 6, 1), (6, 7, 2)]),
        ("555 12\t555 34\n555 56\t555 12\n", [("555 12", "555 34"), ("555 56", "555 12")]),
        ('"from"\t"to"\n"1"\t"The \\"Rock\\""\t"Ann"\n', [('The "Rock"', "Ann")]),
        ('from,to\n"C:\\a\\","C:\\b\\"\n', [("C:\\a\\", "C:\\b\\")]),
        ("source,target\n+1,1\n+2,2\n", [("+1", "1"), ("+2", "2")]),
        ("5,6,+1\n6,7,-1\n", [(5, 6, 1), (6, 7, -1)]),
        # Names that are known in part, or belong together
        ("target_gene,source_gene\n6,5\n7,6\n", PATH),
        (":END_ID(P),:START_ID(P)\n6,5\n7,6\n", PATH),
        ("# weight a b\n2 5 6\n3 6 7\n", [(5, 6, 2), (6, 7, 3)]),
        ("# sorted by source\n5 6 2\n6 7 3\n", [(5, 6, 2), (6, 7, 3)]),
        ("origin,dest,source\n5,6,bts\n6,7,bts\n", PATH),
        ("source,origin,target\n5,bts,6\n6,bts,7\n", PATH),
        ("u,v,source\n5,6,osm\n6,7,survey\n", PATH),
        ("from,to,source\n5,6,osm\n6,7,survey\n", PATH),
        ("source_name,target_name,source_id\na,b,1\n", [("a", "b")]),
        (",a,b\n0,5,6\n1,6,7\n0,7,5\n", [*PATH, (7, 5)]),
        # Rows that look like comments, and what is drawn around a table
        ("source,target,weight\n% fat,bmi,5\nbmi,age,2\n", [("% fat", "bmi", 5), ("bmi", "age", 2)]),
        ('source,target\n"# of users",b\nb,c\n', [("# of users", "b"), ("b", "c")]),
        ("source,target\n# of users,b\nb,# of users\n", [("# of users", "b"), ("b", "# of users")]),
        ("5 6\n#3 4\n6 7\n", PATH),
        ("#3,#4\n#4,#5\n", [("#3", "#4"), ("#4", "#5")]),
        ("who  whom\n---  ----\nann  bob\n", [("ann", "bob")]),
        ("| source | target |\n|:---|---:|\n| 5 | 6 |\n| 6 | 7 |\n", PATH),
        (" source | target \n--------+--------\n      5 |      6\n      6 |      7\n(2 rows)\n\n", PATH),
        (
            "+---+---+\n| a | b |\n+---+---+\n| 5 | 6 |\n| 6 | 7 |\n+---+---+\n2 rows in set (0.00 sec)\n",
            PATH,
        ),
        ("Edge list\n---------\n5 6\n6 7\n", PATH),
        # NetworkX's default
        ("5 6 {'weight': np.float64(0.5)}\n", [(5, 6, 0.5)]),
        ("5 6 {}\n6 7 {}\n", PATH),
        ("5 6 {'weight': 0.5}\n6 7 {'weight': 2}\n", [(5, 6, 0.5), (6, 7, 2)]),
    ],
)
def test_the_right_edges(saved, text, edges):
    assert gnn_edges(saved(text)) == edges


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("u,v\nv,w\nw,x\n", "line 1: .* header or data"),
        ("a,b\nc,d\n1,2\n2,3\n3,4\n", "header or data"),
        ("a b\nc d\ne f\n1 2\n2 3\n3 4\n4 5\n", "line 1: .* header or data"),
        ("source,target,weight\nu,v,heavy\nann,bob,1\nbob,cy,2\n", "line 2: column 3"),
        ("v,end\nt,w\n", "line 1: .* header or data"),
        ("payer,payee\nto,source\na,to\n", "line 1: .* header or data"),
        ("ann,bob,\ncy,dan,\neve,fay,3\nfay,gus,4\ngus,eve,5\n", "line 1: column 3"),
        ("from,to\n9,5,6\n4,6,7\n", "line 1: one name fewer"),
        ('a,b\nb,"c\nc,d\nd,"e\ne,a\n', "line 2: a quotation mark"),
        ("source,weight\n1,2\n", "which are the source and the target"),
        ("1.1,1.10\n1.10,1.2\n", "line 1: '1.1' .* text_ids=True"),
        ("1.0,2\n1.00,3\n", "line 1: '1.0' .* text_ids=True"),
        ("1.23457E+11,2\n1.23457E+11,3\n", "line 1: .* rounded"),
        ("1.23E+11,2\n1.23E+11,3\n", "line 1: .* rounded"),
        ("1.2345678901234568e+18,5\n", "line 1: .* rounded"),
        ("user\tfriend\n2\t5\t6\n5\t6\t7\n", "line 1: one name fewer"),
        ("# weight regulator gene\n2 5 6\n3 6 7\n", "may name the columns"),
        ("[1, 2]\n[2, 3]\n", "JSON"),
        (json.dumps([[i, i + 1] for i in range(10_000)]), "JSON"),
        ('<?xml version="1.0"?>\n<graphml a="1">\n', "XML"),
        ("1," * 5000, "one line of 5,000 fields"),
        (("1," * 30_000 + "\n") * 2, "30,000 fields in a row"),
        ("1,2," + "1" * 400_000 + "x\n2,3,4\n", "line 1: column 3"),
    ],
    ids=lambda value: value[:30],
)
def test_a_doubt_is_an_error(saved, text, cause):
    with pytest.raises(WorkbenchError, match=f"edges.csv.*{cause}"):
        gnn.load_graph(saved(text))


@pytest.mark.parametrize("read", [gnn_edges, motif_edges])
@pytest.mark.parametrize("gap", ["NA", "#REF!", "\\N"])
def test_a_gap_among_numbered_nodes_is_no_node(saved, read, gap):
    with pytest.raises(WorkbenchError, match="line 2"):
        read(saved(f"1,2,5\n2,{gap},6\n3,1,7\n"))


def test_header_settles_a_doubt(saved):
    path = saved("u,v\nv,w\nu,v\n")
    assert [len(gnn_edges(path, header=header)) for header in (True, False)] == [2, 3]
    assert len(gnn_edges(saved("a,b\nc,d\n1,2\n2,3\n3,4\n"), header=True, text_ids=True)) == 4
    assert gnn_edges(saved("from,to\n9,5,6\n4,6,7\n"), header=True) == PATH
    path = saved("# weight regulator gene\n2 5 6\n")
    assert [gnn_edges(path, header=header) for header in (True, False)] == [[(5, 6, 2)], [(2, 5, 6)]]


@pytest.mark.parametrize(
    "header",
    [
        "# t i j",
        "# timestamp user item",
        "time_sec,i,j",
        "Time (s),i,j",
        "block_timestamp,i,j",
        "sent at,i,j",
    ],
)
def test_a_time_that_comes_first_is_found_by_its_name(saved, header):
    rows = "140,5,6\n160,6,7\n".replace(",", "," if "," in header else " ")
    assert motif_edges(saved(f"{header}\n{rows}")) == [(5, 6, 140), (6, 7, 160)]


@pytest.mark.parametrize(
    ("names", "first", "second", "apart_s"),
    [
        ("day,time", "2024-01-31,13:05", "2024-02-01,13:10", 86_700),
        ("call_date,time", "2024-01-31,13:05", "2024-02-01,13:10", 86_700),
        ("date,start_time,end_time", "2024-01-31,03:05,04:00", "2024-01-31,13:05,13:06", 36_000),
        ("date,hour", "2024-01-31,3", "2024-02-01,4", 90_000),
        ("date,travel_time", "2024-01-31,03:05", "2024-02-01,13:05", 86_400),
        ("day", "1706659200", "1706745600", 86_400),
        ("time", "31-JAN-24 01.05.00.000000 PM", "01-FEB-24 01.05.01.000000 AM", 43_201),
    ],
)
def test_every_part_of_a_time_counts(saved, names, first, second, apart_s):
    graph = motifs.load_graph(saved(f"source,target,{names}\n1,2,{first}\n2,3,{second}\n"))
    assert [motifs.count(graph, "01 12", f"{apart_s + more}s") for more in (-1, 0)] == [0, 1]


def test_a_time_in_parts_that_make_no_date_is_refused(saved):
    with pytest.raises(WorkbenchError, match=r"spreads the time over columns \(day, time"):
        motifs.load_graph(saved("source,target,day,time\n1,2,1,13:05\n2,3,2,13:10\n"))


def test_years_under_date(saved):
    assert motif_edges(saved("source,target,date\n1,2,1995\n2,3,1996\n")) == [(1, 2, 1995), (2, 3, 1996)]


@pytest.mark.parametrize("read", [gnn_edges, motif_edges])
@pytest.mark.parametrize("ids", [("1.1", "1.10", "2.0"), ("1.0", "1.00", "1"), ("1e3", "1000", "10e2")])
def test_ids_that_are_equal_only_as_numbers_stay_apart(saved, read, ids):
    edges = [(ids[i], ids[i - 1], i) for i in range(3)]
    assert read(saved("".join(f"{a},{b},{t}\n" for a, b, t in edges)), text_ids=True) == edges


@pytest.mark.parametrize("indent", ["", "\t"])
@pytest.mark.parametrize(
    "names", [("init_node", "term_node"), ("Init node ", "Term node "), ("Tail", "Head")]
)
@pytest.mark.parametrize("end", ["\t;", ";", "\t"])
def test_tntp(saved, indent, names, end):
    tags = "<NUMBER OF LINKS> 2\t\n<ORIGINAL HEADER>~\tfrom\tto\tmiles\n<END OF METADATA>\t\n\n"
    rows = f"{indent}5\t6\t1800\t2{end}\n~ closed: 6 5\n{indent}6\t7\t900\t4{end}\n"
    path = saved(f"{tags}~ \t{names[0]}\t{names[1]}\tcapacity\tlength\t;\n{rows}", "town_net.tntp")
    assert gnn_edges(path) == PATH
    assert gnn_edges(path, columns=(*names, "length")) == [(5, 6, 2), (6, 7, 4)]
    with pytest.raises(WorkbenchError, match="line 8"):
        gnn.load_graph(saved(path.read_text().replace("900", "x")), columns=(*names, "capacity"))


def test_parquet(tmp_path):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame(
        {
            "weight": [Decimal("1.5"), Decimal("2.0")],
            "target": pd.Categorical(["1.10", "x"]),
            "time": pd.to_datetime([10, 20], unit="s", utc=True),
            "source": ["1.1", "1.10"],
        },
        index=[7, 3],
    )
    frame.to_parquet(tmp_path / "plain")
    frame.set_index(["source", "time"]).to_parquet(tmp_path / "indexed.parquet")
    (tmp_path / "parts.parquet").mkdir()
    for part in range(2):
        frame[part : part + 1].to_parquet(tmp_path / f"parts.parquet/part-{part}.parquet", index=False)
    for name in ("plain", "indexed.parquet", "parts.parquet"):
        assert gnn_edges(tmp_path / name) == [("1.1", "1.10", 1.5), ("1.10", "x", 2)]
        assert motif_edges(tmp_path / name) == [("1.1", "1.10", 10), ("1.10", "x", 20)]
    pd.DataFrame(np.array(PATH, np.uint32), index=[7, 3]).to_parquet(tmp_path / "unnamed.parquet")
    assert gnn_edges(tmp_path / "unnamed.parquet") == PATH
    pd.DataFrame({"src": [b"\xff\x01", b"ann"], "dst": [b"ann", b"\xfe\x01"]}).to_parquet(tmp_path / "binary")
    assert gnn_edges(tmp_path / "binary") == [("\\xff\x01", "ann"), ("ann", "\\xfe\x01")]


@pytest.mark.parametrize("read", [gnn_edges, motif_edges])
def test_bad_parquet(saved, tmp_path, monkeypatch, read):
    pytest.importorskip("pyarrow")
    path = tmp_path / "a.parquet"
    for source, cause in [([1, None], "row 1: the source is missing"), ([[1], [2]], "row 0: .* a list")]:
        pd.DataFrame({"source": source, "target": [2, 3], "time": [1, 2]}).to_parquet(path)
        with pytest.raises(WorkbenchError, match=cause):
            read(path)
    with pytest.raises(WorkbenchError, match="as Parquet"):
        read(saved(path.read_bytes()[:-20]))
    monkeypatch.setattr(text_files, "MAX_TEXT_BYTES", 10)
    with pytest.raises(WorkbenchError, match="the limit"):
        read(path)


@pytest.mark.parametrize("read", [gnn_edges, motif_edges])
@pytest.mark.parametrize(
    "name", ["~edges.csv", "a\0b", "", "a" * 5000, "."], ids=lambda name: repr(name[:12])
)
def test_a_bad_path_is_our_error(read, name):
    with pytest.raises(WorkbenchError):
        read(name)


IDS = st.sampled_from(
    [
        st.integers(0, 9).map(str),
        st.integers(0, 2**70).map(str),
        st.sampled_from(["u", "v", "w", "start", "end", "source", "target", "from", "to", "time", "weight"]),
        st.sampled_from(["1.1", "1.10", "2.0", "2.50", "007", "7", "1e5", "0x1F", "-3", "NA", "true", "#ml"]),
        st.sampled_from(["2024-01-31", "20240131", "1/2/2024", "10:30", "10.0.0.1", "12", "Jan"]),
        st.text("aé Ж,;|'\"-.", max_size=3).map(lambda text: f"x{text}y"),
    ]
)


@settings(max_examples=150)
@given(
    data=st.data(),
    read=st.sampled_from([gnn_edges, motif_edges]),
    delimiter=st.sampled_from(",;\t| "),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ends=st.sampled_from([None, ("source", "target"), ("From", "To"), ("u", "v"), ("payer", "payee")]),
    order=st.permutations(range(3)),
    index=st.sampled_from([None, "pandas", "R"]),
    preamble=st.sampled_from(["", "Payments\n\n", "# made in 2020, by hand\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]),
    says_header=st.booleans(),
)
def test_any_table_comes_back_whole_or_is_refused_with_the_cause(
    saved, data, read, delimiter, quoting, ends, order, index, preamble, encoding, says_header
):
    pairs = data.draw(
        st.lists(st.lists(data.draw(IDS), min_size=2, max_size=2, unique=True), min_size=2, max_size=8)
    )
    edges = [(source, target, 10 + row) for row, (source, target) in enumerate(pairs)]
    # With no known header, `a b;c 1` is as good a row of two fields as of three.
    has_marks = any(mark in end for pair in pairs for end in pair for mark in ",;|")
    assume(not (has_marks and delimiter == " " and ends in (None, ("payer", "payee"))))
    rows = [list(edge) for edge in edges]
    if ends:
        rows.insert(0, [*ends, "weight" if read is gnn_edges else "time"])
        rows = [[row[i] for i in order] for row in rows] if ends[0] != "payer" else rows
        labels = {None: [], "pandas": ["", *range(len(edges))], "R": [None, *range(1, len(rows))]}[index]
        for row, label in zip(rows, labels, strict=False):
            row[:0] = [] if label is None else [label]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    path = saved((preamble + text.getvalue()).encode(encoding))
    try:
        found = read(path, text_ids=True, header=bool(ends) if says_header else None)
    except WorkbenchError as error:
        assert "edges.csv" in str(error) and not (says_header and ends != ("payer", "payee") and ends)
        return

    def plain(edges):  # beside whole numbers only, 2.0 and 1e5 are whole numbers too
        whole = {"2.0": "2", "1e5": "100000"}
        return [(*(whole.get(str(end), str(end)) for end in edge[:2]), *edge[2:]) for edge in edges]

    assert plain(found) == plain(edges)
