"""Writes docs/reference.md from the signatures and docstrings: `python -m tests.reference`."""

import dataclasses
import inspect
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path

import typer

import wirelap as wl
from wirelap.app.main import app

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"

# By topic and its page: the names of `wirelap`, and those that are imported from a module of it.
TOPICS = {
    ("Maps", "maps.md"): "build load CellMap Detector DetectorConfig plot_map geometry.CoarseMap "
    "geometry.Face geometry.write_wires",
    ("Projection", "projection.md"): "PersistentIndex Projector projection.Coincidence ActiveCells "
    "step portable NotFusedWarning",
    ("Frames", "frames.md"): "read_frames write_frames data.list_frames Frame plot_frame check "
    "imaging.fit.verdict.Verdict",
    ("Simulation", "simulation.md"): "data.simulator.Simulator "
    "data.simulator.SimulationConfig data.simulator.Truth",
    ("Imaging", "imaging.md"): "Imager Image",
    ("Learning in the cell view", "learning.md"): "CellConv CoarsePool match_hits "
    "imaging.hits.SpacePoints",
    ("Training", "training.md"): "load_run models.runs.Run models.runs.load_weights "
    "configs.training.TrainingConfig configs.training.DataConfig configs.training.ModelConfig "
    "data.datasets.SimulatedEvents data.datasets.FileEvents data.datasets.Sample "
    "models.networks.build_network models.networks.PlaneUNet models.networks.StackedUNet "
    "models.networks.CrossPlaneNet models.networks.CellwiseNet "
    "models.networks.CellConvNet models.unet.GroupUNets "
    "models.loss.SignalLoss models.metrics.Scores",
    ("Export", "wirecell.md"): "models.export.export models.wirecell.row_order "
    "models.wirecell.settings models.wirecell.sigproc_settings",
    ("Errors", "projection.md#errors-and-limits"): "InputError",
}
# Methods that only other layers call, and classes that users get but never construct.
INTERNAL = {"of_pairs", "drifted", "ActiveCells", "Run"}
NAMES = " ".join(TOPICS.values()).split()


def summary(thing):
    """The first paragraph of its own docstring, on one line."""
    text = inspect.cleandoc(thing.__doc__ or "").split("\n\n")[0]
    return " ".join(text.split()).replace("|", r"\|")


def arguments(function):
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in given])
    return re.sub(r"<function .*? at \w+>", "...", str(bare)).replace("'", '"')


def members(kind):
    """The class's own public methods and properties. One with no docstring overrides another."""
    for name, member in vars(kind).items():
        if (name[0] == "_" and name != "__getitem__") or name in INTERNAL or not member.__doc__:
            continue
        if isinstance(member, property | cached_property):
            yield f".{name}", summary(member)
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            shown = {"__getitem__": "[...]", "forward": arguments(getattr(kind, name))}
            yield shown.get(name, f".{name}{arguments(getattr(kind, name))}"), summary(member)


def entry(name):
    module, _, last = f"wirelap.{name}".rpartition(".")
    thing, title = (
        getattr(import_module(module), last),
        f"wirelap.{name}" if "." in name else f"wl.{name}",
    )
    if not inspect.isclass(thing):
        return [(title + arguments(thing), summary(thing))]
    fields = getattr(thing, "model_fields", None) or getattr(thing, "_fields", ())
    if dataclasses.is_dataclass(thing):
        fields = [field.name for field in dataclasses.fields(thing) if field.name[0] != "_"]
    text = summary(thing)
    if text and fields:
        text += " Fields: " + ", ".join(f"`{field}`" for field in fields) + "."
    elif inspect.isfunction(thing.__init__) and last not in INTERNAL:
        title += arguments(thing)
    own = [] if hasattr(thing, "model_fields") else members(thing)
    return [(title, text), *((last + member, its) for member, its in own)]


def entries():
    return [row for name in NAMES for row in entry(name)]


def table(head, rows):
    return "\n".join(
        [f"| {head} | Meaning |", "| --- | --- |", *(f"| `{a}` | {b} |" for a, b in rows)]
    )


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        given = [
            p.opts[0] if p.opts[0][0] == "-" else (p.metavar or p.name).upper()
            for p in command.params
        ]
        positional = " ".join(one for one in given if one[0] != "-")
        options = ", ".join(f"`{one}`" for one in given if one[0] == "-")
        text = " ".join(re.split(r"\n\s*\n", command.help)[0].split())
        yield (
            f"wirelap {name} {positional}".strip(),
            text + (f" Options: {options}." if options else ""),
        )


def page():
    parts = [
        "# Reference",
        "Every public name, after `import wirelap as wl`. `help()` has the rest of each\n"
        "docstring, and `wl.__version__` the version. This page is written by "
        "`python -m tests.reference`.",
    ]
    for (topic, link), names in TOPICS.items():
        rows = [row for name in names.split() for row in entry(name)]
        parts += [f"## [{topic}]({link})", table("Name", rows)]
    parts += [
        "## Commands",
        "`wirelap COMMAND --help` explains each option.",
        table("Command", commands()),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    assert set(wl.__all__) <= set(NAMES), set(wl.__all__) - set(NAMES)
    PAGE.write_text(page())
