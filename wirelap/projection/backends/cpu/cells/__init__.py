"""Kernels that stream cell tensors: each reads or writes its cells x columns once, in order.

    gather.py, scatter.py, softmax.py   the operations, each a few lines of arithmetic for one block
    blocks.py                           what that arithmetic is given, and how it reads and writes
    sweep.py                            the one loop, over tiles and blocks, that calls it
    tasks.py                            how wide the tiles are, and which thread takes what
    totals.py                           adding into rows, and merging the threads' results

docs/kernels.md defines the words, and shows how a scatter streams.
"""
