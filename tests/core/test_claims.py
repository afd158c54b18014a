import math
import re

import pandas as pd
import pytest

import workbench
from workbench.core.claims import Ours, PaperClaim, Rule, published_claims, target
from workbench.core.files import PACKAGE_FOLDER
from workbench.core.scorecard import COLUMNS, Claim, scorecard

STUDIES = sorted(path.parents[1].name for path in PACKAGE_FOLDER.glob("*/study/published.csv"))
GAIN, ERROR = Rule("higher", 1.6, 0.2), Rule("lower", 5, 1)


@pytest.mark.parametrize(
    ("rule", "ours", "verdict"),
    [
        (GAIN, (1.39,), "missed"),
        (GAIN, (1.4,), "met"),
        (GAIN, (1.8,), "met"),
        (GAIN, (1.81,), "exceeded"),
        (GAIN, (1.5, 1.3, 1.7), "inconclusive"),
        (GAIN, (1.3, 1.2, 1.45), "inconclusive"),
        (GAIN, (1.9, 1.3, 2.5), "inconclusive"),
        (GAIN, (1.7, 1.5, 2.5), "met"),
        (GAIN, (1.2, 1.1, 1.3), "missed"),
        (GAIN, (math.nan, 1, 2), "missed"),
        (ERROR, (3.9,), "exceeded"),
        (ERROR, (6,), "met"),
        (ERROR, (6.1,), "missed"),
        (Rule("equal", 728), (728,), "met"),
        (Rule("equal", 728), (694,), "missed"),
        (Rule("equal", 728), (729,), "missed"),
        (Rule("equal", 10, 1), (13, 5, 15), "inconclusive"),
        (Rule("at least", 2), (2,), "met"),
        (Rule("at least", 2), (20,), "met"),
        (Rule("at least", 2), (2.1, 1.9, 2.3), "inconclusive"),
        (Rule("at most", 2), (2.01,), "missed"),
        (Rule("above", 1), (1,), "missed"),
        (Rule("above", 1), (1.2, 1.1, 1.3), "met"),
        (Rule("above", 1), (1.2, 1, 1.3), "inconclusive"),
        (Rule("below", 1), (0.9,), "met"),
    ],
)
def test_a_rule_turns_an_interval_into_a_verdict(rule, ours, verdict):
    assert rule.verdict(*ours) == verdict


def test_a_gain_is_met_within_a_third_and_an_accuracy_within_a_point():
    assert published_claims("workbench.gnn.study")["v1 GCN"].rule.tolerance == pytest.approx(0.035)
    assert published_claims("workbench.bitset.study")["no loss/saved_pct"].rule == Rule("higher", 48, 16)
    assert published_claims("workbench.movement.study")["digits"].rule == Rule("higher", 97.4, 1)


@pytest.mark.parametrize("study", STUDIES)
def test_every_published_rule_can_be_met_and_can_be_missed(study):
    claims = published_claims(f"workbench.{study}.study")
    assert len({claim.claim for claim in claims.values()}) == len(claims) > 0
    for claim in claims.values():
        rule = claim.rule
        worse = 1 if rule.direction in ("lower", "at most", "below") else -1
        nothing = 1 if claim.unit == "x" else 0  # what no effect at all would give
        claims_no_effect = (rule.direction, rule.value) == ("equal", nothing)
        short = rule.value + worse * (rule.tolerance + 0.01) if worse > 0 or claims_no_effect else nothing
        reached = rule.value - worse * 0.01 * (rule.direction in ("above", "below"))
        assert (rule.verdict(reached), rule.verdict(short)) == ("met", "missed"), claim
        assert claim.judged(Ours(short)).verdict == ("not comparable" if claim.not_comparable else "missed")
        assert claim.paper and claim.source


def test_no_study_gives_a_verdict_of_its_own():
    assert len(STUDIES) == 9
    for path in PACKAGE_FOLDER.glob("*/study/**/*.py"):
        assert not re.search(r'"(met|missed|exceeded|not comparable)"|\bClaim\(', path.read_text()), path


def test_only_a_declared_or_a_lacking_condition_is_not_comparable():
    rule = Rule("at least", 2)
    assert target("a", rule, "x", Ours(math.nan)).verdict == "missed"
    assert target("a", rule, "x", Ours(3, fails="it loses accuracy")).verdict == "missed"
    lacking = target("a", rule, "x", Ours(3, note="of 3 seeds"), unless="no data")
    assert (lacking.verdict, lacking.reason, lacking.ours) == ("not comparable", "no data; of 3 seeds", 3)
    row = PaperClaim("Paper", "a", "x", "Table 1", GAIN, "").judged(Ours(1.5))
    assert (row.origin, row.paper, row.rule) == ("paper", "Paper", "1.6 ± 0.2; higher is better")


@pytest.mark.parametrize("extra", [{}, {"origin": "Berlin"}])
def test_a_users_ten_columns_and_own_verdicts_are_kept(tmp_path, extra):
    facts = {"claim": "a", "ours": 3, "unit": "x", "verdict": "met"}
    claims = [Claim(source=source, **facts) for source in ("Table 2", "project target", "SLO")]
    run = workbench.start_run("own", {}, out=tmp_path)
    run.table("scorecard", scorecard(claims)[COLUMNS].assign(**extra))
    card = workbench.load_run(run.finish()).tables["scorecard"]
    assert len(COLUMNS) == 10 and list(card.origin) == ["paper", "target", "target"]
    assert list(card.verdict) == ["met"] * 3
    assert list(card.get("own_origin", pd.Series())) == [*extra.values()] * 3
