"""The one exception that the commands show without a traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the key or the file, and the mend."""
