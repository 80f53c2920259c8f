"""Frame files, the simulator and datasets. Importing this package does not import torch."""

from wirelap.data.frame import Frame
from wirelap.data.frame_reader import list_frames, read_frames
from wirelap.data.frame_writer import write_frames

__all__ = ["Frame", "list_frames", "read_frames", "write_frames"]
