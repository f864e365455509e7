"""A plan's batches as a `tf.data.Dataset`.

The element spec is settled first: from a table's schema, from a few records, or by the caller. Each
batch is then built by walking that spec, so a record that does not fit is an error with a name.
"""

# ruff: noqa: E402
from shardwire_core.extras import require

require("tensorflow")

from collections.abc import Iterable, Iterator, Mapping, Sized
from reprlib import repr as brief
from typing import Any

import tensorflow as tf

from shardwire.order.plan import Plan, check_plan_length
from shardwire.prefetch.stream import DEFAULT_MAX_BYTES
from shardwire.sources.source import Source, check_source
from shardwire.tensorflow.specs import spec_of
from shardwire.tensorflow.tensors import batch_of, check_all_kept
from shardwire_core.errors import ConfigError
from shardwire_core.indices import Indices

__all__ = ["dataset"]

_READY_BATCHES = 2  # converted while the trainer works; the stream's own read-ahead is longer


def dataset(
    source: Source,
    plan: Iterable[Indices],
    *,
    element_spec: Any = None,
    fill: Mapping[str, Any] | None = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
) -> tf.data.Dataset:
    """Returns tensors for each batch of `plan`, fetched ahead. Every pass repeats the whole plan.

        pairs = source.map(lambda row: (row["image"], row["digit"]))
        model.fit(shardwire.tensorflow.dataset(pairs, shardwire.Plan(pairs, batch_size=256)))

    Columns keep their types, except that decimals are `float64`, dates `int32` days since 1970, and
    other times `int64` microseconds. Lists and token documents are ragged. Mapped and pickled
    records are inferred from the first 32; a size or a key that differs later is an error.
    Errors arrive as `tf.errors.OpError`, with the original class and text in the message.

    Args:
        plan: A `Plan`, or any batches of indices that can be iterated more than once.
        element_spec: A batch's specs, instead of the inferred ones. Numbers are cast to it, and
            keys that it lacks are left out.
        fill: The value for a null, by column, as in `{"age": -1, "box.label": ""}`. Without one a
            null is an error. A null list is its fill if that is a list, or else empty.
        max_bytes: What each iterator reads ahead. Two converted batches wait beyond it.
    """
    check_source(source)
    if isinstance(plan, Iterator) or not isinstance(plan, Iterable):
        raise ConfigError(
            "A shardwire.Plan, or other batches of indices that can be iterated more than once, "
            f"is needed, not {brief(plan)}."
        )
    if isinstance(plan, Plan):
        check_plan_length(plan, source.name, len(source))
    spec = spec_of(source) if element_spec is None else element_spec
    for leaf in tf.nest.flatten(spec):
        if not isinstance(leaf, tf.TensorSpec | tf.RaggedTensorSpec) or not leaf.shape.rank:
            raise ConfigError(
                "element_spec takes a tf.TensorSpec or tf.RaggedTensorSpec for each part of a "
                f"batch, with the batch as its first dimension, not {leaf!r}."
            )

    def batches() -> Iterator[Any]:
        with source.stream(plan, max_bytes) as stream:
            for records in stream:
                if element_spec is None:
                    check_all_kept(records, spec, (source.name,))
                yield batch_of(records, spec, fill or {}, (source.name,))

    result = tf.data.Dataset.from_generator(batches, output_signature=spec)
    if isinstance(plan, Plan) and plan.num_batches is None:
        result = result.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))
    elif isinstance(plan, Sized):
        result = result.apply(tf.data.experimental.assert_cardinality(len(plan)))
    return result.prefetch(_READY_BATCHES)
