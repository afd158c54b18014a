"""`Optimized`: the winner, called as the model was; and its folder on disk."""

from __future__ import annotations

import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.core.agreement import relative_error
from workbench.core.errors import WorkbenchError, first_line
from workbench.core.files import input_path
from workbench.models.calls import Call
from workbench.models.layout import Layout, arrays_in, filled, has_tensors
from workbench.models.saved import (
    CHOSEN,
    GRAPH,
    ORIGINAL,
    TORCH,
    Recipe,
    Saved,
    read_saved,
    this_cpu,
    weights_hash,
    write_saved,
)
from workbench.start.optimizing.running import open_graph, open_module

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_COLUMNS = "name fate median_ms speedup low high error drop drop_low drop_high expected_drop setup_s"
# Another CPU adds in another order, and lower precisions round that into a larger difference.
_RECHECK_TOLERANCE = {"float32": 2e-4, "bfloat16": 0.05, "int8": 0.05}


def graph_caller(recipe: Recipe, root: Path, layout: Layout) -> Callable[[Call], Any]:
    """It returns tensors if it is given any, and else NumPy arrays."""
    run = open_graph(recipe, root)

    def called(call: Call) -> Any:
        outputs = run(layout.arrays(call))
        if has_tensors(call):
            outputs = list(map(sys.modules["torch"].from_numpy, outputs))
        return filled(layout.output, iter(outputs))

    return called


class Optimized:
    """A model's fastest sound form, for inference. Get one from `optimize` or `load_optimized`.

    Call it as you would the model; an ONNX file's takes inputs by place or name, and returns a list. It warns
    of a size beyond those that were checked. A call that its graph cannot take goes to the original, with a
    warning, or is refused if there is none.

    Example:
        >>> import numpy as np
        >>> import onnx
        >>> import workbench
        >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) {y = Relu(x)}'
        >>> onnx.save(onnx.parser.parse_model(text), "relu.onnx")
        >>> fast = workbench.optimize("relu.onnx", np.float32([-1, 2]), progress=False)
        >>> fast(np.float32([3, -4]))
        [array([3., 0.], dtype=float32)]
    """

    def __init__(self, saved: Saved, folder: Path | tempfile.TemporaryDirectory[str], original: Any) -> None:
        self._saved, self._recipe, self._layout, self._rows = saved, saved.recipe, saved.layout, saved.rows
        # A temporary folder goes when this object does.
        self._keeper, self._root = folder, folder if isinstance(folder, Path) else Path(folder.name)
        self._original = None if original is None else open_module(ORIGINAL, original)
        self._misfits: set[str] = set()
        self._warned_sizes: dict[tuple[str, int], tuple[int, int]] = {}
        if self._recipe.backend == TORCH:
            self._run = open_module(self._recipe, original)
            return
        try:
            self._run = graph_caller(self._recipe, self._root, self._layout)
        except WorkbenchError:
            raise
        except Exception as error:  # the runtimes' errors share no narrower base
            raise WorkbenchError(f"{self._recipe} cannot be opened here: {first_line(error)}") from error

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        if self._recipe == ORIGINAL:
            return self._run(call)
        if not (misfit := self._layout.misfit(call, is_exact=self._recipe.backend != TORCH)):
            self._warn_beyond(call)
            try:
                return self._run(call)
            except Exception as error:  # the runtimes' errors share no narrower base
                misfit = first_line(error)
        if self._original is None:
            raise WorkbenchError(f"The optimized model cannot take this call: {misfit}.")
        if misfit not in self._misfits:
            self._misfits.add(misfit)
            warnings.warn(
                f"The original runs this call, which the optimized model cannot take: {misfit}.", stacklevel=2
            )
        return self._original(call)

    def __repr__(self) -> str:
        row = self._chosen
        lost = (
            ", losing {drop:.3g} ({drop_low:.3g} to {drop_high:.3g})".format(**row) if "drop" in row else ""
        )
        return f"Optimized({row['name']}: {row['median_ms']:.3g} ms, speed-up {row['speedup']:.2f}{lost})"

    @property
    def choice(self) -> str:
        """The winner's name in `table`."""
        return self._chosen["name"]

    @property
    def table(self) -> pd.DataFrame:
        """A row for each candidate, as measured in the search.

        It has the `fate`; `median_ms` for all the examples; the `speedup` over the original, within `low` to
        `high` if the two met in the final race; the `error` over the largest output; the metric's `drop` with
        its 95% interval; its `expected_drop` by the original's own probabilities; and `setup_s`, the time to
        build it and check it.
        """
        import pandas as pd

        return pd.DataFrame(self._rows, columns=_COLUMNS.split())

    def plot(self) -> Figure:
        """Each candidate's time, with its fate."""
        from workbench.start.optimizing.plot import candidates_figure

        return candidates_figure(self.table)

    def save(self, folder: str | Path) -> Path:
        """Write a new or empty folder for `load_optimized`, whole or not at all. Nothing is pickled."""
        return write_saved(self._saved, folder, partial(shutil.copytree, self._root / GRAPH))

    @property
    def _chosen(self) -> dict[str, Any]:
        return next(row for row in self._rows if row["fate"] == CHOSEN)

    def _warn_beyond(self, call: Call) -> None:
        for (path, axis), size in self._layout.beyond(self._layout.arrays(call)).items():
            least, most = self._layout.sizes[path][axis]
            lowest, highest = self._warned_sizes.get((path, axis), (least, most))
            if not lowest <= size <= highest:
                self._warned_sizes[path, axis] = min(lowest, size), max(highest, size)
                warnings.warn(
                    f"Axis {axis} of {path} has size {size}, and answers were checked from {least} to "
                    f"{most}. If the model branches on that size they may be wrong. "
                    "Give optimize such an example.",
                    stacklevel=3,
                )

    def _recheck(self, what: str) -> None:
        try:
            output = self._run(Call((), self._saved.inputs))
            error = relative_error(arrays_in(output), self._saved.outputs)
        except Exception as failure:
            raise WorkbenchError(f"{what} it fails on its saved example: {first_line(failure)}") from failure
        if error > _RECHECK_TOLERANCE[self._recipe.precision]:
            raise WorkbenchError(
                f"{what} its answers differ by {error:.1g} from those saved. Optimize it again."
            )


def load_optimized(folder: str | Path, model: Any = None) -> Optimized:
    """Open what `Optimized.save` wrote, or the `save` of a deployed placement.

    A runtime's model needs neither torch nor the original, and returns NumPy arrays when given them. On
    another kind of CPU it first runs its saved example, and is refused if the answers have changed.

    Args:
        folder: the saved result.
        model: the original module or its name. A result that runs in torch needs it; others fall back on it.

    Returns:
        The `Optimized`, with the table of its search.

    Example:
        >>> import numpy as np
        >>> import onnx
        >>> import workbench
        >>> text = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) {y = Neg(x)}'
        >>> onnx.save(onnx.parser.parse_model(text), "negate.onnx")
        >>> _ = workbench.optimize("negate.onnx", np.float32([1, 2]), progress=False).save("fast")
        >>> workbench.load_optimized("fast")(np.float32([3]))
        [array([-3.], dtype=float32)]
    """
    root = input_path(folder).absolute()
    saved = read_saved(root)
    recipe, is_moved = saved.recipe, saved.cpu != this_cpu()
    if recipe.backend == TORCH and model is None:
        raise WorkbenchError(
            f"{root} runs the original's code ({recipe}), so pass it: load_optimized(folder, model)."
        )
    if model is not None:
        from workbench.start.optimizing.subject import loaded

        model = loaded(model)
        if isinstance(model, Path) or (saved.weights and weights_hash(model) != saved.weights):
            raise WorkbenchError(f"{root} was made from a module with other weights than this model's.")
    result = Optimized(saved, root, model)
    if is_moved and recipe.backend != TORCH:
        result._recheck(f"{root} was saved on another kind of CPU, and here")
        warnings.warn(
            f"{root} was saved on another kind of CPU. Its answers hold here; its speed may not.",
            stacklevel=2,
        )
    return result
