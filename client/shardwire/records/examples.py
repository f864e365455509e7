"""Parses `tf.train.Example` with protobuf alone, from a schema that is built here."""

import functools
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from shardwire_core.errors import CorruptDataError

_Field = descriptor_pb2.FieldDescriptorProto
# The fields of each message, numbered from 1. A star repeats one. A map is a list of its entries,
# and an Example is a SequenceExample without lists.
_MESSAGES: dict[str, dict[str, Any]] = {
    "Example": {"features": "Features", "lists": "Lists"},
    "Features": {"*entries": "Entry"},
    "Entry": {"key": _Field.TYPE_STRING, "value": "Feature"},
    "Feature": {"bytes": "Bytes", "float32": "Floats", "int64": "Integers"},
    "Bytes": {"*values": _Field.TYPE_BYTES},
    "Floats": {"*values": _Field.TYPE_FLOAT},
    "Integers": {"*values": _Field.TYPE_INT64},
    "Lists": {"*entries": "ListEntry"},
    "ListEntry": {"key": _Field.TYPE_STRING, "value": "Steps"},
    "Steps": {"*steps": "Feature"},
}


def parse_example(record: bytes) -> dict[str, Any]:
    """Parses a serialized `tf.train.Example`, without TensorFlow.

        examples = shardwire.open("train.tfrecord").map(shardwire.parse_example)
        examples[0]  # {"image": [b"..."], "label": array([3])}

    Returns:
        Each feature by its name: an `int64` or a `float32` array, or a list of `bytes`. A feature
        with no type is an empty list. Of a `SequenceExample`, each feature list is a list of these.

    Raises:
        CorruptDataError: The record is not such a message.
    """
    try:
        example = _example_class().FromString(record)
        if len(UnknownFieldSet(example)):  # another message, which would seem to have no features
            raise DecodeError
    except DecodeError:
        raise CorruptDataError(
            f"A record of {len(record):,} bytes is not a tf.train.Example."
        ) from None
    features = {entry.key: _values(entry.value) for entry in example.features.entries}
    lists = {entry.key: list(map(_values, entry.value.steps)) for entry in example.lists.entries}
    for name in features.keys() & lists.keys():
        raise CorruptDataError(f"A SequenceExample has a feature and a list named {name[:100]!r}.")
    return features | lists


def _values(feature: Any) -> Any:
    if (kind := feature.WhichOneof("kind")) is None:
        return []
    values = getattr(feature, kind).values
    return values[:] if kind == "bytes" else np.array(values, kind)


@functools.cache
def _example_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (label, kind) in enumerate(fields.items(), 1):
            field = message.field.add(name=label.lstrip("*"), number=number)
            field.label = _Field.LABEL_REPEATED if "*" in label else _Field.LABEL_OPTIONAL
            if isinstance(kind, str):
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kind
            if name == "Feature":
                field.oneof_index = 0
        if name == "Feature":
            message.oneof_decl.add(name="kind")
    pool = descriptor_pool.DescriptorPool()  # of its own, so that it cannot clash with TensorFlow's
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
