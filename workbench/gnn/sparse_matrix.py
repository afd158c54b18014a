"""A pattern with values."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from workbench.gnn.pattern import Loops, Pattern, as_constants, build_pattern


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    pattern: Pattern
    values: Tensor | None = None  # in the pattern's order; None is all ones

    @classmethod
    def from_edges(cls, pattern: Pattern, weights: Tensor | None) -> SparseMatrix:
        """From weights in the order of the edges that the pattern was built from."""
        return cls(pattern, None if weights is None else weights.index_select(0, pattern.origin))

    @property
    def requires_grad(self) -> bool:
        return self.values is not None and self.values.requires_grad

    def transposed(self) -> SparseMatrix:
        if self.requires_grad:
            return SparseMatrix.from_edges(self.pattern.transposed, self.values)
        return self._kept_transpose

    @cached_property
    def _kept_transpose(self) -> SparseMatrix:
        with as_constants():
            return SparseMatrix.from_edges(self.pattern.transposed, self.values)

    def values_like(self, like: Tensor) -> Tensor:
        return like.new_ones(self.pattern.entries) if self.values is None else self.values

    def row_sums(self, like: Tensor) -> Tensor:
        if self.values is None:
            return self.pattern.degrees.to(like.dtype)
        return like.new_zeros(self.pattern.shape[0]).index_add(0, self.pattern.rows, self.values)

    def plus_diagonal(self, diagonal: Tensor) -> SparseMatrix:
        pattern = build_pattern(self.pattern.rows, self.pattern.columns, self.pattern.shape, Loops.ADD)
        return SparseMatrix.from_edges(pattern, torch.cat([self.values_like(diagonal), diagonal]))

    def to_dense(self) -> Tensor:
        assert self.values is not None
        places = (self.pattern.rows, self.pattern.columns)
        return self.values.new_zeros(self.pattern.shape).index_put(places, self.values, accumulate=True)

    def to_torch(self, dtype: torch.dtype) -> Tensor:
        """As torch's CSR tensor, without gradients."""
        if dtype not in self._torch_forms:
            with as_constants(), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
                values = self.values_like(self.pattern.columns).detach().to(dtype)
                self._torch_forms[dtype] = torch.sparse_csr_tensor(
                    self.pattern.indptr,
                    self.pattern.columns,
                    values,
                    self.pattern.shape,
                    check_invariants=False,
                )
        return self._torch_forms[dtype]

    @cached_property
    def _torch_forms(self) -> dict[torch.dtype, Tensor]:
        return {}
