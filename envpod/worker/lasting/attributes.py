"""The plain twin of attributes.pyx, whose work changes only speed and cannot be done in Python."""


def make_quick(env: object) -> None:
    pass
