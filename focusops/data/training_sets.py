"""Reading the training and validation sets of a run, and keeping them apart."""

from pathlib import Path

from focusops.data.annotations import AnnotationSet
from focusops.data.files import describe_paths
from focusops.data.formats import read_split
from focusops.data.formats.layouts import find_layout
from focusops.data.formats.version_1 import find_version_1_layout
from focusops.data.paths import make_absolute
from focusops.data.splits import (
    MissingSplitError,
    exclude_images,
    find_copied_images,
    find_shared_images,
)
from focusops.data.summary import print_summary, print_warnings


def read_training_sets(
    train: str,
    train_images: str | None,
    val: str | None,
    val_images: str | None,
    *,
    is_version_1: bool = False,
    verbose: bool = True,
) -> tuple[AnnotationSet, AnnotationSet | None]:
    """Read the data of a training run.

    Args:
        train: A path that `read_dataset` accepts. Its train split is used.
        train_images: The directory of the training images, if it cannot be found from `train`.
        val: A path whose val split is used. The default is the val split of `train`, if any.
        val_images: The directory of the validation images.
        is_version_1: Reads the images and labels that a run with a version 1 checkpoint started on.
        verbose: Prints a summary of each set, and the number of images that they share.

    Returns:
        The training set and the validation set, each with its own classes.
    """
    find = find_version_1_layout if is_version_1 else find_layout
    train_path = Path(train)
    train_layout = find(train_path, Path(train_images) if train_images else None)
    train_set, val_set = read_split(train_layout, train_path, None, "train"), None
    if val or (train_set.split == "train" and "val" in train_layout.splits):
        val_path = Path(val or train)
        image_directory = val_images or (None if val else train_images)
        val_layout = find(val_path, Path(image_directory) if image_directory else None)
        try:
            val_set = read_split(val_layout, val_path, None, "val")
        except MissingSplitError as error:
            if val:
                raise
            # Roboflow's data.yaml names a val split even if the export has none.
            train_set.warnings.append(f"there is no validation set: {error}")
    if val_set:
        val_paths = _get_image_paths(val_set)
        # Validation data that is all of the training data can only be intentional.
        shared_count = len(find_shared_images(_get_image_paths(train_set), val_paths))
        is_nested = make_absolute(train_path) in make_absolute(val_path).parents
        is_exclusive = (train_set.is_inferred or is_nested) and not is_version_1
        if is_exclusive and shared_count < len(train_set.samples):
            train_set = exclude_images(train_set, val_paths, "the validation set")
    if verbose:
        print_summary(train_set, "Training")
        if val_set:
            print_summary(val_set, "Validation")
            print_warnings(describe_overlap(_get_image_paths(train_set), val_paths))
    return train_set, val_set


def describe_overlap(train_paths: list[Path], val_paths: list[Path]) -> list[str]:
    """Return a warning that counts the validation images that are also training images, if any."""
    copied_paths = find_copied_images(val_paths, train_paths)
    warning = (
        f"{len(copied_paths)} of {len(val_paths)} validation images are also in the training set, "
        f"as the same file or a copy: {describe_paths(copied_paths)}"
    )
    return [warning] if copied_paths else []


def _get_image_paths(dataset: AnnotationSet) -> list[Path]:
    return [sample.image_path for sample in dataset.samples]
