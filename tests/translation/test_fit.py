"""The fit to the papers' baselines, and how gains and verdicts follow from it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from workbench.core.claims import published_claims
from workbench.translation import study
from workbench.translation.engine.designs import DESIGNS
from workbench.translation.study import baselines, claims, experiments, fitting, papers, predictions
from workbench.translation.study.experiments import Experiment
from workbench.translation.study.papers import PAPERS


def test_the_frozen_fits_are_among_the_choices_and_about_as_good():
    assert list(fitting.frozen()) == list(PAPERS)
    for paper, fits in fitting.frozen().items():
        misfits = [each.pop("misfit") for each in fits]
        assert misfits[0] == min(misfits) and max(misfits) <= fitting.AS_GOOD * misfits[0] + 1e-3
        assert len(fits) == fitting.KEPT
        for settings in fits:
            assert all(settings[name] in choices for name, choices in PAPERS[paper].choices.items())
    assert study.fitted_machine("STAR").shared.entries == 1024


@pytest.mark.parametrize(
    "paper", [pytest.param(name, marks=pytest.mark.slow if name != "Trans-FW" else ()) for name in PAPERS]
)
def test_the_engine_still_gives_the_frozen_misfit(paper):
    """If this fails, the engine or the applications have changed: fit again."""
    best = fitting.frozen()[paper][0]
    assert baselines.misfit(Experiment(paper, best)) == pytest.approx(best["misfit"], abs=1e-4)


def test_the_baseline_figures_run_no_papers_design(monkeypatch):
    seen, simulate = set(), experiments.simulate

    def watched(trace, design, timed, machine, audit):
        seen.update([design, machine.placement])
        return simulate(trace, design, timed, machine=machine, audit=audit)

    monkeypatch.setattr(experiments, "simulate", watched)
    for paper, fits in fitting.frozen().items():
        assert len(baselines.compared(Experiment(paper, fits[0], 1 / 256))) > 3
    assert seen & {*DESIGNS, "grit", "oasis"} == {
        "baseline",
        "endless-walk-cache",
        "free-invalidation",
        "free-migration",
    }


def test_the_search_finds_the_settings_that_made_the_figures(monkeypatch):
    unsaid = {"fault_cycles": (0, 300, 1000, 3000, 10_000), "shootdown_cycles": (0, 400, 1600, 6400)}
    small = replace(
        PAPERS["IDYLL"], footprints_mb={"ST": (1,)}, passes=(1,), unsaid=unsaid, budget_requests=1e9
    )
    monkeypatch.setitem(papers.PAPERS, "IDYLL", small)
    truth = {"fault_cycles": 3000, "shootdown_cycles": 1600, "ST MB": 1, "ST passes": 1}
    rows = baselines.published().query("key in ['mean move_cycles', 'mean move_wait_cycles']")
    made = rows.assign(value=[baselines.ours(Experiment("IDYLL", truth), key) for key in rows.key])
    monkeypatch.setattr(baselines, "published", lambda: made)
    assert fitting.fit("IDYLL") == [{"misfit": 0, **truth}]


def test_a_figure_matches_within_a_third_or_by_rank():
    assert [baselines.is_matched(found, 3.0) for found in (1.9, 2.1, 3.9, 4.1, np.nan)] == [0, 1, 1, 0, 0]
    wanted = pd.Series({"a": 1, "b": 2, "c": 3, "d": 4})
    assert baselines.is_matched(100 * wanted[::-1], wanted)
    assert not baselines.is_matched(-wanted, wanted) and not baselines.is_matched(0 * wanted, wanted)


def test_each_paper_has_its_own_mean_of_a_mix(monkeypatch):
    def together(self, design="baseline"):
        return pd.DataFrame({"mix": "W1", "speed": [0.5, 0.25] if design == "baseline" else [0.5, 1]})

    monkeypatch.setattr(Experiment, "together", together)
    assert pytest.approx(1.6) == Experiment("STAR", {}).mix_speedups("star").W1
    assert pytest.approx(2) == Experiment("least-TLB", {}).mix_speedups("least-tlb").W1


def test_verdicts_follow_the_fits():
    published = published_claims("workbench.translation.study")
    by_fit = {key: [published[key].rule.value] * 2 for key in predictions.CLAIMED}
    by_fit |= {"star": [1.0, 1.02], "trans-fw": [1.5, 1.1], "infinite": [2, 3]}
    gains = pd.DataFrame(
        {"paper": published[key].paper, "design": key, "fit": fit, "workload": "MT", "speedup": speedup}
        for key, speedups in by_fit.items()
        for fit, speedup in enumerate(speedups)
    )
    verdicts = {key: published[key].judged(ours).verdict for key, ours in claims._papers_figures(gains)}
    assert len(predictions.CLAIMED) == 16
    assert {key: verdict for key, verdict in verdicts.items() if verdict != "met"} == {
        "star": "missed",
        "trans-fw": "inconclusive",
        "infinite": "exceeded",
        "star > baseline > static-ways": "inconclusive",
    }


def test_having_no_effect_matches_no_published_ratio_of_speeds():
    assert not baselines.is_matched(1.0, 1.1, "mean counter") and baselines.is_matched(
        1.12, 1.1, "mean counter"
    )
    assert not baselines.is_matched(0.9, 0.99, "speed W11")
