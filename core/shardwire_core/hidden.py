"""Finds the hidden file or folder that a link with a visible name leads to."""

import os


def hidden_part(path: str, root: str) -> str | None:
    """Returns the first hidden file or folder on the way from `root` down to `path`, if any.

    Both are real paths. Kubernetes mounts each key of a volume as `name -> ..data/name`, so the
    folder that a `..data` link beside it points to does not count as hidden.
    """
    folder = root
    for name in path.removeprefix(root).split("/"):
        parent, folder = folder, os.path.join(folder, name)
        if name.startswith(".") and not (
            os.path.islink(current := os.path.join(parent, "..data"))
            and os.path.realpath(current) == folder
        ):
            return folder
    return None
