"""What can be wrong with a CarbonData file. `file` adds its name, and makes errors of these."""


class Damaged(Exception):
    """The bytes contradict each other."""


class Unsupported(Exception):
    """The file may be sound, but uses something that is not read. The text names that thing."""
