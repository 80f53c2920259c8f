"""Kernels that stream cell tensors: gather, scatter and softmax."""
