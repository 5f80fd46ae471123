"""Creates small images, and writes them in the supported dataset formats."""

import io
import json
import tarfile

import numpy as np
from PIL import Image

# Fingerprints of runs from before formats 3 and 8, which match no dataset.
FORMAT_1_FINGERPRINT = "0"
FORMAT_7_FINGERPRINT = "0-0"


def create_smooth_image(seed, width=48, height=48):
    """Returns a random low-frequency image, which lossy formats preserve well."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def create_noise_pixels(rows, columns):
    return np.random.default_rng(0).integers(0, 256, (rows, columns, 3), np.uint8)


def compute_mean_error(pixels, expected_image):
    """Returns the mean absolute difference between RGB `pixels` and a Pillow image."""
    return np.abs(pixels.astype(int) - np.asarray(expected_image.convert("RGB"))).mean()


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return str(root)


def create_class_files(prefix="", classes=("cat", "dog"), count=3, seed=0):
    return {
        f"{prefix}{name}/{index}.png": encode_image(
            create_smooth_image((seed, label, index), 32, 32)
        )
        for label, name in enumerate(classes)
        for index in range(count)
    }


def create_tar_archive(files, mode="w", format=tarfile.GNU_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=format) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.mtime = 1.5
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def write_tfds(data_dir, name, file_format, class_names, splits):
    """Writes `splits`, lists of (image bytes, label), in the TFDS layout, in two shards each."""
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorboardX.record_writer import RecordWriter
    from tensorflow_datasets.proto import tf_example_pb2

    directory = data_dir / name / "5.1.0"
    directory.mkdir(parents=True)
    info = {"name": name, "fileFormat": file_format, "splits": []}
    for split, records in splits.items():
        shards = [records[:1], records[1:]]
        shard_lengths = [str(len(shard)) for shard in shards]
        info["splits"].append({"name": split, "shardLengths": shard_lengths})
        for index, shard in enumerate(shards):
            path = str(directory / f"{name}-{split}.{file_format}-{index:05}-of-00002")
            is_tfrecord = file_format == "tfrecord"
            writer = RecordWriter(path) if is_tfrecord else ArrayRecordWriter(path, "group_size:1")
            for image, label in shard:
                example = tf_example_pb2.Example()
                example.features.feature["image"].bytes_list.value.append(image)
                example.features.feature["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString())
            writer.close()
    (directory / "dataset_info.json").write_text(json.dumps(info))
    (directory / "label.labels.txt").write_text("\n".join(class_names) + "\n")
    return directory


def read_full_batch(split, **options):
    return next(split.batches(np.arange(len(split))[None], **options))


def assert_same_batches(actual_batches, expected_batches):
    for actual_batch, expected_batch in zip(actual_batches, expected_batches, strict=True):
        for actual, expected in zip(actual_batch, expected_batch, strict=True):
            np.testing.assert_array_equal(actual, expected)


def assert_same_data(actual, expected):
    assert actual.class_names == expected.class_names
    assert_same_batches(
        [read_full_batch(actual.train), read_full_batch(actual.test)],
        [read_full_batch(expected.train), read_full_batch(expected.test)],
    )


def write_parquet(directory, class_names, splits, **options):
    """Writes `splits`, lists of (image bytes, label), as two Hugging Face shards each."""
    import pyarrow.parquet

    features = {"image": {"_type": "Image"}, "label": {"names": class_names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (directory / "data").mkdir(parents=True)
    for split, records in splits.items():
        for index, shard in enumerate([records[:1], records[1:]]):
            rows = [
                {"image": {"bytes": image, "path": ""}, "label": label} for image, label in shard
            ]
            table = pyarrow.Table.from_pylist(rows, metadata=metadata)
            path = directory / f"data/{split}-{index:05}-of-00002.parquet"
            pyarrow.parquet.write_table(table, path, row_group_size=3, **options)
    return directory
