"""The Triton kernels that reduce, for each row, the products of its cells' other two rows.

They never touch a cell tensor. `tables` joins each 1 to 4 consecutive rows of the frame, so that a
run of up to 4 cells is one product (see `backends/runs.py`). `sums` and `extremes` then go along
each row's runs, which `plan` holds.
"""
