from wirelap.projection.backends.reference import *  # noqa: F403
