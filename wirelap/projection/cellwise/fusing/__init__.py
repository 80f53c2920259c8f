"""A per-cell function as one kernel, which keeps its activations in registers.

A column is one cell at one tick of one sample, with all its features. `fn` and its backward are
recorded on two cells (`probe`, `tape`) and followed element by element (`following`, `rules`). If
every column goes through the same arithmetic, and through nothing else (`translating`), that
arithmetic (`program`) is compiled and takes the place of `fn` (`fused`). `attempt` does this
on each call, and remembers a translation by its probe's `outline`.
"""
