"""The flags of `longplay init`."""


def init() -> None:
    """Not built yet."""
    raise NotImplementedError
