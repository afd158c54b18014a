"""The study in a sentence or two, against the strongest rival or control of a run."""

from collections.abc import Mapping

import pandas as pd

from workbench.core.timing import geomean


def headline(tables: Mapping[str, pd.DataFrame]) -> str:
    ours, matched = tables["headline"].set_index("design").ours, tables["baselines"].matched
    networks = tables["networks"].query("machine == 'IDYLL'").groupby("design").speedup.agg(geomean)
    together, plain = networks["Trans-FW + IDYLL + OASIS"], max(1, networks["duplication alone"])
    return (
        f"Simulated on the papers' own kernels, with {matched.sum()} of their {len(matched)} baseline "
        f"figures matched: least-TLB {ours['least-tlb']:.2f}x, Trans-FW {ours['trans-fw']:.2f}x, IDYLL "
        f"{ours['idyll']:.2f}x and STAR {ours['star']:.2f}x. On neural networks, Trans-FW, IDYLL and OASIS "
        f"together are {together / plain:.2f}x as fast as the better fixed placement, "
        f"{'duplication' if plain > 1 else 'access counters'}."
    )
