"""Errors about images. Nothing here needs the extra."""


class BadImageError(Exception):
    """Its text is a clause about the image."""
