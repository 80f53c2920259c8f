"""Kernels that walk runs of cells: the sums and extremes of a coincidence."""
