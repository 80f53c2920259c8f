"""The Triton kernels that read or write tensors of cells x ticks, and so are bound by memory.

There are two loops: `to_cells` writes a cell tensor, and `to_rows` reduces one to a frame, as laid
out by `plan`. `gather`, `scatter` and `softmax` each hand one of the loops a small function.
"""
