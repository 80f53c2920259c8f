"""Frame files, the simulator and datasets. Importing this package does not import torch."""

from wirelap.data.frame import Frame
from wirelap.data.frames.reader import list_frames, read_frames
from wirelap.data.frames.writer import write_frames

__all__ = ["Frame", "list_frames", "read_frames", "write_frames"]
