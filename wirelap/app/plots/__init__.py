"""Pictures of maps, frames, images and scores."""
