import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

import shardwire
from support.apart import Apart
from support.part_files import by_column, plain, write_each_kind
from support.shards import write_shards
from support.small_datasets import (
    DOCUMENTS,
    TOKEN_OPTIONS,
    ZERO_ENDED,
    npy,
    open_pickles,
    write_objects,
    write_table,
    write_tokens,
)

apart = Apart({"KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "2"})
process = apart.fixture()


def whole(source, **options):
    """The element spec, and all the records as one batch."""
    batches = shardwire.tensorflow.dataset(source, [range(len(source))], **options)
    [batch] = batches
    assert all(map(fits, *map(flat, (batches.element_spec, batch))))
    return batches.element_spec, batch


def flat(nest):
    import tensorflow as tf

    return tf.nest.flatten(nest)


def fits(spec, tensor):
    return spec.is_compatible_with(tensor)


def described(spec):
    return spec.dtype.name, spec.shape.as_list()


@apart
def test_every_pass_gives_the_plans_batches_from_a_server(train_paths, records):
    with shardwire.serve({"train": train_paths}) as server:
        source = shardwire.connect(server.endpoint)
        plan = shardwire.Plan(source, batch_size=512, seed=3, rank=1, world_size=2)
        batches = shardwire.tensorflow.dataset(source, plan)
        expected = [[records[index] for index in batch] for batch in plan]
        assert len(batches) == len(plan)
        for _ in range(2):
            assert [batch.numpy().tolist() for batch in batches] == expected


@apart
def test_an_endless_plan_has_infinite_cardinality(train_paths):
    import tensorflow as tf

    source = shardwire.open(train_paths)[:4]
    batches = shardwire.tensorflow.dataset(source, shardwire.Plan(source, 2, epochs=None))
    assert batches.cardinality() == tf.data.INFINITE_CARDINALITY
    assert len(list(batches.take(7))) == 7


@apart
def test_bytes_keep_their_trailing_zeros(tmp_path):
    source = shardwire.open(write_shards(tmp_path / "z@2.bagz", ZERO_ENDED))
    for each in (source, source.map(bytes)):
        spec, batch = whole(each)
        assert described(spec) == ("string", [None])
        assert batch.numpy().tolist() == ZERO_ENDED


@apart
def test_objects_have_their_keys_and_data(tmp_path):
    source = shardwire.open(write_objects(tmp_path), format="objects")
    _, batch = whole(source)
    assert batch["data"].numpy().tolist() == ZERO_ENDED
    assert [key.decode() for key in batch["key"].numpy()] == source.keys()


@apart
def test_documents_are_ragged_and_windows_are_dense(tmp_path):
    source = shardwire.open(write_tokens(tmp_path), **TOKEN_OPTIONS)
    assert whole(source)[1]["input_ids"].to_list() == DOCUMENTS
    alike = shardwire.concat([source[:1], source[:1]])
    assert described(whole(alike)[0]["input_ids"]) == ("uint16", [None, None])
    spec, batch = whole(source.windows(4))
    assert described(spec["input_ids"]) == ("uint16", [None, 4])
    assert batch["input_ids"].numpy().tolist() == [[5, 6, 0, 7], [0, 60000, 8, 9]]


@apart
def test_joined_token_files_get_the_wider_type_and_lose_no_mask(tmp_path):
    def tokens(name, dtype, **options):
        np.array([5, np.iinfo(dtype).max], dtype).tofile(tmp_path / name)
        return shardwire.open(tmp_path / name, format="tokens", dtype=dtype, **options)

    narrow = shardwire.concat([tokens("a.npy", "uint16")] * 40)  # more than a sample
    spec, batch = whole(shardwire.concat([narrow, tokens("b.npy", "uint32")]))
    assert described(spec["input_ids"]) == ("uint32", [None, None])
    assert batch["input_ids"].to_list()[-2:] == [[5, 2**16 - 1], [5, 2**32 - 1]]
    np.array([False, True]).tofile(tmp_path / "mask.npy")
    masked = tokens("c.npy", "uint16", label_mask_paths=str(tmp_path / "mask.npy"))
    with pytest.raises(shardwire.ConfigError, match=r"lacks .*label_mask"):
        whole(shardwire.concat([narrow, masked]))


@apart
def test_a_tables_schema_gives_the_spec(tmp_path):
    second = datetime.datetime(1970, 1, 1, 0, 0, 1)
    cases = {
        "small": (pa.array([1, -2], pa.int8()), "int8", [1, -2]),
        "large": (pa.array([1, 2**64 - 1], pa.uint64()), "uint64", [1, 2**64 - 1]),
        "flag": ([True, False], "bool", [True, False]),
        "text": (["é", ""], "string", ["é".encode(), b""]),
        "price": ([decimal.Decimal("1.50")] * 2, "float64", [1.5, 1.5]),
        "day": ([datetime.date(1970, 1, 3)] * 2, "int32", [2, 2]),
        "naive": ([second] * 2, "int64", [10**6] * 2),
        "zoned": ([second.replace(tzinfo=datetime.UTC)] * 2, "int64", [10**6] * 2),
        "pair": (pa.array([[1, 2], [3, 4]], pa.list_(pa.int32(), 2)), "int32", [[1, 2], [3, 4]]),
        "lists": ([[[1], []], [[2, 3]]], "int64", [[[1], []], [[2, 3]]]),
    }
    columns = {name: case[0] for name, case in cases.items()}
    source = shardwire.open(write_table(tmp_path, {**columns, "boxes": [[{"x": 1}], []]}))
    spec, batch = whole(source)
    for name, (_, dtype, values) in cases.items():
        found = batch[name].to_list() if name == "lists" else batch[name].numpy().tolist()
        assert (spec[name].dtype.name, found) == (dtype, values), name
    assert batch["boxes"]["x"].to_list() == [[1], []]
    [empty] = shardwire.tensorflow.dataset(source, [[]])
    assert {tensor.shape[0] for tensor in flat(empty)} == {0}


@apart
def test_a_null_is_filled_or_else_an_error_that_names_its_column(tmp_path):
    import tensorflow as tf

    columns = {"real": [0.5, None], "list": [[1], None], "count": [1, None], "text": ["a", None]}
    source = shardwire.open(write_table(tmp_path, columns | {"reals": [[0.5], [None]]}))
    fill = {"real": np.nan, "list": [], "count": -1, "text": "?", "reals": 0}
    for name in fill:
        with pytest.raises(tf.errors.OpError, match=rf"ConfigError: .*\['{name}'\] has a null"):
            whole(source, fill={key: value for key, value in fill.items() if key != name})
    _, batch = whole(source, fill=fill)
    np.testing.assert_array_equal(batch["real"], [0.5, np.nan])
    assert (batch["list"].to_list(), batch["reals"].to_list()) == ([[1], []], [[0.5], [0]])
    assert batch["count"].numpy().tolist() == [1, -1]
    assert batch["text"].numpy().tolist() == [b"a", b"?"]


@apart
def test_a_value_that_its_tensor_would_cut_is_an_error(tmp_path):
    import tensorflow as tf

    source = shardwire.open(write_table(tmp_path, {"at": pa.array([1], pa.timestamp("ns"))}))
    for message, each in {"nanoseconds": source, "overflow": source.map(lambda _: 1e300)}.items():
        with pytest.raises(tf.errors.OpError, match=message):
            whole(each)


@apart
def test_tensor_columns_keep_their_shape(tmp_path):
    images = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    sized = pa.array([{"data": [1, 2], "shape": [1, 2]}, {"data": [3, 4], "shape": [2, 1]}])
    marks = {"ARROW:extension:name": "ray.data.arrow_variable_shaped_tensor"}
    fixed = pa.FixedShapeTensorArray.from_numpy_ndarray(images)
    field = pa.field("sized", sized.type, metadata=marks | {"ARROW:extension:metadata": "2"})
    table = pa.table([fixed, sized], pa.schema([("fixed", fixed.type), field]))
    spec, batch = whole(shardwire.open(write_table(tmp_path, table)))
    assert described(spec["fixed"]) == ("uint8", [None, 2, 3])
    assert batch["fixed"].numpy().tolist() == images.tolist()
    assert batch["sized"].to_list() == [[[1, 2]], [[3], [4]]]


@apart
def test_a_concat_has_the_types_that_hold_all_its_parts(tmp_path):
    parts = [{"tags": [[]], "x": np.float32([0.5])}, {"tags": [["a"]], "x": [0.1]}]
    for at, columns in enumerate(parts):
        (tmp_path / str(at)).mkdir()
        parts[at] = shardwire.open(write_table(tmp_path / str(at), columns))
    _, batch = whole(shardwire.concat(parts))
    assert (batch["tags"].to_list(), batch["x"].numpy().tolist()) == ([[], [b"a"]], [0.5, 0.1])


@apart
def test_a_field_that_only_later_records_have_is_not_left_out_unasked(tmp_path):
    import tensorflow as tf

    parts = [{"x": [1]}, {"x": [2], "extra": [3]}]
    for at, columns in enumerate(parts):
        (tmp_path / str(at)).mkdir()
        parts[at] = shardwire.open(write_table(tmp_path / str(at), columns))
    joined = shardwire.concat(parts)
    with pytest.raises(shardwire.ConfigError, match=r"Only some parts .* 'extra'"):
        whole(joined)
    for shape in (dict, lambda row: tuple(row.values()), lambda row: {"boxes": [row]}):
        with pytest.raises(tf.errors.OpError, match=r"Only some records have"):
            whole(joined.map(shape))
    _, batch = whole(joined, element_spec={"x": tf.TensorSpec([None], tf.int64)})
    assert batch["x"].numpy().tolist() == [1, 2]


@apart
def test_codec_columns_are_decoded_and_filled(tmp_path):
    image = np.arange(6, dtype=np.uint8).reshape(2, 3)
    columns = {"image": [npy(image), None], "points": [npy(image), npy(image[:1])]}
    source = shardwire.open(write_table(tmp_path, columns), codecs="image:ndarray,points:ndarray")
    spec, batch = whole(source, fill={"image": 9})
    assert described(spec["image"]) == ("uint8", [None, 2, 3])
    assert batch["image"].numpy().tolist() == [image.tolist(), [[9] * 3] * 2]
    assert described(spec["points"]) == ("uint8", [None, None, 3])
    assert batch["points"].to_list() == [image.tolist(), image[:1].tolist()]


@apart
def test_a_unischema_gives_the_spec_of_carbondata(samples):
    source = shardwire.open(samples / "carbon" / "w232_mnist_like")
    spec, batch = whole(source)
    assert described(spec["png"]) == ("uint8", [None, 28, 28])
    np.testing.assert_array_equal(batch["image"], [row["image"] for row in source])


@apart
def test_the_spec_of_pickles_is_inferred(tmp_path):
    values = [({"x": np.ones(2, np.float16), "words": ["a"] * n}, n, n / 2) for n in (1, 2)]
    spec, batch = whole(open_pickles(tmp_path, values))
    assert [described(leaf) for leaf in flat(spec)] == [
        ("string", [None, None]),
        ("float16", [None, 2]),
        ("int64", [None]),
        ("float32", [None]),
    ]
    assert batch[0]["words"].to_list() == [[b"a"], [b"a", b"a"]]


@apart
def test_a_record_that_breaks_the_inferred_spec_is_an_error_that_a_given_spec_mends(tmp_path):
    import tensorflow as tf

    values = [[1]] * 100 + [[2, 300]]
    source = open_pickles(tmp_path, values)
    with pytest.raises(tf.errors.OpError, match="give an element_spec"):
        whole(source)
    _, batch = whole(source, element_spec=tf.RaggedTensorSpec([None, None], tf.int16))
    assert batch.to_list() == values
    with pytest.raises(tf.errors.OpError, match="values that uint8 cannot hold"):
        whole(source, element_spec=tf.RaggedTensorSpec([None, None], tf.uint8))


@apart
def test_wrong_arguments_are_refused_at_once(train_paths):
    import tensorflow as tf

    source, dataset = shardwire.open(train_paths), shardwire.tensorflow.dataset
    for message, call in {
        "Expected a source": lambda: dataset([b""], [[0]]),
        "more than once": lambda: dataset(source, iter([[0]])),
        "plan is for 3 records": lambda: dataset(source, shardwire.Plan(3, batch_size=1)),
        "first dimension": lambda: dataset(source, [], element_spec=tf.TensorSpec([], tf.string)),
        "is a set": lambda: dataset(source.map(set), [[0]]),
    }.items():
        with pytest.raises(shardwire.ConfigError, match=message):
            call()


@apart
def test_shardwires_errors_keep_their_name_and_message(tmp_path):
    import tensorflow as tf

    folder = write_table(tmp_path, {"image": [npy(np.ones(2))] * 99 + [b"damaged"]})
    with pytest.raises(tf.errors.OpError, match="CorruptDataError: The column 'image' in row 99"):
        whole(shardwire.open(folder, codecs={"image": "ndarray"}))


@apart
def test_keras_fit_learns_from_a_table(tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    points = np.random.default_rng(0).normal(size=(512, 4)).astype(np.float32)
    columns = {"point": list(map(npy, points)), "side": (points[:, 0] > 0).astype(np.int64)}
    source = shardwire.open(write_table(tmp_path, columns, files=2), codecs="point:ndarray")
    pairs = source.map(lambda row: (row["point"], row["side"]))
    plan = shardwire.Plan(pairs, batch_size=32, epochs=3)
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(2, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy", metrics=["acc"])
    history = model.fit(
        shardwire.tensorflow.dataset(pairs, plan),
        epochs=3,
        steps_per_epoch=plan.batches_per_epoch,
        verbose=0,
    )
    assert int(model.optimizer.iterations) == len(plan)
    assert history.history["acc"][-1] > 0.9


@apart
def test_parts_mds_and_images_are_dicts_of_tensors(tmp_path):
    for source, records in write_each_kind(tmp_path):
        _, batch = whole(source)
        assert {key: plain(each.numpy()) for key, each in batch.items()} == by_column(records)


@apart
def test_examples_that_tensorflow_wrote_parse_to_its_own_values(tmp_path):
    import tensorflow as tf

    example = tf.train.Example()
    example.features.feature["b"].bytes_list.value.extend([b"\xff\0", b""])
    example.features.feature["f"].float_list.value.extend([0.1, -3e38])
    example.features.feature["é"].int64_list.value.extend([-(2**63), 2**63 - 1])
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord"), "ZLIB") as writer:
        writer.write(example.SerializeToString())
    [found] = shardwire.open(tmp_path / "a.tfrecord").map(shardwire.parse_example)
    assert {key: list(values) for key, values in found.items()} == {
        "b": [b"\xff\0", b""],
        "f": list(example.features.feature["f"].float_list.value),
        "é": [-(2**63), 2**63 - 1],
    }
