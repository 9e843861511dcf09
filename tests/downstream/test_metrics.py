import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from endosynth.downstream.metrics import (
    compute_classification_metrics,
    compute_confusion_matrix,
    compute_mask_metrics,
    compute_mean_roc_curve,
)

SEEDS = st.integers(0, 1000)


@pytest.mark.slow
@given(SEEDS, st.integers(2, 4))
def test_mask_metrics_match_scikit_learn_on_annotated_pixels(seed, class_count):
    predicted, ground_truth = np.random.default_rng(seed).integers(class_count, size=(2, 20, 20), dtype=np.uint8)
    ground_truth[:3] = 255
    expected = [
        metric(ground_truth[3:].ravel(), predicted[3:].ravel(), labels=range(1, class_count), average="macro")
        for metric in (metrics.f1_score, metrics.jaccard_score, metrics.precision_score, metrics.recall_score)
    ]
    assert compute_mask_metrics(predicted, ground_truth, class_count)[:4] == pytest.approx(expected)


@pytest.mark.slow  # importing torchmetrics takes seconds
@given(SEEDS)
def test_psnr_and_ssim_match_torchmetrics(seed):
    from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

    rng = np.random.default_rng(seed)
    predicted, ground_truth = (
        cv2.circle(np.zeros((60, 90), np.uint8), rng.integers(60, size=2).tolist(), radius, 1, -1) for radius in (9, 12)
    )
    tensors = [torch.from_numpy(mask).double()[None, None] for mask in (predicted, ground_truth)]
    expected_psnr = peak_signal_noise_ratio(*tensors, data_range=1.0)
    # torchmetrics uses population covariances. Scaling C2 by 48/49 is equivalent to using sample covariances.
    _, ssim_map = structural_similarity_index_measure(
        *tensors,
        gaussian_kernel=False,
        kernel_size=7,
        data_range=1.0,
        k2=0.03 * (48 / 49) ** 0.5,
        return_full_image=True,
    )
    expected_ssim = ssim_map[..., 3:-3, 3:-3].mean()  # without the windows that overlap the padding
    expected = [expected_psnr.item(), expected_ssim.item()]
    assert compute_mask_metrics(predicted, ground_truth, 2)[4:] == pytest.approx(expected, abs=1e-5)


def test_mask_metrics_are_perfect_for_two_empty_masks():
    empty = np.zeros((10, 10), np.uint8)
    assert compute_mask_metrics(empty, empty, 2) == pytest.approx([1, 1, 1, 1, 10 * np.log10(200), 1])


def test_mask_metrics_are_zero_for_one_empty_mask():
    empty = np.zeros((10, 10), np.uint8)
    assert compute_mask_metrics(empty + 1, empty, 2)[:5] == [0] * 5
    assert compute_mask_metrics(empty, empty + 1, 2)[:5] == [0] * 5


@pytest.mark.slow
@given(SEEDS, st.integers(2, 5))
def test_single_label_metrics_match_scikit_learn(seed, class_count):
    rng = np.random.default_rng(seed)
    true_ids = np.concatenate([np.arange(class_count), rng.integers(class_count, size=40)])
    probabilities = rng.dirichlet(np.ones(class_count), len(true_ids))
    labels = np.eye(class_count, dtype=bool)[true_ids]
    predicted_ids = probabilities.argmax(1)
    is_binary = class_count == 2
    positive_class = 1 if is_binary else None
    options = {"average": "binary" if is_binary else "macro", "zero_division": 0}
    reported_ids = [1] if is_binary else range(class_count)
    specificities = [metrics.recall_score(true_ids != index, predicted_ids != index) for index in reported_ids]
    auc = metrics.roc_auc_score(true_ids, probabilities[:, 1] if is_binary else probabilities, multi_class="ovr")
    assert compute_classification_metrics(probabilities, labels, True, positive_class) == pytest.approx(
        {
            "balanced_accuracy": metrics.balanced_accuracy_score(true_ids, predicted_ids),
            "accuracy": metrics.accuracy_score(true_ids, predicted_ids),
            "precision": metrics.precision_score(true_ids, predicted_ids, **options),
            "recall": metrics.recall_score(true_ids, predicted_ids, **options),
            "specificity": np.mean(specificities),
            "f1": metrics.f1_score(true_ids, predicted_ids, **options),
            "auc": auc,
        }
    )
    expected_matrix = metrics.confusion_matrix(true_ids, predicted_ids)
    assert (compute_confusion_matrix(probabilities, labels, True) == expected_matrix).all()
    assert compute_mean_roc_curve(probabilities, labels, positive_class).mean() == pytest.approx(auc, abs=0.015)


@given(SEEDS)
def test_multi_label_metrics_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels = np.vstack([np.eye(3, dtype=bool), rng.random((30, 3)) < 0.4])
    probabilities = rng.random((33, 3))
    predicted = probabilities > 0.5
    scores = compute_classification_metrics(probabilities, labels, False)
    expected = metrics.precision_recall_fscore_support(labels, predicted, average="macro", zero_division=0)[:3]
    assert [scores[name] for name in ("precision", "recall", "f1")] == pytest.approx(expected)
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(labels, probabilities))
    expected_counts = metrics.multilabel_confusion_matrix(labels, predicted).reshape(3, 4)[:, ::-1]
    assert (compute_confusion_matrix(probabilities, labels, False) == expected_counts).all()
