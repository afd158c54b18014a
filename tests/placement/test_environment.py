import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from workbench import WorkbenchError, placement
from workbench.core.user_code import load_object
from workbench.placement import reference, simulation
from workbench.placement.names import as_arrays
from workbench.placement.problem import OBJECTIVES
from workbench.placement.task import Task


def episode(env, choose):
    (_, info), total, over = env.reset(), 0.0, False
    while not over:
        observation, reward, over, _, info = env.step(choose(info["action_mask"]))
        assert observation in env.observation_space
        total += reward
    return total, info


@pytest.mark.filterwarnings("error:::gymnasium")
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("observation", ["flat", "pyg", "local"])
def test_gymnasium_accepts_it(random_problem, objective, observation):
    env = placement.PlacementEnv(random_problem(4, 14, 3, True), objective, observation=observation)
    check_env(env, skip_render_check=True)
    assert env.reset()[0] in env.observation_space


@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_the_rewards_add_up_to_the_cost_of_a_valid_plan(random_problem, objective, contiguous):
    rng, ended_well = np.random.default_rng(0), 0
    for seed in range(40):
        problem = random_problem(seed, 12, 3, constrained=seed % 2)
        env = placement.PlacementEnv(problem, objective, contiguous=contiguous)
        for choose in (lambda mask: rng.choice(np.flatnonzero(mask)), lambda mask: rng.integers(3)):
            total, info = episode(env, choose)
            if np.isinf(info["cost_ms"]):
                continue
            device, order = as_arrays(problem, env.plan().device_of, env.plan().order)
            assert Task(problem, objective, pipeline=env.plan().contiguous).is_valid(device)
            expected_ms = reference.cost_ms(problem, objective, device, order)
            assert -total * env.unit_ms == pytest.approx(expected_ms) == info["cost_ms"]
            ended_well += 1
    assert ended_well > 45  # random actions often run out of memory


def test_the_state_is_enough_to_follow_heft():
    problem = placement.generate(60, 3)
    env = placement.PlacementEnv(problem, observation="local")
    state, over = env.reset()[0], False
    while not over:
        state, _, over, _, _ = env.step(state[3:6].argmin())
    assert env.plan().device_of == placement.solve(problem, "heft").device_of


def test_the_three_observations_say_the_same():
    problem = placement.generate(9)
    envs = [placement.PlacementEnv(problem, observation=kind) for kind in ("local", "flat", "pyg")]
    (first,) = {env.reset()[1]["operator"] for env in envs}
    (local, *_, info), (flat, *_), (data, *_) = (env.step(1) for env in envs)
    assert (
        np.array_equal(flat, np.concatenate([local, data.x.ravel()]))
        and (data.state[0].numpy() == local).all()
    )
    assert data.edge_index.T.tolist() == problem.edges.tolist()
    assert data.x[:, -3:].nonzero().tolist() == [[first, 1], [info["operator"], 2]]


@pytest.mark.parametrize(("name", "mode"), [("next step", "NEXT_STEP"), ("same step", "SAME_STEP")])
def test_the_vector_form_is_gymnasiums_own_over_single_ones(random_problem, name, mode):
    problem, rng = random_problem(5, 10, 3, constrained=True), np.random.default_rng(0)
    ours = placement.PlacementEnv.vector(problem, 5, autoreset=name)
    theirs = SyncVectorEnv([lambda: placement.PlacementEnv(problem)] * 5, autoreset_mode=AutoresetMode[mode])
    assert ours.observation_space == theirs.observation_space and ours.action_space == theirs.action_space
    np.testing.assert_equal(ours.reset(), theirs.reset())
    for actions in rng.integers(3, size=(40, 5)):
        (*found, info), (*expected, their_info) = ours.step(actions), theirs.step(actions)
        np.testing.assert_equal(found, expected)
        for key in ("action_mask", "operator", "_final_obs", "cost_ms", "device", "order"):
            np.testing.assert_equal(info.get(key), their_info.get(key))
            if key in ("cost_ms", "device") and "final_info" in their_info:
                np.testing.assert_equal(info["final_info"][key], their_info["final_info"][key])


def test_a_wrapper_and_a_batch_of_graphs():
    problem = placement.generate(6)
    env = RecordEpisodeStatistics(placement.PlacementEnv.vector(problem, 3, observation="pyg"))
    env.reset()
    for _ in range(6):
        batch, *_, info = env.step(torch.tensor([0, 1, 1]))
    assert batch[0].x[:, -3].all() and batch[2].x[:, -2].all() and batch[1].state.shape[0] == 1
    assert batch.num_graphs == 3 and batch in env.observation_space
    assert -info["episode"]["r"] * env.unwrapped.unit_ms == pytest.approx(info["cost_ms"])
    assert placement.evaluate(problem, info["device"], order=info["order"]) == pytest.approx(info["cost_ms"])


def test_only_the_masked_environments_are_reset():
    env = placement.PlacementEnv.vector(placement.generate(6), 2)
    first = env.reset()[0]
    second = env.step([0, 0])[0]
    np.testing.assert_equal(
        env.reset(options={"reset_mask": np.array([True, False])})[0], [first[0], second[1]]
    )


def test_score_takes_what_evaluate_does():
    problem = placement.generate(12)
    plan, in_file_order = placement.solve(problem, "exact"), np.arange(12)
    cases = [
        (plan, None),
        (plan, in_file_order),
        ([plan, plan.device_of], None),
        ([plan] * 2, [in_file_order] * 2),
    ]
    found = []
    placement.solve(
        problem, lambda problem, seed, score: found.extend(score(*case) for case in cases) or plan
    )
    expected = [placement.evaluate(problem, given, order=order) for given, order in cases]
    np.testing.assert_equal(found, [getattr(each, "cost_ms", each) for each in expected])
    assert found[0] == found[2][0] < found[1] == found[3][1]


def test_a_copy_goes_its_own_way():
    env = placement.PlacementEnv(placement.generate(8))
    env.reset()
    env.step(1)
    copies = [copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    expected = env.step(0)
    for other in copies:
        np.testing.assert_equal(other.step(0), expected)


def test_a_dead_end_is_worse_than_any_plan():
    operators = [{"name": n, "cost_ms": {"x": 1, "y": 9}, "memory_bytes": b} for n, b in (("a", 1), ("b", 2))]
    devices = [{"name": "x", "memory_bytes": 2}, {"name": "y", "memory_bytes": 1}]
    env = placement.PlacementEnv(placement.load({"devices": devices, "operators": operators}))
    good = episode(env, lambda mask: 1)[0]
    bad, info = episode(env, lambda mask: 0)
    assert bad < good and info["cost_ms"] == np.inf
    with pytest.raises(WorkbenchError, match="no device left for operator 'b'"):
        env.plan()


def test_misuse_is_named():
    problem = placement.generate(4)
    env, many = placement.PlacementEnv(problem), placement.PlacementEnv.vector(problem, 2)
    for call, message in [
        (lambda: env.step(0), "call reset first"),
        (lambda: many.step([0, 0]), "call reset first"),
        (env.plan, "no plan until"),
        (lambda: (env.reset(), env.step(2)), "from 0 to 1"),
        (lambda: env.step(0.5), "a device's number"),
        (lambda: (many.reset(), many.step([0])), "each of 2"),
        (lambda: placement.PlacementEnv(problem, observation="graph"), "Unknown observation"),
        (lambda: placement.PlacementEnv("costs.json"), "one from load"),
        (lambda: placement.PlacementEnv.vector(problem, 10**9), "side by side"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            call()


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_batch_costs_what_its_placements_do(random_problem, objective):
    problem, expected = random_problem(4, 8, 2, constrained=True), []
    devices = np.random.default_rng(0).random((200, 8)) < 0.25
    for device in devices.astype(int):
        is_valid = simulation.fault(problem, device) is None
        expected.append(placement.evaluate(problem, device, objective).cost_ms if is_valid else np.inf)
    assert 10 < np.isfinite(expected).sum() < 190
    for batch in (devices, torch.from_numpy(devices), devices.astype(int).tolist()):
        assert placement.evaluate(problem, batch, objective).tolist() == pytest.approx(expected)
    plan = placement.solve(problem, "auto", objective)
    assert placement.evaluate(problem, [plan, plan.device_of])[0] == pytest.approx(plan.cost_ms)
    assert np.isinf(placement.evaluate(problem, [plan.device_of], order=plan.order[::-1])).all()
    assert placement.evaluate(problem, np.empty((0, 8), int), objective).shape == (0,)


@pytest.mark.parametrize(
    ("devices", "order", "message"),
    [
        ([0.0, 1.0, 0.5], None, "float64"),
        ([0, -1, 0], None, "no device number -1"),
        ([[0, 1, 0], [1]], None, "no such array"),
        ([0, 0, 0], [0, 1, 1], "each operator once"),
        ([[0, 0, 0]], [[0, 1, 2]] * 2, "2 orders for 1"),
    ],
)
def test_a_wrong_array_is_named(devices, order, message):
    with pytest.raises(WorkbenchError, match=message):
        placement.evaluate(placement.generate(3), devices, order=order)


def test_ppo_learns_on_it():
    ppo = load_object(f"{Path(__file__).parents[2] / 'examples' / 'placement_ppo.py'}:ppo", "PPO")
    problem = placement.generate(40).scaled({"gpu": 10})
    learned, chance = (placement.solve(problem, method, samples=500) for method in (ppo, "random"))
    assert learned.samples == 500 and learned.cost_ms == learned.history[-1][1] < 0.8 * chance.cost_ms
