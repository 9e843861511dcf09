import pytest
import torch
from torchvision.ops import batched_nms

from endosynth.downstream.detection.dense_maps import (
    MAX_DETECTIONS,
    NMS_IOU_THRESHOLD,
    _suppress_overlaps,
    compute_detection_loss,
    decode_detections,
)
from endosynth.downstream.detection.metrics import compute_ious


@pytest.mark.slow
def test_decode_detections_recovers_the_targets_that_minimize_the_loss():
    targets = torch.tensor([[[0.05, 0.1, 0.3, 0.6, 1], [0.6, 0.5, 0.95, 0.7, 0], [0] * 5], [[0] * 5] * 3])
    outputs = torch.zeros(2, 7, 12, 16, requires_grad=True)
    optimizer = torch.optim.Adam([outputs], 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        compute_detection_loss(outputs, targets).backward()
        optimizer.step()

    detections = decode_detections(outputs.detach())

    assert (detections[..., 5] > 0.3).sum(1).tolist() == [2, 0]
    by_class = detections[0, :2][detections[0, :2, 4].argsort()[::-1]]
    assert compute_ious(by_class, targets[0, :2].numpy()).diagonal().min() > 0.85


def test_compute_detection_loss_is_finite_without_objects():
    outputs = torch.zeros(1, 6, 4, 4, requires_grad=True)
    compute_detection_loss(outputs, torch.zeros(1, 2, 5)).backward()
    assert outputs.grad.isfinite().all()
    assert (outputs.grad[:, 0] > 0).all()


def test_suppress_overlaps_matches_torchvision():
    rng = torch.Generator().manual_seed(0)
    starts = 0.3 * torch.rand(50, 100, 2, generator=rng)
    boxes = torch.cat([starts, starts + 0.2 + 0.3 * torch.rand(50, 100, 2, generator=rng)], 2)
    class_ids = torch.randint(2, (50, 100, 1), generator=rng)
    candidates = torch.cat([boxes, class_ids, torch.linspace(1, 0.1, 100)[:, None].expand(50, -1, -1)], 2)
    for rows, actual in zip(candidates, _suppress_overlaps(candidates), strict=True):
        kept = batched_nms(rows[:, :4], rows[:, 5], rows[:, 4].long(), NMS_IOU_THRESHOLD)[:MAX_DETECTIONS]
        assert torch.equal(actual[actual[:, 5] > 0], rows[kept])
