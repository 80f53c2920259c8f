"""The operations of a `Projector` and their derivatives, composed of the primitives in `operators`.

Tensors here are already checked, and folded to (before, rows or cells, after). A new reduction that
can be composed, as `mean` is in `scatter.py`, goes here and then works on every backend.
"""
