"""What the planes of a frame say together: its charge in 3D, and whether it fits a map."""
