"""The one exception for a user's mistake."""


class DustgenError(ValueError):
    """A mistake in the input or the settings. The message says what came, what was expected and what to do."""
