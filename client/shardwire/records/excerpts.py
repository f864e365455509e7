"""Shortens text that came with the data, so that an error which quotes it stays a sentence."""

_MOST_CHARACTERS = 200  # enough for any library's own account, which may go on to quote a record


def excerpt(text: object) -> str:
    return str(text)[:_MOST_CHARACTERS]
