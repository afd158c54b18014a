"""How alike embeddings are, by sentence-transformers' four measures."""

from typing import Any

import numpy as np

from workbench.core.checks import one_of
from workbench.core.errors import WorkbenchError, first_line
from workbench.core.extras import require

SIMILARITIES = ("cosine", "dot", "dot_product", "euclidean", "manhattan")
_NORM_OF = {"euclidean": 2, "manhattan": 1}


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt((vectors * vectors).sum(1, keepdims=True)), 1e-12)


def similarity(name: str, first: Any, second: Any, is_pairwise: bool) -> Any:
    torch = require("torch", "chunked")
    one_of("similarity_fn_name", name, SIMILARITIES)
    try:
        first, second = (torch.atleast_2d(_as_tensor(torch, side)).float() for side in (first, second))
        if name in _NORM_OF:
            norm = _NORM_OF[name]
            return -(
                torch.norm(first - second, norm, dim=-1) if is_pairwise else torch.cdist(first, second, norm)
            )
        if name == "cosine":
            first, second = (torch.nn.functional.normalize(side, dim=1) for side in (first, second))
        return (first * second).sum(-1) if is_pairwise else first @ second.T
    except (TypeError, ValueError, RuntimeError) as error:
        raise WorkbenchError(f"similarity takes embeddings of one length: {first_line(error)}") from error


def _as_tensor(torch: Any, embeddings: Any) -> Any:
    return embeddings if torch.is_tensor(embeddings) else torch.from_numpy(np.array(embeddings))
