"""Trains on MNIST from a folder of CarbonData files, in PyTorch or in Keras.

The table needs the columns `digit` and `image`. An image is 784 raw bytes, or an array if the
folder's `_common_metadata` names a codec. The last tenth of the rows is held out for the test.
"""

import argparse

import numpy as np

import shardwire

PIXELS, HIDDEN, DIGITS = 28 * 28, 128, 10
BATCH_SIZE = 64
LEARNING_RATE = 2e-3


def to_example(row):
    image = row["image"]
    pixels = np.frombuffer(image, np.uint8) if isinstance(image, bytes) else image
    return {"image": pixels.reshape(PIXELS) / np.float32(255), "digit": np.int64(row["digit"])}


def with_torch(train, test, epochs):
    import torch
    from torch import nn

    from shardwire.torch import DataLoader

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(PIXELS, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, DIGITS))
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE)
    with DataLoader(train, batch_size=BATCH_SIZE, seed=0) as loader:
        for epoch in range(epochs):
            total = 0
            for batch in loader:
                loss = nn.functional.cross_entropy(model(batch["image"]), batch["digit"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            print(f"epoch {epoch + 1}: loss {total / len(loader):.3f}", flush=True)
    with DataLoader(test, shuffle=False) as loader, torch.no_grad():
        right = sum((model(batch["image"]).argmax(1) == batch["digit"]).sum() for batch in loader)
    return right.item() / len(test)


def with_keras(train, test, epochs):
    import keras

    import shardwire.tensorflow

    def pairs(source, **order):
        plan = shardwire.Plan(source, batch_size=BATCH_SIZE, **order)
        batches = shardwire.tensorflow.dataset(source, plan)
        return batches.map(lambda batch: (batch["image"], batch["digit"]))

    keras.utils.set_random_seed(0)
    dense = keras.layers.Dense
    model = keras.Sequential([keras.Input([PIXELS]), dense(HIDDEN, "relu"), dense(DIGITS)])
    model.compile(
        keras.optimizers.Adam(LEARNING_RATE),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    # One plan holds every epoch, each in an order of its own.
    steps = shardwire.Plan(train, batch_size=BATCH_SIZE).batches_per_epoch
    batches = pairs(train, seed=0, epochs=epochs)
    model.fit(batches, epochs=epochs, steps_per_epoch=steps, shuffle=False, verbose=2)
    return model.evaluate(pairs(test, shuffle=False), verbose=0, return_dict=True)["accuracy"]


def main():
    parser = argparse.ArgumentParser(description="Trains on an MNIST table in CarbonData files.")
    parser.add_argument("folder", help="a path or an s3:// address")
    parser.add_argument("--framework", choices=["torch", "keras"], default="torch")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    table = {"paths": args.folder, "format": "carbon", "columns": ["image", "digit"]}
    fit = with_torch if args.framework == "torch" else with_keras
    try:
        with (
            shardwire.serve({"mnist": table}) as server,
            shardwire.connect(server.endpoint, "mnist") as rows,
        ):
            examples, border = rows.map(to_example), len(rows) * 9 // 10
            accuracy = fit(examples[:border], examples[border:], args.epochs)
            print(f"test accuracy {accuracy:.1%} on {len(rows) - border:,} rows")
    except shardwire.ShardwireError as error:
        raise SystemExit(error) from None


if __name__ == "__main__":
    main()
