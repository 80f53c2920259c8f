"""`wirelap simulate`. Importing this does not import torch."""

from pathlib import Path

from wirelap.app.progress import counted, progress
from wirelap.app.training.setup import first_map
from wirelap.configs.training import TrainingConfig
from wirelap.data import write_frames
from wirelap.data.frames.writer import ENDINGS
from wirelap.data.simulator import Simulator
from wirelap.files import check_output


def check_unread(output: Path, config: TrainingConfig) -> None:
    """Refuse an output that is a file which the config reads, to simulate or to train."""
    inputs = [Path(config.detector), config.simulation.deposits, config.training.init]
    if output.exists() and (patterns := config.data.files + config.data.truth_files):
        from wirelap.data.datasets.file_pairs import find_files, plane_files

        for pattern in patterns:
            inputs += [file for path in find_files(pattern).values() for file in plane_files(path)]
    for source in inputs:
        check_output(output, ENDINGS, source)


def write_simulation(config: TrainingConfig, events: int, output: Path) -> str:
    """Write the events with idents from 0, on the config's first anode, and say so."""
    simulator = Simulator(first_map(config), config.simulation)
    with progress("Simulating") as advance:
        idents = (advance(ident, events) or ident for ident in range(events))
        write_frames(output, map(simulator.event, idents))
    return (
        f"{output}: {counted(events, 'event')} of {len(simulator.cells.channel_ids)} channels x "
        f"{config.simulation.ticks} ticks, with the tags {', '.join(simulator.tags)}"
    )
