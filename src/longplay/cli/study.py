"""The flags of `longplay study`."""


def study() -> None:
    """Not built yet."""
    raise NotImplementedError
