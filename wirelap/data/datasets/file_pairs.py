"""Finding the files that a config names, and the truth file of each."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from wirelap.errors import InputError

PLANE = "{plane}"  # in a name, it stands for the 0, 1 and 2 of three files that hold a plane each
_WILDCARD = re.compile(r"\*\*/|\*+|\?|\[[^]]+\]")


def plane_files(path: Path) -> list[Path]:
    """The three files that a name with `{plane}` stands for, or else the one."""
    if PLANE not in str(path) or path.exists():
        return [path]
    return [Path(str(path).replace(PLANE, plane)) for plane in "012"]


def find_files(pattern: Path) -> dict[tuple[str, ...], Path]:
    """The files, each under the text that the pattern's wildcards stand for in its name.

    `{plane}` stays in their names.
    """
    if any(file.exists() for file in plane_files(pattern)):
        return {(): pattern}
    # A folder that exists is no pattern, whatever its name holds.
    root = next(folder for folder in pattern.parents if folder.exists())
    text, files = pattern.relative_to(root).as_posix(), {}
    literals = _WILDCARD.split(text)
    for plane in "012" if PLANE in text else "0":
        parts = (re.escape(literal.replace(PLANE, plane)) for literal in literals)
        form = re.compile("(.*?)".join(parts), re.DOTALL)
        for name in glob.glob(text.replace(PLANE, plane), root_dir=root, recursive=True):  # noqa: PTH207
            if match := form.fullmatch(Path(name).as_posix()):
                name = "".join(map(str.__add__, literals, [*match.groups(), ""]))
            files[name] = match.groups() if match else (name,)
    return {files[name]: root / name for name in sorted(files)}


def pair_files(patterns: Sequence[Path], truth_patterns: Sequence[Path]) -> list[tuple[Path, Path]]:
    """Each input file with its truth file, which is the same file if there are no truth patterns.

    The nth pattern goes with the nth truth pattern, and two of their files are a pair if the
    wildcards stand for the same text: `rec-*.h5` and `tru-*.h5` pair `rec-7.h5` with `tru-7.h5`.
    """
    pairs: dict[Path, Path] = {}
    for pattern, truth_pattern in zip(patterns, truth_patterns or patterns, strict=True):
        inputs, truths = find_files(pattern), find_files(truth_pattern)
        if not inputs or not truths:
            raise InputError(f"{truth_pattern if inputs else pattern}: no such file")
        for own, other, wanted in ((inputs, truths, truth_pattern), (truths, inputs, pattern)):
            for key in sorted(own.keys() - other.keys()):
                raise InputError(f"{own[key]} is unpaired: no file of {wanted} goes with it")
        # A file that two patterns match counts once, or it could be both held out and trained on.
        pairs |= {inputs[key].resolve(): truths[key].resolve() for key in inputs}
    return list(pairs.items())
