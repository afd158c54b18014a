"""Gradient accumulation, Hugging Face's Trainer, and two ranks with one plan."""

import json

import pytest
import torch
from torch import nn

from workbench import WorkbenchError, snip
from workbench.snip.emulation import stand_ins

resumes = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="Trainer loads no checkpoint on an older torch"
)


def small(dropout=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(dropout), *(nn.Linear(16, 16) for _ in range(3)))
    return model, torch.optim.AdamW(model.parameters(), 0.01)


def batch_at(step, rank=0):
    inputs = torch.randn(32, 16, generator=torch.Generator().manual_seed(2 * step + rank))
    return inputs * torch.logspace(0, 3 * rank, 16), inputs.flip(1)


def test_with_accumulation_a_plan_lasts_for_whole_steps_and_each_call_has_its_own_noise():
    model, optimizer = small()
    refresher, seen = snip.Refresher(model, optimizer, every=2, accumulation=3), []
    for call in range(8):
        refresher.step(batch_at(call))
        seen.append((refresher.refreshes, refresher.steps, stand_ins(model)["0"].step))
    assert list(zip(*seen, strict=True)) == [(1,) * 6 + (2,) * 2, (0, 0, 1, 1, 1, 2, 2, 2), tuple(range(8))]
    resumed = snip.Refresher(model, optimizer, every=2, accumulation=3)
    resumed.load_state_dict(refresher.state_dict())
    resumed.step(batch_at(8))
    assert (resumed.refreshes, resumed.steps, stand_ins(model)["0"].step) == (2, 3, 8)
    assert list(resumed.state_dict()) == ["format", "steps", "refreshes", "plan"]
    with pytest.raises(WorkbenchError, match="calls_in_step"):
        snip.Refresher(model, optimizer).load_state_dict(refresher.state_dict())
    with pytest.raises(WorkbenchError, match="your own loop"):
        snip.train(model, optimizer, batch_at, 1, accumulation=2)


def trained(folder, callbacks, resume=None, **settings):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (20, 16))]  # 2.5 steps an epoch
    settings = {"max_steps": 6, "save_steps": 2, "logging_steps": 1, "learning_rate": 0.01} | settings
    settings |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "use_cpu": True}
    arguments = transformers.TrainingArguments(str(folder), disable_tqdm=True, report_to=[], **settings)
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config), arguments, None, rows, callbacks=callbacks
    )
    trainer.train(resume and str(resume))
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@resumes
@pytest.mark.parametrize("restores", [False, True])
def test_the_trainer_resumes_with_the_same_losses(tmp_path, restores):
    def own(layers, fp4_share, rng):
        return layers.cost

    first, again = (snip.TrainerCallback(every=4, policy=own) for _ in range(2))
    losses = trained(tmp_path / "a", [first])
    assert first.refreshes == 2 and first.plan.fp4_share >= 0.75 and len(losses) == 6
    checkpoint = tmp_path / "a" / "checkpoint-2"
    stored = json.loads((checkpoint / "trainer_state.json").read_text())["stateful_callbacks"][
        "workbench.snip"
    ]
    assert (stored["steps"], stored["refreshes"]) == (2, 1)
    assert (
        trained(tmp_path / "b", [again], checkpoint, restore_callback_states_from_checkpoint=restores)
        == losses
    )
    assert again.refreshes == 2 and again.plan.precision_of == first.plan.precision_of


def test_the_callback_changes_nothing_but_the_precision(tmp_path):
    plain = trained(tmp_path, [], gradient_checkpointing=True)
    assert (
        trained(tmp_path, [snip.TrainerCallback(every=1, policy="high")], gradient_checkpointing=True)
        == plain
    )
    narrow = trained(tmp_path, [snip.TrainerCallback(1.0)], gradient_checkpointing=True)
    assert narrow != plain and narrow == pytest.approx(plain, rel=0.05)


@resumes
def test_a_run_resumed_with_another_share_plans_again(tmp_path):
    trained(tmp_path / "a", [snip.TrainerCallback(0.75)], max_steps=2)
    trained(tmp_path / "b", [lower := snip.TrainerCallback(0.0, every=None)], tmp_path / "a/checkpoint-2")
    assert lower.plan.fp4_share == 0


def test_without_the_labels_the_callback_takes_only_a_given_plan(tmp_path):
    trained(tmp_path, [first := snip.TrainerCallback()], max_steps=1)
    with pytest.raises(WorkbenchError, match="keeps the labels"):
        trained(tmp_path, [snip.TrainerCallback()], label_smoothing_factor=0.1)
    assert (
        len(
            trained(tmp_path, [snip.TrainerCallback(plan=first.plan, every=None)], label_smoothing_factor=0.1)
        )
        == 6
    )


@pytest.mark.parametrize("options", [{"fp4_share": 2}, {"every": 0}, {"polcy": "snip"}, {"accumulation": 2}])
def test_the_callback_refuses_bad_options_at_once(options):
    with pytest.raises(WorkbenchError, match=next(iter(options))):
        snip.TrainerCallback(**options)


def test_two_ranks_share_one_plan_and_resume_together(two, tmp_path):
    def train(rank, stops, path, policy="snip"):
        path = path and str(path).format(rank.index)
        for stop in stops:
            torch.manual_seed(0)
            layers = [nn.Linear(16, 16), nn.Dropout(0.1), *(nn.Linear(16, 16) for _ in range(3))]
            model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=rank.group)
            optimizer = torch.optim.AdamW(model.parameters(), 0.01)
            torch.manual_seed(rank.index)
            inputs = torch.randn(32, 16) * (1 + 9 * rank.index)
            batch = inputs, inputs.flip(1)
            try:
                options = {"every": 2, "checkpoint": path, "policy": policy}
                history, plan = snip.train(
                    model, optimizer, lambda step, batch=batch: batch, stop, 0.5, **options
                )
            except WorkbenchError as error:
                return str(error)
        return history.loss.tolist(), plan.precision_of, model.module[0].weight.tolist()

    def by_own_batch(layers, fp4_share, rng):
        return layers.index[:2] if layers.norm_x.iloc[0] < 100 else layers.index[2:]

    whole = two.run(train, [5], tmp_path / "whole.pt", by_own_batch)
    assert whole[0][1:] == whole[1][1:] and whole[0][0] != whole[1][0] and whole[1][1]["0"] == "fp4"
    assert two.run(train, [3, 5], tmp_path / "stopped.pt", by_own_batch) == whole
    assert two.run(train, [3, 5], tmp_path / "own{}.pt", by_own_batch) == whole
    (tmp_path / "own1.pt").unlink()
    assert all("at steps [5, 0]" in each for each in two.run(train, [6], tmp_path / "own{}.pt", by_own_batch))
    failures = two.run(train, [1], None, lambda layers, fp4_share, rng: [])
    assert failures[1] == f"On rank 0: {failures[0]}"
    with pytest.raises(WorkbenchError, match="on 2 ranks"):
        snip.train(*small(), batch_at, 5, 0.5, every=2, checkpoint=tmp_path / "whole.pt", policy=by_own_batch)
