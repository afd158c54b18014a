"""A figure that is drawn again as its controls move."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from workbench.core.errors import WorkbenchError
from workbench.core.style import png_of

_UNSTRETCHED = {"align_items": "flex-start"}


def slider(label: str, options: Sequence[Any], value: Any) -> Any:
    import ipywidgets

    return ipywidgets.SelectionSlider(
        options=options, value=value, description=label, continuous_update=False
    )


def with_whole_labels(controls: Sequence[Any]) -> Sequence[Any]:
    """ipywidgets cuts a label at 80 pixels."""
    label_ch = max(len(control.description) for control in controls) + 2
    for control in controls:
        control.style.description_width, control.layout.width = f"{label_ch}ch", f"{label_ch + 45}ch"
    return controls


def under_controls(draw: Callable[..., Figure], controls: Sequence[Any]) -> Any:
    """`draw` takes the controls' values in order. Bad input leaves the last picture, above its message."""
    import ipywidgets

    message, picture = ipywidgets.Label(), ipywidgets.Image(format="png")

    def redraw(_change: object = None) -> None:
        try:
            picture.value, message.value = png_of(draw(*(control.value for control in controls))), ""
        except WorkbenchError as error:
            message.value = str(error)

    for control in with_whole_labels(controls):
        control.observe(redraw, "value")
    redraw()
    return ipywidgets.VBox([*controls, ipywidgets.VBox([picture, message], layout=_UNSTRETCHED)])


def under_sliders(draw: Callable[..., Figure], choices: Mapping[str, tuple[list[Any], Any]]) -> Any:
    """`choices` holds, for each of `draw`'s arguments in order, its values and the one to start with."""
    return under_controls(draw, [slider(name.replace("_", " "), *choice) for name, choice in choices.items()])
