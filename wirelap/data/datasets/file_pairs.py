"""Finding the files that a config names, and the truth file of each."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from wirelap.errors import InputError

_WILDCARD = re.compile(r"\*\*/|\*+|\?|\[[^]]+\]")


def _matches(pattern: Path) -> dict[tuple[str, ...], Path]:
    """The files, each under the text that the pattern's wildcards stand for in its name."""
    if pattern.exists():
        return {(): pattern}
    # A folder that exists is no pattern, whatever its name holds.
    root = next(folder for folder in pattern.parents if folder.exists())
    text = pattern.relative_to(root).as_posix()
    names = sorted(glob.glob(text, root_dir=root, recursive=True))  # noqa: PTH207
    if not names:
        raise InputError(f"{pattern}: no such file")
    literals = re.compile("(.*?)".join(map(re.escape, _WILDCARD.split(text))), re.DOTALL)
    found = ((literals.fullmatch(Path(name).as_posix()), name) for name in names)
    return {match.groups() if match else (name,): root / name for match, name in found}


def pair_files(patterns: Sequence[Path], truth_patterns: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Each input file with its truth file, which is the same file if there are no truth patterns.

    The nth pattern goes with the nth truth pattern, and two of their files are a pair if the
    wildcards stand for the same text: `rec-*.h5` and `tru-*.h5` pair `rec-7.h5` with `tru-7.h5`.
    """
    pairs: dict[Path, Path] = {}
    for pattern, truth_pattern in zip(patterns, truth_patterns or patterns, strict=True):
        inputs, truths = _matches(pattern), _matches(truth_pattern)
        for own, other, wanted in ((inputs, truths, truth_pattern), (truths, inputs, pattern)):
            for key in sorted(own.keys() - other.keys()):
                raise InputError(f"{own[key]} is unpaired: no file of {wanted} goes with it")
        # A file that two patterns match counts once, or it could be both held out and trained on.
        pairs |= {inputs[key].resolve(): truths[key].resolve() for key in inputs}
    return list(pairs.items())
