"""Running a layer's own `forward` so that its message passing ends up in generated kernels.

A `trace` sees every torch call. From a gather along a graph's edges onwards it hands out `stand_ins` for
tensors, and `operators` build up `values` with the `algebra`. When a real tensor is needed, `evaluation`
gives linear parts to the IR and the rest to `gnn.fusion`. What follows from the graph alone is kept as
`facts`. The `trial` decides whether all this gives the original's answer, and sooner.
"""
