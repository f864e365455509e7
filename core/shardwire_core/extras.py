"""Names the install command for an optional package that is missing."""

import importlib.util


def require(module: str, extra: str | None = None) -> None:
    """Raises ModuleNotFoundError unless `module`, which comes with `extra`, can be imported."""
    if "." in module:  # looking for it imports its parent
        require(module.rpartition(".")[0], extra)
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"This part of shardwire needs {module}, which is not installed. "
            f"In shardwire's folder, run: pip install '.[{extra or module}]'",
            name=module,
        )
