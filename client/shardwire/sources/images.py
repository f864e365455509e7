"""Sources of images that are labelled by their folders."""

import json

from shardwire.sources.objects import ObjectSource
from shardwire_core.errors import CorruptDataError


class ImageSource(ObjectSource):
    """A source of `{"image": bytes, "label": int}`. `map` keeps `classes` and `keys`."""

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        try:
            classes = json.loads(self._dataset.description.details.get("classes", b""))
        except (ValueError, RecursionError):
            classes = None
        if type(classes) is not list or not all(type(name) is str for name in classes):
            raise CorruptDataError(f"The description of {self.name!r} does not list its classes.")
        return classes
