"""Defines the base class of the errors that the command prints without a traceback."""


class HopejaxError(Exception):
    """An error that the user can fix, such as an invalid argument or an unreadable file.

    Examples:
        >>> from hopejax.config import load_config
        >>> try:
        ...     load_config("quickstart", epochs=0)
        ... except HopejaxError as error:
        ...     print(error)
        config.epochs must be > 0, got 0.
    """
