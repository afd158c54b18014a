"""Generated kernels against the same programs on torch's operators, and against torch's own autograd."""

import math
import random

import pytest
import torch
from torch.testing import assert_close

from workbench.gnn.fusion import machine_code, running
from workbench.gnn.fusion.program import AS_TORCH, Builder, Place, broadcasting, lanes_of
from workbench.gnn.fusion.reference import interpret
from workbench.gnn.fusion.schedule import FORWARD, Schedule
from workbench.gnn.pattern import build_pattern

ROW, COLUMN, EDGE, CONSTANT = Place.ROW, Place.COLUMN, Place.EDGE, Place.CONSTANT


def one_function(name, size=11):
    builder = Builder()
    builder.add(
        "output", ROW, size, (builder.add(name, ROW, size, (builder.add("input", ROW, size, (), 0),)),)
    )
    return tuple(builder.ops)


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf"])
def test_functions_are_accurate_over_their_whole_range(name):
    sizes = torch.cat([torch.logspace(-44, 38, 1000), torch.linspace(0, 100, 1000), torch.tensor([math.inf])])
    x = torch.cat([sizes, -sizes, torch.full((2,), math.nan)])
    x = {"expm1": -x.abs(), "log1p": x.abs().clamp(max=1e30)}.get(name, x).view(-1, 11)
    actual = running.run(one_function(name), running.Operands(len(x), None, []), [x], [False])
    atol = 5e-7 if name == "erf" else 1e-37
    assert_close(actual, getattr(torch, name)(x.double()).float(), rtol=2e-6, atol=atol, equal_nan=True)


def random_program(rng):
    """Values of two sizes, wide and narrow, at rows and edges, with every kind of step between them."""
    heads, width = rng.choice([1, 2, 3, 4, 9]), rng.choice([1, 2, 4, 5, 8, 19])
    wide, builder, inputs = heads * width, Builder(), []
    across, down = broadcasting((heads, 1), (heads, width)), broadcasting((1, heads), (width, heads))

    def given(place, size):
        inputs.append((place, size))
        return builder.add("input", place, size, (), len(inputs) - 1)

    def at_edges(size):
        place = rng.choice([ROW, COLUMN, EDGE])
        name = {ROW: "at_row", COLUMN: "at_column"}.get(place)
        return builder.add(name, EDGE, size, (given(place, size),)) if name else given(EDGE, size)

    def reduced(x):
        name = rng.choice(["sum", "sum", "max", "min"])
        return builder.add(name, ROW, builder.ops[x].size, (x,), None if name == "sum" else AS_TORCH)

    made = [at_edges(wide), at_edges(heads)]
    for _ in range(8):
        x = made[-1]
        size, step = builder.ops[x].size, rng.randrange(7)
        if step < 2:
            other = rng.choice(
                [at_edges(size), given(CONSTANT, size), *(m for m in made if builder.ops[m].size == size)]
            )
            x = builder.add(rng.choice(["add", "mul", "mul"]), EDGE, size, (x, other))
        elif step == 2:
            x = builder.add(rng.choice(["tanh", "sigmoid"]), EDGE, size, (x,))
        elif step == 3:
            at_row = builder.add("at_row", EDGE, size, (builder.add("tanh", ROW, size, (reduced(x),)),))
            x = builder.add("add", EDGE, size, (x, at_row))
        elif step == 4:
            both = builder.add("cat", EDGE, 2 * size, (x, at_edges(size)))
            x = builder.add(
                "pick", EDGE, size, (both,), lanes_of(tuple(rng.choices(range(2 * size), k=size)), 2 * size)
            )
        else:
            name, size = ("bucket", heads) if size == wide else ("pick", wide)
            x = builder.add(name, EDGE, size, (x,), rng.choice([across, down]))
        made.append(x)
    place, result = (EDGE, made[-1]) if rng.random() < 0.2 else (ROW, reduced(made[-1]))
    builder.add("output", place, builder.ops[result].size, (result,))
    return tuple(builder.ops), inputs


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (n >= 12)) for n in range(100)])
def test_random_programs_and_their_gradients(seed):
    program, places = random_program(rng := random.Random(seed))
    pairs = torch.randperm(27 * 20)[:150]
    on = running.Operands(30, build_pattern(pairs // 20, pairs % 20, (30, 23)), [])
    inputs = [torch.randn(on.count(place) if place else 1, size) / 2 for place, size in places]
    wanted = [x.requires_grad_() for x in inputs if rng.random() < 0.7] or [inputs[0].requires_grad_()]
    (expected,) = interpret(program, [len(program) - 1], on.extent(), dict(enumerate(inputs)), [])
    actual, grad = running.run(program, on, inputs, [False] * len(inputs)), torch.randn(expected.shape)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    if expected.requires_grad:
        options = {"retain_graph": True, "allow_unused": True, "materialize_grads": True}
        right = torch.autograd.grad(expected, wanted, grad, **options)
        for on_torch in (False, True):
            found = torch.autograd.grad(actual, wanted, grad, create_graph=on_torch, **options)
            assert_close(found, right, rtol=1e-3, atol=1e-4 * max(1, *(each.abs().max() for each in right)))


def test_kernels_are_kept_on_disk_and_a_damaged_one_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    schedule, compiled, compile_ = Schedule(one_function("exp", 77), (False,)), [], machine_code._compiled
    monkeypatch.setattr(machine_code, "_compiled", lambda source: compiled.append(source) or compile_(source))

    def compilations_in_a_new_process():
        monkeypatch.setattr(machine_code, "_addresses", {})
        assert machine_code.address_of(schedule, FORWARD)
        return len(compiled)

    assert [compilations_in_a_new_process(), compilations_in_a_new_process()] == [1, 1]
    (file,) = tmp_path.rglob("*.bin")
    file.write_bytes(file.read_bytes()[:-1])
    assert [compilations_in_a_new_process(), compilations_in_a_new_process()] == [2, 2]
    monkeypatch.setenv("WORKBENCH_CACHE", str(file))  # no folder can be made there
    assert compilations_in_a_new_process() == 3
