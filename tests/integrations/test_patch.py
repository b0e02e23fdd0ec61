"""The lifetime of a patch: removal in any order, and inheritance by worker processes."""

import gc
import itertools
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.frameworks import make_pair_prediction

from focusops import Suppression
from focusops.integrations._patch import Patch

pytest.importorskip("ultralytics")
from ultralytics.utils import LOGGER, dist, nms

from focusops.integrations.ultralytics import enable

pytestmark = pytest.mark.unsanitized
SUPPRESSIONS = [Suppression(sigma=sigma) for sigma in (1.0, 2.0, 3.0)]


def predict_scores():
    return nms.non_max_suppression(make_pair_prediction("yolov8"))[0][:, 4].tolist()


def predict_scores_with(suppression):
    with enable(suppression):
        return predict_scores()


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_patches_are_removed_in_any_order(order):
    originals = nms.non_max_suppression, multiprocessing.Process.start
    original_scores = predict_scores()
    expected = dict(enumerate(map(predict_scores_with, SUPPRESSIONS)))
    patches = [enable(suppression) for suppression in SUPPRESSIONS]
    for index in order:
        patches[index].remove()
        patches[index].remove()
        del expected[index]
        assert predict_scores() == [original_scores, *expected.values()][-1]
    assert (nms.non_max_suppression, multiprocessing.Process.start) == originals


def test_added_attribute_is_deleted_by_last_removal():
    owner = SimpleNamespace()
    first, second = Patch().replace(owner, "value", 1), Patch().replace(owner, "value", 2)
    first.remove()
    assert owner.value == 2
    second.remove()
    assert vars(owner) == {}


def test_discarded_patch_does_not_keep_model_alive():
    model = torch.nn.Identity()
    Patch().replace(model, "value", [model])
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def get_worker_state():
    from sahi import predict

    postprocess = predict.POSTPROCESS_NAME_TO_CLASS["NMS"]()
    return predict_scores(), getattr(postprocess, "suppression", None)


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_child_process_inherits_patches(start_method, monkeypatch):
    sahi = pytest.importorskip("focusops.integrations.sahi")
    context = multiprocessing.get_context(start_method)
    with (
        enable(SUPPRESSIONS[0]),
        enable(SUPPRESSIONS[1]),
        sahi.enable(None, SUPPRESSIONS[2]),
        ProcessPoolExecutor(1, context) as pool,
    ):
        assert pool.submit(get_worker_state).result() == (predict_scores(), SUPPRESSIONS[2])
        messages = []
        monkeypatch.setattr(LOGGER, "warning", messages.append)
        enable().remove()
    (message,) = messages
    assert "already running" in message


class RecordingTrainer:
    """Has what Ultralytics' multi-GPU script needs, and saves the scores instead of training."""

    model = source_data = callbacks = None

    def __init__(self, overrides, **_):
        self.args = SimpleNamespace(**overrides)

    def train(self):
        Path(self.args.output_path).write_text(repr(predict_scores()))


def test_multi_gpu_worker_inherits_patch(tmp_path, monkeypatch):
    pytest.importorskip("cloudpickle")
    monkeypatch.setattr(dist, "USER_CONFIG_DIR", tmp_path)
    output_path = tmp_path / "scores.txt"
    with enable(SUPPRESSIONS[0]), enable(SUPPRESSIONS[1]):
        script = dist.generate_ddp_file(RecordingTrainer({"output_path": str(output_path)}))
        expected = predict_scores()
    subprocess.run([sys.executable, script], check=True)
    assert output_path.read_text() == repr(expected)
