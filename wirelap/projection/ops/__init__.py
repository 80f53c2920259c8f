"""The operations of a `Projector`, each with its derivatives, composed of backend primitives."""
