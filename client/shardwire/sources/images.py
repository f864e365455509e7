"""Sources of images that are labelled by their folders."""

import json
from collections.abc import Sequence

from shardwire.sources.objects import ObjectSource
from shardwire.sources.source import Source
from shardwire.views.view import View
from shardwire_core.errors import CorruptDataError


class ImageSource(ObjectSource):
    """A source of `{"image": bytes, "label": int}`. A `concat` keeps `classes` if they agree."""

    @property
    def classes(self) -> list[str]:
        """The name of each label."""
        try:
            classes = json.loads(self._view.datasets[0].description.details.get("classes", b""))
        except (ValueError, RecursionError):
            classes = None
        if type(classes) is not list or not all(type(name) is str for name in classes):
            raise CorruptDataError(f"The description of {self.name!r} does not list its classes.")
        return classes

    def _joined(self, sources: Sequence[Source], view: View) -> Source:
        alike = all(
            isinstance(each, ImageSource) and each.classes == self.classes for each in sources
        )
        return self._over(view) if alike else super()._joined(sources, view)
