"""`focusops inspect`"""

import json
from argparse import Namespace
from dataclasses import replace

from focusops.data.formats import read_split
from focusops.data.formats.layouts import find_layout
from focusops.data.summary import print_summary, print_warnings, summarize_dataset
from focusops.data.training_sets import describe_overlap


def run_command(options: Namespace) -> None:
    """Read and check one split of `options.labels`, and print its summary."""
    layout = find_layout(options.labels, options.images)
    dataset = read_split(layout, options.labels, options.split, "train")
    if dataset.split == "train":
        train_paths = [sample.image_path for sample in dataset.samples]
        overlap_warnings = describe_overlap(train_paths, layout.list_images("val"))
        dataset = replace(dataset, warnings=dataset.warnings + overlap_warnings)
    summary = summarize_dataset(dataset)
    if options.json:
        print(json.dumps(summary | {"splits": list(filter(None, layout.splits))}))
        print_warnings(summary["warnings"])
        return
    print_summary(dataset)
    for name, object_count in summary["classes"].items():
        print(f"{object_count:>9}  {name}")
    if other_splits := [name for name in layout.splits if name and name != dataset.split]:
        print(f"Other splits, for --split: {', '.join(other_splits)}")
