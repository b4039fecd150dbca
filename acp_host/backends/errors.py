"""What goes wrong in choosing a backend."""


class SpecError(ValueError):
    """The spec names no usable backend."""
