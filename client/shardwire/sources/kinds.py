"""The table of the kinds of record. A description names its kind, and no format matters here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shardwire.records import DatasetDecoder
from shardwire.records.byte_strings import BytesDecoder
from shardwire.records.images import ImageDecoder
from shardwire.records.json_lines import JsonDecoder
from shardwire.records.mds import MdsDecoder, column_encodings
from shardwire.records.objects import ObjectDecoder
from shardwire.records.parts import PartsDecoder, bytes_in
from shardwire.records.pickles import PickleDecoder
from shardwire.records.tokens import TokenDecoder
from shardwire.records.traits import Traits
from shardwire.sources.images import ImageSource
from shardwire.sources.objects import ObjectSource
from shardwire.sources.source import Source
from shardwire.sources.tokens import TokenSource
from shardwire.transport import Transport
from shardwire.views.damage import OnDamage
from shardwire.views.dataset import DatasetView
from shardwire_core.errors import ConfigError
from shardwire_core.extras import require
from shardwire_protos.description import Description


@dataclass(frozen=True)
class Kind(Traits):
    decoder: Callable[[Description, bool], DatasetDecoder]  # also given `allow_pickle`
    source: Callable[[DatasetView], Source] = Source


def _bytes() -> Kind:
    return Kind(lambda description, _: BytesDecoder(description), raw=BytesDecoder, length=len)


def _objects() -> Kind:
    return Kind(lambda *_: ObjectDecoder(), ObjectSource, length=lambda record: len(record.data))


def _images() -> Kind:
    return Kind(lambda *_: ImageDecoder(), ImageSource, length=lambda record: len(record["image"]))


def _mds() -> Kind:
    return Kind(
        MdsDecoder, lenient=partial(MdsDecoder, placeholders=True), columns=column_encodings
    )


def _tokens() -> Kind:
    return Kind(
        lambda description, _: TokenDecoder(description),
        TokenSource,
        length=lambda record: len(record["input_ids"]),
        unit="tokens",
    )


def _rows() -> Kind:
    """Imports pyarrow only for a table: it is optional, and slow to load."""
    require("pyarrow", "tables")
    from shardwire.records.tables import TableDecoder, as_streams, column_types, data_bytes
    from shardwire.sources.tables import TableSource

    return Kind(
        lambda description, _: TableDecoder(description),
        TableSource,
        raw=lambda _: as_streams,
        data_bytes=data_bytes,
        columns=column_types,
    )


KINDS: dict[str, Callable[[], Kind]] = {
    "bytes": _bytes,
    "image": _images,
    "json": lambda: Kind(lambda description, _: JsonDecoder(description)),
    "mds": _mds,
    "object": _objects,
    "parts": lambda: Kind(lambda description, _: PartsDecoder(description), length=bytes_in),
    "pickle": lambda: Kind(PickleDecoder, lenient=partial(PickleDecoder, placeholders=True)),
    "rows": _rows,
    "tokens": _tokens,
}


def source_for(
    description: Description,
    transport: Transport,
    allow_pickle: bool,
    servers: object = None,
    on_damage: OnDamage | None = None,
    folder: str = "",
) -> Source:
    """Makes the source of a whole dataset. `servers` are those that it is read from, if any."""
    make_decoder = partial(decoder_for, allow_pickle=allow_pickle)
    view = DatasetView(
        description, transport, make_decoder, _kind_of, servers or transport, on_damage, folder
    )
    return _kind_of(description).source(view)


def decoder_for(description: Description, allow_pickle: bool) -> DatasetDecoder:
    return _kind_of(description).decoder(description, allow_pickle)


def _kind_of(description: Description) -> Kind:
    if description.kind not in KINDS:
        raise ConfigError(
            f"The dataset {description.name!r} has records of the kind {description.kind!r}, which "
            "this shardwire does not know; run the same release on the server and here."
        )
    return KINDS[description.kind]()
