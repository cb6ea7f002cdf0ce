"""Helps to search what the product prints."""


def words(shown):
    """The printed text on one line, so that a match does not depend on where it wraps."""
    return " ".join(str(shown).split())
