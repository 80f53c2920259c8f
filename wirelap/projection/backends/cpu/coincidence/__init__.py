"""Kernels that walk runs of cells: a coincidence, without ever making a cell tensor.

For each row, they join `frame[a] * frame[b]` over its cells, whose other two rows are a and b.
With `combine="sum"`, read `+` for that product throughout.

    plan.py       once for an index: turns its cells into runs, bundles and visits, an `Order`
    tasks.py      the one loop over tiles of columns, and which thread takes what
    tables.py     for each tile: copies it from the frame, and works out its windows
    walk.py       for each tile: goes through the visits, and joins the products into totals
    sums.py       sums of products, and the bool coincidence
    extremes.py   the greatest and least products
    winners.py    the cells that have those, and the gradient of an amax
    max_plus.py   the greatest sums in training, and their gradient

The last four are the operations. `cpu/__init__.py` calls them, and each hands its arithmetic for
one tile to the loop in `tasks.py`. `backends/runs.py` finds single runs, for CUDA too.

docs/kernels.md defines the words, and shows how a coincidence walks its runs.
"""
