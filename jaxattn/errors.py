"""The errors that a user can cure. The command line prints them without a traceback."""


class InputError(ValueError):
    """A value, file or setting is wrong. The message names it and says what to do."""


class UnsupportedError(InputError):
    """The kernel family that was asked for cannot serve the call on this device."""


class CheckpointError(InputError):
    """A checkpoint cannot be read, converted or written."""
