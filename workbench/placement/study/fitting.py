"""Writes `machines.csv`: machines on which the three networks take the paper's single-device times.

Each starts from a random draw within `RANGES`, and least squares moves it until all six times fit.
"""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from workbench.core.progress import progress
from workbench.placement.study.ir_graph import KINDS, IrGraph
from workbench.placement.study.machines import DEVICES, MACHINES_FILE, node_ms
from workbench.placement.study.networks import BERT, INCEPTION, INCEPTION_299, RESNET, network
from workbench.placement.study.tables import published_value

TOLERANCE = 0.005  # the published times have three digits
_MACHINES = 100
# Rates end at the data sheets' peaks as we recall them, and the CPU's bandwidth above that, for its caches.
# The delays' ranges are assumptions.
RANGES = {
    "cpu_gflops": (200, 1750),  # Core i9-12900K, all 16 cores at their turbo clocks
    "cpu_memory_gb_per_s": (20, 150),
    "cpu_launch_us": (0.5, 20),
    "cpu_convolution_us": (1, 200),  # what a convolution adds to the launch, however small it is
    "gpu_gflops": (500, 33_000),  # Data Center GPU Flex 170, in half precision
    "gpu_memory_gb_per_s": (50, 576),
    "gpu_launch_us": (2, 50),
    "gpu_convolution_us": (1, 200),
    "gpu_link_gb_per_s": (5, 31.5),  # PCIe 4.0 x16
    "gpu_link_us": (5, 200),
    **{f"{device}_{kind}_share": (0.25, 1) for device in DEVICES for kind in KINDS},
}


def fit(graphs: Mapping[str, IrGraph], rng: np.random.Generator) -> tuple[dict[str, float], float]:
    """A machine, and its largest relative error."""
    low, high = np.log(list(RANGES.values())).T
    cases = [(name, device) for name in graphs for device in DEVICES]
    published_ms = [published_value("latency", device, name) for name, device in cases]

    def rates(logarithms: np.ndarray) -> dict[str, float]:
        return dict(zip(RANGES, np.exp(logarithms), strict=True))

    def errors(logarithms: np.ndarray) -> np.ndarray:
        ours_ms = [node_ms(graphs[name], rates(logarithms), device).sum() for name, device in cases]
        return np.log(np.divide(ours_ms, published_ms))

    result = least_squares(errors, rng.uniform(low, high), bounds=(low, high), max_nfev=60, gtol=1e-5)
    return rates(result.x), float(np.abs(result.fun).max())


def main() -> None:
    rng = np.random.default_rng(0)
    graphs = {name: network(name, pretrained=False).graph for name in (INCEPTION, RESNET, BERT)}
    larger = graphs | {INCEPTION: network(INCEPTION_299, pretrained=False).graph}
    print(f"{INCEPTION_299}: the best fit is off by {min(fit(larger, rng)[1] for _ in range(10)):.1%}.")
    found: list[dict[str, float]] = []
    for count in progress(range(1, _MACHINES + 1), "machines"):
        while len(found) < count:
            rates, error = fit(graphs, rng)
            found += [rates] * (error < TOLERANCE)
    pd.DataFrame(found).to_csv(MACHINES_FILE, index_label="machine", float_format="%.4g")


if __name__ == "__main__":
    main()
