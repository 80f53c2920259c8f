"""The ways to do each job without wirelap. Their indices are prepared outside the timing."""

import warnings
from functools import cached_property, partial
from importlib.util import find_spec
from math import inf

import torch
from torch.nn.functional import embedding_bag, pad

warnings.filterwarnings("ignore", ".*(beta state|in beta|Sparse invariant).*")

if find_spec("torch_scatter"):
    import torch_scatter
else:
    torch_scatter = None

BLOCK = 8192
CELLWISE_BLOCK = {"cpu": 2**17, "cuda": 2**26}  # cells x columns
NEUTRAL = {"sum": 0.0, "amax": -inf, "amin": inf}
COMBINE = {"sum": torch.add, "prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}


def wrapped(peers, around):
    """`around(peer, x)` in place of each peer."""
    return {name: partial(around, peer) for name, peer in peers.items()}


def kept_apart(out):
    """The backward of `scatter_reduce_` needs each call's own result."""
    return out.clone() if out.requires_grad else out


def on_one_thread(function, x):
    """Many small operations can lose more in waking threads than they gain."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return function(x)
    finally:
        torch.set_num_threads(threads)


class Peers:
    """Each method returns {name: function} for a (K, N) index and `dim` -2 or -1."""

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

        def run(x):
            x = x.movedim(self.dim, 0)
            y = function(x.flatten(1).contiguous())
            return y.unflatten(1, x.shape[1:]).movedim(0, self.dim).contiguous()

        return run

    def _reduce_into(self, out, rows, values, reduce):
        return out.scatter_reduce(self.dim, self._along(rows).expand_as(values), values, reduce)

    @cached_property
    def _by_row(self):
        """Where each row's entries start, and then their cells and their places in the index."""
        rows, order = self.index.flatten().int().sort(stable=True)
        starts = torch.searchsorted(rows, torch.arange(self.size + 1, device=rows.device))
        return starts.int(), (order % self.index.shape[1]).int(), order

    def _matrix(self, starts, columns, width, dtype, weights):
        if weights is None:
            weights = torch.ones(len(columns), dtype=dtype, device=columns.device)
        return torch.sparse_csr_tensor(starts, columns, weights.detach(), (len(starts) - 1, width))

    def _averaged(self, sums):
        counts = self._along(self.index.flatten().bincount(minlength=self.size).clamp_min(1))
        return wrapped(sums, lambda total, x: total(x) / counts)

    def _weighted(self, values, weights, k):
        return values if weights is None else values * self._along(weights[k])

    def scatter(self, reduce, dtype=torch.float32, mask=None, weights=None, listed=False):
        if reduce == "mean":
            return self._averaged(self.scatter("sum", dtype))
        fill = NEUTRAL[reduce]

        def by_planes(accumulate):
            def run(values):
                out = self._frame(values[0] if listed else values, fill)
                for k, rows in enumerate(self.index):
                    plane = self._weighted(values[k] if listed else values, weights, k)
                    out = kept_apart(out)
                    accumulate(out, rows, plane)
                return out

            return run

        def expanded(out, rows, values):
            out.scatter_reduce_(self.dim, self._along(rows).expand_as(values), values, reduce)

        def indexed(out, rows, values):
            if reduce == "sum":
                out.index_add_(self.dim, rows, values)
            else:
                out.index_reduce_(self.dim, rows, values, reduce)

        def extension(out, rows, values):
            torch_scatter.scatter(values, rows, self.dim, out, reduce=reduce.lstrip("a"))

        peers = {"scatter_reduce_": expanded, "index_add_/index_reduce_": indexed}
        if torch_scatter:
            peers["torch_scatter"] = extension
        peers = {name: by_planes(accumulate) for name, accumulate in peers.items()}
        if not listed:
            peers |= self._sorted_scatter(reduce, dtype, weights)
        if mask is not None:
            mask = self._along(mask) if mask.ndim == 1 else mask
            peers = wrapped(peers, lambda peer, x: peer(torch.where(mask, x, fill)))
        return self._with_compiled(peers, "scatter_reduce_")

    def _sorted_scatter(self, reduce, dtype, weights):
        starts, cells, order = self._by_row
        fixed = None if weights is None else weights.detach().flatten()[order]

        def bags(values):
            learned = weights is not None and weights.requires_grad
            each = weights.flatten()[order] if learned else fixed
            mode = reduce.lstrip("a")
            return embedding_bag(cells, values, starts[:-1], mode=mode, per_sample_weights=each)

        peers = {} if reduce == "amin" else {"embedding_bag": self._rows_first(bags)}
        if weights is not None and weights.requires_grad:
            return peers
        matrix = self._matrix(starts, cells, self.index.shape[1], dtype, fixed)
        if reduce == "sum" and dtype.itemsize > 2:
            peers["CSR sparse.mm"] = self._rows_first(lambda x: matrix @ x)
            if self.dim == -1 and self.index.is_cuda:
                peers["CSR sparse.mm, transposed"] = lambda x: (matrix @ x.T).T.contiguous()
        elif not self.index.is_cuda:
            peers["CSR sparse.mm"] = self._rows_first(lambda x: torch.sparse.mm(matrix, x, reduce))
        return peers

    def gather(self, dtype=torch.float32, combine="sum", weights=None):
        if combine == "mean":
            return wrapped(self.gather(dtype), lambda total, x: total(x / len(self.index)))
        bags = self.index.T.contiguous().int()
        starts = torch.arange(len(bags) + 1, device=bags.device, dtype=torch.int32) * bags.shape[1]
        each = None if weights is None else weights.T.contiguous()
        learned = weights is not None and weights.requires_grad

        def selected(x):
            out = self._weighted(x.index_select(self.dim, self.index[0]), weights, 0)
            for k in range(1, len(self.index)):
                plane = self._weighted(x.index_select(self.dim, self.index[k]), weights, k)
                out = COMBINE[combine](out, plane, out=None if out.requires_grad else out)
            return out

        def bagged(x):
            own = weights.T.contiguous() if learned else each
            return embedding_bag(bags, x, mode=combine.lstrip("a"), per_sample_weights=own)

        peers = {"index_select": selected}
        if combine in ("sum", "amax"):
            peers["embedding_bag"] = self._rows_first(bagged)
        if combine == "sum" and dtype.itemsize > 2 and not learned:
            flat = None if each is None else each.flatten()
            matrix = self._matrix(starts, bags.flatten(), self.size, dtype, flat)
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

    def cellwise(self, fn, written_out, columns):
        """The sum of `fn`. `written_out` is `fn` with no matrix product, so that Inductor fuses
        it whole; it takes (cells, columns). Compiled as it stands, `fn` is no faster than eager.
        """
        block = max(256, CELLWISE_BLOCK[self.index.device.type] // columns)
        peers = {"eager in blocks": self.there_and_back(fn, "sum", block // 2)}
        if not self.compile:
            return peers
        # Blocks of one length are compiled once. Their spare cells lie on a spare row.
        count = -(-self.index.shape[1] // block)
        padded = pad(self.index, (0, -self.index.shape[1] % count), value=self.size)
        blocks = [index.contiguous() for index in padded.chunk(count, 1)]
        torch.compiler.reset()
        # On several CPU threads a compiled scatter adds atomically, and takes eight times as long.
        whole = self.index.is_cuda or torch.get_num_threads() == 1
        of_cells = torch.compile(written_out, dynamic=False, disable=whole)

        @torch.compile(dynamic=False, disable=not whole)
        def one_block(x, index):
            values = of_cells(*(x.index_select(0, rows) for rows in index))
            out = torch.zeros_like(x)
            for rows in index:
                out.scatter_add_(0, rows[:, None].expand_as(values), values)
            return out

        def compiled(x):
            x = pad(x, (0, 0, 0, 1))
            wide = torch.promote_types(x.dtype, torch.float32)
            total = torch.zeros_like(x, dtype=wide)
            for index in blocks:
                total += one_block(x, index)
            return total[:-1].to(x.dtype)

        return peers | {"torch.compile in blocks": self._rows_first(compiled)}

    @cached_property
    def _partners(self):
        """For each channel, the other two rows of its cells."""
        starts, _, order = self._by_row
        others = (self.index.roll(shift, 0).flatten()[order].int() for shift in (1, 2))
        return list(zip(*(rows.split(starts.diff().tolist()) for rows in others), strict=True))

    def _by_channel(self, reduce, combine):
        """One channel's pairs stay in the cache. The frame is (rows, columns)."""
        partners = self._partners

        def run(x):
            signed = (reduce, combine) == ("amax", "prod") and bool(x.min() < 0)
            results = []
            for own, (first, second) in zip(x, partners, strict=True):
                a, b = x.index_select(0, first), x.index_select(0, second)
                pairs = a.mul_(b) if combine == "prod" else a.add_(b)
                if not len(pairs):
                    results.append(pairs.sum(0))
                elif signed:
                    results.append(pairs.mul_(own).amax(0))
                else:
                    results.append(COMBINE[combine](own, getattr(pairs, reduce)(0)))
            return torch.stack(results)

        return self._rows_first(run)

    def mp3(self, reduce, combine="prod"):
        if reduce == "mean":
            return self._averaged(self.mp3("sum"))

        def triple(u, v, w):
            return COMBINE[combine](COMBINE[combine](u, v), w)

        by_channel = self._by_channel(reduce, combine)
        peers = {
            "channel by channel, one thread": partial(on_one_thread, by_channel),
            "channel by channel": by_channel,
            "eager": self.there_and_back(triple, reduce),
            "eager in blocks": self.there_and_back(triple, reduce, BLOCK),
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

    def active(self):
        """The cells of the lit pairs, in order of batch and tick."""

        def selected(hits):
            u, v, w = (hits.index_select(self.dim, rows) for rows in self.index)
            return (u & v & w).movedim(self.dim, -1).nonzero()[:, -1]

        return {"index_select, nonzero": selected}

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
