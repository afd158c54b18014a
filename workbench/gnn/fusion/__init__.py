"""Generated kernels: gathers, a function of each edge and reductions in one loop, forward and backward.

A `program` gets its `derivative` and a `schedule`. `codegen` writes each pass in LLVM's language,
`machine_code` compiles it, and `running` calls it. `reference` runs the same program on torch's operators.
"""
