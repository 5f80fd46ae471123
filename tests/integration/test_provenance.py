"""Tests that a run of any format identifies its data, and is never tested on training images."""

import shutil

import numpy as np
import pytest
from PIL import Image

from hopejax.analysis import evaluate, load_model
from hopejax.conversion import convert
from hopejax.data import from_arrays, open_dataset
from hopejax.errors import HopejaxError
from hopejax.runs.directory import RunDirectory
from hopejax.runs.metadata import ImageKeys
from hopejax.training import train_and_evaluate
from hopejax.training.distributed import DeviceMesh
from hopejax.training.run_data import prepare_run_data
from tests.helpers.datasets import FORMAT_1_FINGERPRINT, FORMAT_7_FINGERPRINT
from tests.helpers.run_files import edit_metadata
from tests.helpers.runs import create_tiny_config

pytestmark = pytest.mark.slow

CLASS_NAMES = ("red", "green", "blue")


def save_image(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def write_random_images(directory, seed=0, count=75):
    images = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), np.uint8)
    for index, pixels in enumerate(images):
        save_image(pixels, directory / CLASS_NAMES[index % 3] / f"{seed}-{index}.bmp")
    return directory


def write_png_copies(project):
    for file in (project / "images").glob("*/*"):
        copy = project / "copies" / file.parent.name / f"{file.stem}.png"
        save_image(np.asarray(Image.open(file)), copy)
    return project / "copies"


def write_extended_copy(project, extra_count):
    directory = shutil.copytree(project / "images", project / "extended")
    return write_random_images(directory, seed=1, count=extra_count)


def open_images(directory, image_size=4, **options):
    return open_dataset(str(directory), image_size=image_size, workers=0, **options)


def create_config(dataset, **overrides):
    return create_tiny_config(**{"dataset": str(dataset), "epochs": 1, "workers": 0} | overrides)


def prepare_finetuning_dataset(project, dataset, **overrides):
    config = create_config(dataset, init_from=str(project / "runs/a"), **overrides)
    return prepare_run_data(config, None, DeviceMesh(), None).dataset


def downgrade_to_format_1(project):
    """Rewrites the run as version 0.1.0 stored it, and returns its dataset."""
    dataset = open_images(project / "images", run_fingerprint=FORMAT_1_FINGERPRINT)
    (project / "runs/a/image_keys.npz").unlink()
    with edit_metadata(project / "runs/a") as document:
        document.update(format_version=1, data_fingerprint=dataset.fingerprint)
        document["config"]["dataset"] = "images"
    return dataset


def downgrade_to_format_7(project, has_keys=True):
    """Rewrites the run as version 0.2.0 stored it, and returns its dataset."""
    dataset = open_images(project / "images", run_fingerprint=FORMAT_7_FINGERPRINT)
    keys_file = project / "runs/a/image_keys.npz"
    keys_file.unlink()
    if has_keys:
        train_keys = dataset.train.records["bytes"]
        np.savez(keys_file, trained_on=train_keys, tested_on=dataset.test.records["bytes"])
    with edit_metadata(project / "runs/a") as document:
        document.update(format_version=7, data_fingerprint=dataset.fingerprint)
    return dataset


@pytest.fixture(scope="module")
def reference_project(tmp_path_factory):
    """A directory with `images` and the run `runs/a`, which was given their relative path."""
    # Orbax would interpret the brackets as a glob pattern.
    directory = tmp_path_factory.mktemp("project") / "Thesis [2027]"
    write_random_images(directory / "images")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        train_and_evaluate(create_config("images"), "runs/a")
    return directory


@pytest.fixture
def project(reference_project, tmp_path):
    """A copy of `reference_project` that the test may modify."""
    directory = shutil.copytree(reference_project, tmp_path / "project")
    with edit_metadata(directory / "runs/a") as document:
        document["config"]["dataset"] = str(directory / "images")
    return directory


def test_metadata_with_relative_dataset_path_stores_absolute_path(reference_project):
    config = RunDirectory(reference_project / "runs/a").read_metadata().config
    assert config.dataset == str(reference_project / "images")


def test_evaluate_with_added_images_identifies_run_images(project):
    metrics = RunDirectory(project / "runs/a").read_history()[-1]
    model = load_model(project / "runs/a")
    result = evaluate(model, write_extended_copy(project, extra_count=9))
    assert result.scored == metrics["test_count"] + 9
    assert "that the run trained on" in result.images

    write_random_images(project / "images", seed=1, count=30)
    assert evaluate(model).loss == pytest.approx(metrics["test_loss"], abs=1e-5)


def test_evaluate_with_deleted_test_images_raises(project):
    shutil.rmtree(project / "images/red")
    with pytest.raises(HopejaxError, match="has changed since the run"):
        evaluate(load_model(project / "runs/a"))


def test_evaluate_with_moved_project_finds_dataset(project):
    moved = project.rename(project.with_name("moved"))
    assert evaluate(load_model(moved / "runs/a")).images == f"the held-out part of {moved}/images"


def test_warm_start_with_larger_holdout_excludes_source_training_images(project):
    source_keys = RunDirectory(project / "runs/a").read_image_keys()
    dataset = prepare_finetuning_dataset(project, project / "images", validation=0.5)
    assert sorted(dataset.test.keys) == sorted(source_keys.tested_on)


def test_warm_start_and_evaluate_with_only_training_images_raise(project):
    dataset = open_images(project / "images")
    directory = project / "training_images"
    for index, label in enumerate(dataset.train.labels):
        path = directory / dataset.class_names[label] / f"{index}.bmp"
        save_image(dataset.train.images[index], path)
    with pytest.raises(HopejaxError, match="has trained on all"):
        prepare_finetuning_dataset(project, directory)
    with pytest.raises(HopejaxError, match="trained on every one"):
        evaluate(load_model(project / "runs/a"), directory)


def test_resume_with_changed_source_weights_requires_workdir_as_init_from(project):
    source = project / "runs/a"
    workdir = project / "runs/b"
    config = create_config(write_random_images(project / "other", seed=1), init_from=str(source))
    history = train_and_evaluate(config, workdir)
    inherited_keys = set(RunDirectory(source).read_image_keys().trained_on)
    assert inherited_keys < set(RunDirectory(workdir).read_image_keys().trained_on)

    train_and_evaluate(create_config(project / "images", epochs=2), source)
    with pytest.raises(HopejaxError, match="must have digest"):
        train_and_evaluate(config, workdir)
    assert train_and_evaluate({**config, "init_from": str(workdir)}, workdir) == history
    assert RunDirectory(workdir).read_metadata().config.init_from == str(source)


def test_format_1_run_with_unchanged_dataset_keeps_split(project):
    expected = downgrade_to_format_1(project).test
    config = create_config(project / "images")
    resumed = prepare_run_data(config, None, DeviceMesh(), project / "runs/a").dataset
    finetuned = prepare_finetuning_dataset(project, project / "images")
    np.testing.assert_array_equal(resumed.test.images, expected.images)
    np.testing.assert_array_equal(finetuned.test.images, expected.images)
    # The relative dataset path is resolved beside runs/, which is not the working directory.
    assert evaluate(load_model(project / "runs/a")).scored == len(expected)


def test_warm_start_from_format_1_with_added_images_excludes_training_images(project):
    source_dataset = downgrade_to_format_1(project)
    dataset = prepare_finetuning_dataset(project, write_extended_copy(project, extra_count=60))
    assert not set(dataset.test.keys) & set(source_dataset.train.keys)


def test_warm_start_from_format_1_with_label_table_reads_table(project):
    source_dataset = downgrade_to_format_1(project)
    directory = write_random_images(project / "table/train", seed=2)
    files = sorted(directory.glob("*/*"))
    rows = [f"{file.name},{file.parent.name}\n" for file in files]
    (project / "table/train.csv").write_text("".join(rows))
    for file in files:
        file.rename(directory / file.name)
    dataset = prepare_finetuning_dataset(project, project / "table")
    assert dataset.class_names == source_dataset.class_names


def test_format_1_run_with_changed_dataset_rejects_possible_training_images(project):
    downgrade_to_format_1(project)
    model = load_model(project / "runs/a")
    extended_directory = write_extended_copy(project, extra_count=60)
    write_random_images(project / "images", seed=1, count=1)
    for directory in (project / "images", extended_directory):
        with pytest.raises(HopejaxError, match="no record"):
            evaluate(model, directory)
        with pytest.raises(HopejaxError, match="no record"):
            prepare_finetuning_dataset(project, directory)


@pytest.mark.parametrize("stored_keys", ["content", "bytes", "none"])
def test_evaluate_and_warm_start_with_reencoded_images_exclude_training_images(
    project, stored_keys
):
    if stored_keys == "content":
        dataset = open_images(project / "images")
    else:
        dataset = downgrade_to_format_7(project, has_keys=stored_keys == "bytes")
    model = load_model(project / "runs/a")
    copies = write_png_copies(project)
    assert evaluate(model, copies).scored == len(dataset.test)
    test_keys = prepare_finetuning_dataset(project, copies, validation=0.9).test.keys
    assert set(test_keys) <= set(dataset.test.keys)

    images = np.concatenate([dataset.train.images, dataset.test.images])
    labels = np.concatenate([dataset.train.labels, dataset.test.labels])
    arrays = from_arrays((255 - images, labels), (images, labels), class_names=dataset.class_names)
    assert evaluate(model, arrays).scored == len(dataset.test)


def test_evaluate_format_7_run_without_its_dataset_compares_byte_keys(project):
    run_dataset = downgrade_to_format_7(project)
    moved = (project / "images").rename(project / "moved")
    dataset = open_images(moved, validation=0.9)
    expected_count = np.isin(dataset.test.keys, run_dataset.test.keys).sum()
    assert evaluate(load_model(project / "runs/a"), dataset).scored == expected_count


def test_evaluate_run_converted_from_format_7_uses_source_test_images(project):
    dataset = downgrade_to_format_7(project)
    convert(project / "runs/a", project / "images", project / "runs/b", compute=1, holdout=0)
    assert evaluate(load_model(project / "runs/b")).scored == len(dataset.test)


def test_resume_format_7_run_keeps_split_and_adds_content_keys(project):
    run_dataset = downgrade_to_format_7(project)
    workdir = project / "runs/a"
    current_dataset = open_images(project / "images")
    assert set(current_dataset.test.keys) != set(run_dataset.test.keys)
    finetuned = prepare_finetuning_dataset(project, project / "images")
    np.testing.assert_array_equal(finetuned.test.images, run_dataset.test.images)

    for dataset in (current_dataset, None):
        history = train_and_evaluate(create_config(project / "images", epochs=2), workdir, dataset)
        assert history[-1]["test_count"] == len(run_dataset.test)
    keys = RunDirectory(workdir).read_image_keys()
    assert keys.has_content_keys
    assert set(keys.tested_on) == set(run_dataset.test.keys)
    assert set(run_dataset.train.keys) <= set(keys.trained_on)
    assert RunDirectory(workdir).read_metadata().data_fingerprint == run_dataset.fingerprint


def test_image_keys_with_resized_dataset_include_resized_images(tmp_path):
    dataset = open_images(write_random_images(tmp_path), image_size=3)
    arrays = from_arrays((dataset.train.images, dataset.train.labels))
    assert np.isin(arrays.test.keys, ImageKeys.create(dataset).trained_on).all()
