"""The ways to do each job without wirelap. Their indices are prepared outside the timing."""

import warnings
from functools import cached_property
from importlib.util import find_spec
from math import inf

import torch
from torch.nn.functional import embedding_bag

warnings.filterwarnings("ignore", ".*(beta state|in beta|Sparse invariant).*")

if find_spec("torch_scatter"):
    import torch_scatter
else:
    torch_scatter = None

BLOCK = 8192


class Peers:
    """Each method returns {name: function} for a (K, N) index and tensors of two axes."""

    def __init__(self, index, size, dim, compile=True):
        self.index, self.size, self.dim, self.compile = index, size, dim, compile

    def _with_compiled(self, peers, name):
        if self.compile:
            torch.compiler.reset()
            peers["torch.compile"] = torch.compile(peers[name], dynamic=False)
        return peers

    def _along(self, vector):
        return vector[:, None] if self.dim == -2 else vector

    def _frame(self, like, fill):
        shape = list(like.shape)
        shape[self.dim] = self.size
        return like.new_full(shape, fill)

    def _rows_first(self, function):
        """Adapt a function of (rows, ticks) to this layout."""
        return function if self.dim == -2 else lambda x: function(x.T.contiguous()).T.contiguous()

    def _reduce_into(self, out, rows, values, reduce):
        return out.scatter_reduce(self.dim, self._along(rows).expand_as(values), values, reduce)

    @cached_property
    def _by_row(self):
        rows, order = self.index.flatten().sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(self.size + 1, device=rows.device))
        return starts.int(), (order % self.index.shape[1]).int()

    def _matrix(self, starts, columns, width, dtype):
        ones = torch.ones(len(columns), dtype=dtype, device=columns.device)
        return torch.sparse_csr_tensor(starts, columns, ones, (len(starts) - 1, width))

    def scatter(self, reduce, dtype=torch.float32, mask=None):
        fill = 0.0 if reduce == "sum" else -inf
        starts, cells = self._by_row

        def expanded(values):
            out = self._frame(values, fill)
            for rows in self.index:
                out.scatter_reduce_(self.dim, self._along(rows).expand_as(values), values, reduce)
            return out

        def indexed(values):
            out = self._frame(values, fill)
            for rows in self.index:
                if reduce == "sum":
                    out.index_add_(self.dim, rows, values)
                else:
                    out.index_reduce_(self.dim, rows, values, reduce)
            return out

        def extension(values):
            out = self._frame(values, fill)
            for rows in self.index:
                torch_scatter.scatter(values, rows, self.dim, out, reduce=reduce.lstrip("a"))
            return out

        def bags(values):
            return embedding_bag(cells, values, starts[:-1], mode=reduce.lstrip("a"))

        peers = {"scatter_reduce_": expanded, "index_add_/index_reduce_": indexed}
        peers["embedding_bag"] = self._rows_first(bags)
        matrix = self._matrix(starts, cells, self.index.shape[1], dtype)
        if reduce == "sum" and dtype.itemsize > 2:
            peers["CSR sparse.mm"] = self._rows_first(lambda x: matrix @ x)
            if self.dim == -1 and self.index.is_cuda:
                peers["CSR sparse.mm, transposed"] = lambda x: (matrix @ x.T).T.contiguous()
        elif not self.index.is_cuda:
            peers["CSR sparse.mm"] = self._rows_first(lambda x: torch.sparse.mm(matrix, x, reduce))
        if torch_scatter:
            peers["torch_scatter"] = extension
        if mask is not None:
            peers = {n: lambda x, f=f: f(torch.where(mask, x, fill)) for n, f in peers.items()}
        return self._with_compiled(peers, "scatter_reduce_")

    def gather(self, dtype=torch.float32):
        bags = self.index.T.contiguous().int()
        starts = torch.arange(len(bags) + 1, device=bags.device, dtype=torch.int32) * bags.shape[1]
        matrix = self._matrix(starts, bags.flatten(), self.size, dtype)

        def selected(x):
            out = x.index_select(self.dim, self.index[0])
            for rows in self.index[1:]:
                out += x.index_select(self.dim, rows)
            return out

        peers = {
            "index_select": selected,
            "embedding_bag": self._rows_first(lambda x: embedding_bag(bags, x, mode="sum")),
        }
        if dtype.itemsize > 2:
            peers["CSR sparse.mm"] = self._rows_first(lambda x: matrix @ x)
        return self._with_compiled(peers, "index_select")

    def planes(self):
        def selected(x):
            return [x.index_select(self.dim, rows) for rows in self.index]

        return self._with_compiled({"index_select": selected}, "index_select")

    def there_and_back(self, fn, reduce, block=None):
        def run(x):
            out = self._frame(x, 0.0 if reduce == "sum" else -inf)
            for index in self.index.split(block or self.index.shape[1], 1):
                values = fn(*(x.index_select(self.dim, rows) for rows in index))
                for rows in index:
                    out = self._reduce_into(out, rows, values, reduce)
            return out

        return run

    def mp3(self, reduce):
        def product(u, v, w):
            return u * v * w

        peers = {
            "eager": self.there_and_back(product, reduce),
            "eager in blocks": self.there_and_back(product, reduce, BLOCK),
        }
        return self._with_compiled(peers, "eager")

    def hits(self):
        """Wire-Cell SPNG's method, 64 ticks at a time to fit in memory."""

        def some_ticks(hits):
            x = hits.to(torch.uint8)
            u, v, w = (x.index_select(self.dim, rows) for rows in self.index)
            mp2 = torch.zeros_like(x)
            for rows, others in zip(self.index, (v & w, u & w, u & v), strict=True):
                mp2.index_reduce_(self.dim, rows, others, "amax")
            return (mp2 & x).bool()

        ticks = -3 - self.dim
        return {"SPNG": lambda x: torch.cat([some_ticks(p) for p in x.split(64, ticks)], ticks)}

    def softmax(self, plane, entropy=False):
        rows, dim = self.index[plane], self.dim

        def eager(x):
            peak = self._reduce_into(self._frame(x, -inf), rows, x.detach(), "amax")
            shifted = x - peak.index_select(dim, rows)
            exp = shifted.exp()
            total = self._reduce_into(self._frame(x, 0.0), rows, exp, "sum")
            if not entropy:
                return exp / total.index_select(dim, rows)
            total = total.clamp_min(1)
            moment = self._reduce_into(self._frame(x, 0.0), rows, exp * shifted, "sum")
            return total.log() - moment / total

        def extension(x):
            p = torch_scatter.scatter_softmax(x, rows, dim)
            if entropy:
                return torch_scatter.scatter_sum(torch.special.entr(p), rows, dim, None, self.size)
            return p

        peers = {"eager": eager, **({"torch_scatter": extension} if torch_scatter else {})}
        return self._with_compiled(peers, "eager")
