import gzip
import json

import numpy as np
import pytest

from workbench import WorkbenchError, placement

GRAPH = """\
net/in/Conv2D 1,3,8,8@0xa; 1,4,8,8@0xb; none 1;2;
net/left/Relu_1 1,4,8,8@0xb; 1,2,8,8@0xc; 0; 3;
net/right/Pool 1,4,8,8@0xb; 1,0,64,0@0xd; 0; 3;
net/concat 1,2,8,8@0xc;1,0,64,0@0xd; 1,3,8,8@0xe; 1;2; none
"""
COSTS = """\
net/in/Conv2D 4000.5 2000 1000 500
net/right/Pool 400 200 100 900
net/left/Relu_1 40 20 10 70
net/concat 4 2 1 30
"""
TRANSFERS = "1,4,8,8 400.000000 800.000000\n1,2,8,8 200.000000 100.000000\n"


def phone(root, graph=GRAPH, costs=COSTS, transfers=TRANSFERS, encode=str.encode):
    folder = root / "net" / "phone"
    folder.mkdir(parents=True, exist_ok=True)
    (folder.parent / "net-info.txt").write_bytes(encode(graph))
    (folder / "phone-net-layerwise-latency.csv").write_bytes(encode(costs))
    (folder / "net-phone-data-trans.csv").write_bytes(encode(transfers))
    return folder


def same(a, b):
    arrays = zip(a.arrays, b.arrays, strict=True)
    return a.operators == b.operators and all(np.array_equal(x, y) for x, y in arrays)


def test_a_hope_folder(tmp_path):
    problem = placement.load(str(phone(tmp_path)))
    assert (problem.objective, problem.types) == ("makespan", ("Conv2D", "Relu", "Pool", "concat"))
    assert problem.edges.tolist() == [[0, 1], [0, 2], [1, 3], [2, 3]]
    assert problem.cost_ms[:, 0].tolist() == [2, 0.02, 0.2, 0.002]
    assert problem.receive_ms[:, 1] == pytest.approx([0.4, 0.2, 0.1])  # the last is from the fitted line
    assert problem.send_ms[:, 1] == pytest.approx([0.8, 0.1, 0])  # where it is floored
    assert placement.load(phone(tmp_path), cpu_threads=1).cost_ms[0, 0] == 4.0005


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"# measured today\n\n{text}\n\n".replace(" ", "\t").encode("utf-16"),
        lambda text: gzip.compress(f"Results\n{text}".encode()),
    ],
)
def test_hope_files_as_people_save_them(tmp_path, encode):
    assert same(placement.load(phone(tmp_path / "a", encode=encode)), placement.load(phone(tmp_path / "b")))


def test_a_hope_header_gives_the_order_and_the_unit(tmp_path):
    rows = [line.split() for line in COSTS.splitlines()]
    costs = "name,GPU time (ms),cpu1_us,cpu2_us,cpu4_us\n" + "".join(
        f"{name},{float(gpu) / 1e3},{one},{two},{four}\n" for name, one, two, four, gpu in rows
    )
    transfers = "shape gpu_to_cpu_ms cpu_to_gpu_ms\n1,4,8,8 0.8 0.4\n1,2,8,8 0.1 0.2\n"
    named = placement.load(phone(tmp_path / "a", costs=costs, transfers=transfers))
    assert same(named, placement.load(phone(tmp_path / "b")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"costs": COSTS.replace("net/concat 4 2 1 30\n", "")}, "no cost for operator 'net/concat'"),
        ({"costs": COSTS.replace(" 900", "")}, "'net/right/Pool' lacks a cost"),
        ({"costs": COSTS.replace(" 900", " nan")}, "line 2.*'net/right/Pool'"),
        ({"costs": COSTS.replace(" 900", " -900")}, "'net/right/Pool' has a cost of -0.9"),
        ({"costs": COSTS + "net/concat 1 1 1 1\n"}, "'net/concat' is listed twice"),
        ({"graph": GRAPH.replace("1,3,8,8@0xa", "1,3,8,8@0xe")}, "cycle: .*'net/concat'"),
        ({"graph": GRAPH.rpartition("net/concat")[0]}, "lacks operator 'net/concat'"),
        ({"transfers": TRANSFERS + "1,2 fast 3\n"}, "line 3"),
        ({"transfers": TRANSFERS + "#REF! 1 3\n"}, "line 3"),
        ({"transfers": "1,2 -1 3\n"}, "shape 1,2"),
        ({"transfers": "n/a" + TRANSFERS[1:]}, "line 1"),
    ],
)
def test_a_faulty_hope_folder(tmp_path, change, message):
    with pytest.raises(WorkbenchError, match=message):
        placement.load(phone(tmp_path, **change))


@pytest.mark.parametrize(
    "stray",
    [
        "net-phone-data-trans.csv.with-copy",
        "net-phone-data-trans.csv.gz",
        "Copy of net-phone-data-trans.csv",
        "~$phone-net-layerwise-latency.csv",
        "cpuinfo.txt",
        "net-info.txt.bak",
        "../net-info.txt~",
    ],
)
def test_a_stray_file_beside_hopes_is_left_alone(tmp_path, stray):
    (phone(tmp_path / "a") / stray).write_text("1,4,8,8 3 4\n")
    assert same(placement.load(phone(tmp_path / "a")), placement.load(phone(tmp_path / "b")))


def test_two_files_with_an_equal_claim_are_named(tmp_path):
    folder = phone(tmp_path)
    (folder / "net-phone-data-trans.csv").rename(folder / "new-data-trans.csv")
    (folder / "old-data-trans.csv").write_text(TRANSFERS)
    with pytest.raises(WorkbenchError, match=r"new-data-trans\.csv and old-data-trans\.csv"):
        placement.load(folder)


def test_hopes_columns_go_by_their_names(tmp_path):
    rows = [line.split() for line in COSTS.splitlines()]
    costs = ",GPU,CPU 2 threads,name\n" + "".join(f"{i},{r[4]},{r[2]},{r[0]}\n" for i, r in enumerate(rows))
    transfers = "shape gpu_to_cpu cpu_to_gpu\n1,4,8,8 800 400\n1,2,8,8 100 200\n"
    folder = phone(tmp_path / "a", costs=costs, transfers=transfers)
    assert same(placement.load(folder), placement.load(phone(tmp_path / "b")))
    with pytest.raises(WorkbenchError, match="three CPU times"):
        placement.load(folder, cpu_threads=4)


def test_wrong_paths_say_what_was_meant(tmp_path):
    with pytest.raises(WorkbenchError, match="Name one of its phones: phone"):
        placement.load(phone(tmp_path).parent)
    with pytest.raises(WorkbenchError, match="1, 2 and 4"):
        placement.load(phone(tmp_path), cpu_threads=3)
    with pytest.raises(WorkbenchError, match="Cannot read"):
        placement.load(tmp_path / "absent.json")
    with pytest.raises(WorkbenchError, match="Did you mean 'hope/inception-v3/redmi'"):
        placement.load("hope/inception-v3/redmy")


@pytest.fixture
def partitioning():
    node = {"cpuLatency": 10, "fpgaLatency": 1, "size": 1, "supportedOnFpga": 1, "isBackwardNode": 0}
    nodes = [
        node | {"id": 7, "name": "x"},
        node | {"id": 3, "name": "x", "supportedOnFpga": False},
        node | {"id": 5},
    ]
    edges = [{"sourceId": 5, "destId": 7, "cost": 0.5}, {"sourceId": 7, "destId": 3, "cost": 0.25}]
    return {"maxFPGAs": 2, "maxCPUs": 1, "maxSizePerFPGA": 1, "nodes": nodes, "edges": edges}


def test_a_dnn_partitioning_graph(partitioning):
    plan = placement.solve(placement.load(partitioning), "exact")
    assert plan.device_of == {"5": "accelerator0", "x#7": "accelerator1", "x#3": "cpu0"}
    assert (plan.objective, plan.cost_ms, plan.optimal) == ("throughput", 10, True)
    del partitioning["nodes"][0]["fpgaLatency"]
    with pytest.raises(WorkbenchError, match="fpgaLatency of operator 'x#7'"):
        placement.load(partitioning)


def test_problems_and_plans_come_back_whole(tmp_path, random_problem):
    problem = random_problem(1, 12, 3, constrained=True)
    problem.save(tmp_path / "problem.json")
    assert same(placement.load(tmp_path / "problem.json"), problem)
    plan = placement.solve(problem, "random", samples=50)
    plan.save(tmp_path / "plan.json")
    assert placement.Plan.load(tmp_path / "plan.json") == plan
    with pytest.raises(WorkbenchError, match=r"Plan\.load"):
        placement.load(tmp_path / "plan.json")
    saved = json.loads((tmp_path / "plan.json").read_text())
    for change, message in [({"version": 2}, "reads up to 1"), ({"order": plan.order[1:]}, plan.order[0])]:
        (tmp_path / "plan.json").write_text(json.dumps(saved | change))
        with pytest.raises(WorkbenchError, match=message):
            placement.Plan.load(tmp_path / "plan.json")


@pytest.mark.parametrize(
    "change",
    [
        {"cost_ms": {"d0": 1}},
        {"cost_ms": {"d0": 1, "d1": -1}},
        {"cost_ms": {"d0": 1, "d1": float("nan")}},
        {"cost_ms": {"d0": 1, "d1": "2"}},
        {"cost_ms": {"d0": None, "d1": None}},
        {"cost_ms": {"d0": None, "d1": 1}, "memory_bytes": 101},
        {"memory": 1},
        {"colocate": ["op1"]},
    ],
)
def test_a_faulty_operator_is_named(content, change):
    content["devices"][1]["memory_bytes"] = 100
    content["operators"][2] |= change
    with pytest.raises(WorkbenchError, match=f"perator '{content['operators'][2]['name']}'"):
        placement.load(content)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([("op1", "op1")], "cycle: 'op1' -> 'op1'"),
        ([("op0", "op1"), ("op1", "op2"), ("op2", "op3"), ("op3", "op1"), ("op3", "op4")], "'op2' -> 'op3'"),
        ([("op0", "ghost")], "'ghost' is no operator"),
    ],
)
def test_a_faulty_graph_is_named(content, tensors, message):
    content["tensors"] = [{"from": producer, "to": reader} for producer, reader in tensors]
    with pytest.raises(WorkbenchError, match=message):
        placement.load(content)


@pytest.mark.parametrize(
    ("text", "message"),
    [('{\n"devices": [,]}', "line 2"), ("[]", "must be an object"), ('{"a": 1, "a": 2}', "'a' stands twice")],
)
def test_a_file_that_is_no_problem(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(WorkbenchError, match=f"p.json.*{message}"):
        placement.load(tmp_path / "p.json")


def test_bytes_without_a_link_are_not_free(content):
    content["tensors"] = [{"from": "op0", "to": "op1", "bytes": 1e10}]
    with pytest.raises(WorkbenchError, match=r"'op0' has bytes, but no device has a link"):
        placement.load(content)
