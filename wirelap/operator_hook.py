"""Registers wirelap's torch operators as soon as both torch and wirelap are imported.

An exported graph names those operators, so it loads only once `wirelap.projection` is imported. But
that imports torch, which takes seconds, and work on maps never needs it. So `import wirelap` calls
`install`, which waits for the program to import torch itself.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _register() -> None:
    if "wirelap.projection" not in sys.modules:  # It may be the very module that imports torch.
        import_module("wirelap.projection")


class _AfterTorch:
    """Leaves finding modules to Python's other finders, and adds `_register` to torch's import."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    if sys.modules.get("torch") is None:
        sys.meta_path.insert(0, _AfterTorch())
    else:
        _register()
