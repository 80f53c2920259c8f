"""A private name of torch's or Numba's that has gone costs time or memory, and gives one warning.

The libraries need their own names, so each is hidden from wirelap's code alone.
"""

import ast
import importlib
import re
import sys
import warnings
from contextlib import contextmanager
from functools import partial
from inspect import getattr_static
from operator import attrgetter
from pathlib import Path

import numba
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

import wirelap as wl
from tests.projection import oracle
from wirelap.projection import torch_private
from wirelap.projection.backends import compiling, runs
from wirelap.projection.cellwise import NotFusedWarning, tape

INDEX = oracle.random_index()


def looked_for(module, library):
    """The names that a module's source gives to `has`."""
    calls = [
        x for x in ast.walk(ast.parse(Path(module.__file__).read_text())) if type(x) is ast.Call
    ]
    lists = [x.args for x in calls if ast.unparse(x.func) == "has"]
    return [n for x, names, _ in lists if ast.unparse(x) == library for n in names.value.split()]


@contextmanager
def hidden(owner, name):
    """Make an attribute of a module, a class or an object's kind missing to wirelap."""
    is_class = isinstance(owner, type)
    value = getattr_static(owner, name, None)

    class Gone:
        def __get__(self, instance, kind=None):
            if sys._getframe(1).f_globals["__name__"].startswith("wirelap"):
                raise AttributeError(name)
            if instance is not None and name in vars(instance):
                return vars(instance)[name]
            return value.__get__(instance, kind) if hasattr(value, "__get__") else value

        def __set__(self, instance, new):
            vars(instance)[name] = new

    with pytest.MonkeyPatch.context() as patch:
        if is_class:
            patch.setattr(owner, name, Gone(), raising=False)
        else:
            kind = type(owner)
            owner.__class__ = type(kind.__name__, (kind,), {name: Gone()})
        try:
            yield
        finally:
            if not is_class:
                owner.__class__ = kind


@contextmanager
def without(module, owner, name):
    """Import a module anew without the name. It must be warned of once, and nothing else."""
    before = dict(vars(module))
    try:
        with hidden(owner, name), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            warnings.simplefilter("ignore", NotFusedWarning)
            warnings.filterwarnings("ignore", "`torch.jit")  # It is deprecated.
            importlib.reload(module)
            yield
    finally:
        vars(module).update(before)
        tape._known.cache_clear()
    assert [name in str(warning.message) for warning in said] == [True]


def located(library, path):
    *parents, name = path.split(".")
    return attrgetter(".".join(parents))(library) if parents else library, name


def uses(gather, scatter, cellwise):
    """Values and derivatives, in each of the ways that a private name tells apart."""
    torch.manual_seed(0)
    x, tangent = torch.randn(2, 23, 5, dtype=torch.float64)
    net = nn.Sequential(nn.Linear(3, 2), nn.SiLU(), nn.Linear(2, 1)).double()

    def there_and_back(x):
        return scatter(gather(x)[0] * gather(x)[1])

    pulled = torch.func.grad(lambda x: there_and_back(x).square().sum())(x)
    found = [there_and_back(x), pulled, torch.vmap(there_and_back)(torch.stack([x, tangent]))]
    y = cellwise(lambda *p: net(torch.stack(p, -1))[..., 0], there_and_back(x.requires_grad_()))
    return [*found, y, *torch.autograd.grad(y, [x, *net.parameters()], tangent)]


@pytest.mark.parametrize("path", looked_for(torch_private, "torch"))
def test_without_a_name_of_torchs(path, any_size):
    proj = wl.Projector.from_cells_chans(INDEX, 23)
    importlib.import_module("torch._decomp")
    gather, scatter = partial(oracle.gather, INDEX), partial(oracle.scatter, INDEX, 23)
    expected = uses(gather, scatter, lambda fn, x: scatter(fn(*gather(x))))
    with without(torch_private, *located(torch, path)):
        torch_private.decomposition("silu", "default")  # These are looked for on first use.
        torch_private.tracer()
        torch_private.inline_calls(torch.jit._trace.trace(torch.neg, torch.ones(1)).graph)
        torch.testing.assert_close(uses(proj.gather, proj.scatter, proj.cellwise), expected)
        # There is no forward mode, and a tangent must not be dropped in silence.
        with forward_ad.dual_level(), pytest.raises(NotImplementedError):
            proj.gather(forward_ad.make_dual(*torch.ones(2, 23, 5)))


def test_a_function_that_cannot_be_tested_sees_all_the_cells_at_once():
    proj, x = wl.Projector.from_cells_chans(INDEX, 23), torch.rand(23, 5)
    with without(torch_private, torch.Tensor, "_version"):
        ours = proj.cellwise(lambda u, v, w: u.softmax(0), x, block=16)
    torch.testing.assert_close(ours, oracle.scatter(INDEX, 23, x[INDEX[0]].softmax(0)))


def test_a_plain_call_has_torch_inspect_no_signature(monkeypatch):
    proj, x = wl.Projector.from_cells_chans(INDEX, 23), torch.rand(23, 5, requires_grad=True)
    proj.gather(x, "sum")  # which compiles
    monkeypatch.delattr("inspect.signature")
    assert proj.gather(x, "sum").requires_grad


def test_without_torchs_map_a_loop_is_unrolled():
    a, b = torch.randn(2, 3, 3)
    with without(torch_private, torch._higher_order_ops, "map"):
        torch.testing.assert_close(torch_private.mapped(torch.matmul, a, b), a @ b)


@pytest.mark.parametrize(
    "path", [*looked_for(compiling, "numba"), "core.registry.CPUDispatcher._cache"]
)
def test_without_a_name_of_numbas(path, monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    with without(compiling, *located(numba, path)):
        double = compiling.helper(lambda x: 2 * x)
        kernel = compiling.kernel(lambda x: double(x) + 1, module=runs.__name__)
        assert kernel(20) == 41 and compiling.register_bytes() in (32, 64)


@pytest.mark.parametrize("module, library", [(torch_private, "torch"), (compiling, "numba")])
def test_every_private_attribute_is_looked_for(module, library):
    known = {part for path in looked_for(module, library) for part in path.split(".")}
    tree = ast.parse(Path(module.__file__).read_text())
    used = {
        x.attr for x in ast.walk(tree) if type(x) is ast.Attribute and re.match("_[^_]", x.attr)
    }
    assert used - known <= {"_cache", "_impl", "_name"}  # the first is above; the others are ours
