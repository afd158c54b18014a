"""A widget that simulates a kernel under every design as its sliders move."""

from typing import Any

from matplotlib.figure import Figure

from workbench.core.style import png_of
from workbench.multigpu import kernel_trace
from workbench.multigpu.study.figures import plot_race
from workbench.multigpu.study.running import gains
from workbench.multigpu.tracing.classic import KERNELS


def plot_gains(
    kernel: str = "ST", footprint_mb: float = 20, page_kb: int = 4, gpus: int = 4, passes: int = 2
) -> Figure:
    trace = kernel_trace(kernel, footprint_mb, gpus).repeated(passes)
    table = gains({kernel: (trace, {"page_bytes": page_kb << 10})}, ["workload"])
    return plot_race(
        table, f"{kernel} over {footprint_mb:g} MB, {passes} passes, {page_kb} KB pages, {gpus} GPUs"
    )


def explorer() -> Any:
    """`plot_gains` under controls."""
    import ipywidgets

    choices: dict[str, tuple[list[Any], Any]] = {
        "kernel": (list(KERNELS), "ST"),
        "footprint_mb": ([1, 4, 8, 12, 16, 20, 24, 32, 64], 20),
        "page_kb": ([4, 16, 64, 256, 2048], 4),
        "gpus": ([1, 2, 4, 8, 16], 4),
        "passes": ([1, 2, 4, 8], 2),
    }
    controls = {
        name: ipywidgets.SelectionSlider(
            options=options, value=value, description=name.replace("_", " "), continuous_update=False
        )
        for name, (options, value) in choices.items()
    }
    picture = ipywidgets.Image(value=png_of(plot_gains()), format="png")
    for control in controls.values():
        control.observe(
            lambda _change: picture.set_trait(
                "value", png_of(plot_gains(*(one.value for one in controls.values())))
            ),
            "value",
        )
    return ipywidgets.VBox([*controls.values(), ipywidgets.Box([picture])])
