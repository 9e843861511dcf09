"""The loss and the decoding of a detector's output, a dense map (n, 5 + classes, h, w) at any resolution.

Each cell predicts a center logit, the offset (x, y) to its object's center, the object's log width and log height, and
class logits. Training follows TTFNet (Liu et al., 2020): all cells under a Gaussian around a center learn its box.
"""

import numpy as np
import torch
from torch.nn import functional as F

BOX_CHANNEL_COUNT = 5  # the channels before the class logits
MAX_DETECTIONS = 50  # per image

CENTER_BIAS = -3.0  # added to the center logit, because few cells are near a center
OFFSET_UNIT = 0.1  # as a fraction of the image size
SIZE_UNIT = 0.2
NMS_IOU_THRESHOLD = 0.3  # also the least overlap at which a cell votes on a box

_MAX_LOG_SIZE = 4.0
_SIGMAS_PER_BOX = 5.0
_BOX_LOSS_WEIGHT = 2.0
_CANDIDATE_COUNT = 2 * MAX_DETECTIONS
_MIN_VOTE_WEIGHT = 1e-12
# Cluster-NMS (Zheng et al., 2021) equals greedy NMS unless a chain of overlapping boxes is longer than this.
_NMS_ITERATIONS = 12
_EPSILON = 1e-8


def compute_detection_loss(outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the loss of `outputs` for padded `targets` (n, boxes, 5). Every object has the same weight."""
    outputs = outputs.float()
    heatmaps, box_indices = _render_gaussians(targets, *outputs.shape[-2:]).flatten(2).max(1)
    cell_targets = targets.gather(1, box_indices[..., None].expand(-1, -1, 5))
    box_masses = torch.zeros_like(targets[..., 0]).scatter_add(1, box_indices, heatmaps)
    object_count = (box_masses > 0).sum().clamp_min(1)
    cell_weights = heatmaps / box_masses.gather(1, box_indices).clamp_min(_EPSILON) / object_count

    # Quality focal loss (Li et al., 2020).
    center_logits = outputs[:, 0].flatten(1) + CENTER_BIAS
    center_losses = F.binary_cross_entropy_with_logits(center_logits, heatmaps, reduction="none")
    focal_weights = (center_logits.sigmoid() - heatmaps).square()
    center_loss = (focal_weights * center_losses).sum() / heatmaps.square().sum().clamp_min(1)

    boxes = _decode_boxes(outputs).flatten(2).transpose(1, 2)
    box_losses = 1 - _compute_generalized_iou(boxes, cell_targets[..., :4])
    class_logits = outputs[:, BOX_CHANNEL_COUNT:].flatten(2)
    class_losses = F.cross_entropy(class_logits, cell_targets[..., 4].long(), reduction="none", label_smoothing=0.1)
    return 4 * center_loss + (cell_weights * (_BOX_LOSS_WEIGHT * box_losses + class_losses)).sum()


def decode_detections(outputs: torch.Tensor) -> np.ndarray:
    """Apply `decode_dense_map` to `outputs` on the CPU, and return an array."""
    return decode_dense_map(outputs.float()).numpy()


def decode_dense_map(outputs: torch.Tensor) -> torch.Tensor:
    """Convert `outputs` to detections (n, MAX_DETECTIONS, 6), in descending order of score.

    The columns are left, top, right and bottom in 0..1, the class ID and the score. Rows with score 0 are padding.
    Local maxima of the center probability are the candidates. After non-maximum suppression within each class, all
    cells whose boxes overlap a detection vote on its edges (Gidaris and Komodakis, 2015). No shape depends on the
    values, so that the function can be exported to ONNX.
    """
    centers = (outputs[:, :1] + CENTER_BIAS).sigmoid()
    is_peak = centers == F.max_pool2d(centers, 3, 1, 1)

    def average_neighbors(maps: torch.Tensor) -> torch.Tensor:
        return F.avg_pool2d(maps * centers, 3, 1, 1) / F.avg_pool2d(centers, 3, 1, 1).clamp_min(_EPSILON)

    cell_boxes = _decode_boxes(outputs)
    class_probabilities = outputs[:, BOX_CHANNEL_COUNT:].softmax(1)
    boxes = average_neighbors(cell_boxes).clamp(0, 1).flatten(2).mT
    scores = (is_peak * centers * average_neighbors(class_probabilities)).flatten(1)
    voter_boxes = cell_boxes.clamp(0, 1).flatten(2).mT
    voter_weights = (centers * class_probabilities).square().flatten(2)
    top_scores, top_indices = scores.topk(min(_CANDIDATE_COUNT, scores.shape[1]))
    cell_count = boxes.shape[1]
    class_ids = top_indices // cell_count
    top_boxes = boxes.gather(1, (top_indices % cell_count)[..., None].expand(-1, -1, 4))
    candidates = torch.cat([top_boxes, class_ids[..., None], top_scores[..., None]], 2)
    kept_boxes, kept_class_ids, kept_scores = _suppress_overlaps(candidates).split([4, 1, 1], 2)
    class_weights = voter_weights.gather(1, kept_class_ids.long().expand(-1, -1, cell_count))
    weights = _find_overlaps(kept_boxes, voter_boxes) * class_weights + _MIN_VOTE_WEIGHT
    edges = weights @ voter_boxes / weights.sum(2, keepdim=True)
    detections = torch.cat([edges, kept_class_ids, kept_scores], 2) * (kept_scores > 0)
    return F.pad(detections, (0, 0, 0, MAX_DETECTIONS - detections.shape[1]))


def _suppress_overlaps(candidates: torch.Tensor) -> torch.Tensor:
    """Apply NMS within each class to sorted `candidates` (n, k, 6). Suppressed rows get the score 0."""
    boxes, class_ids, scores = candidates.split([4, 1, 1], 2)
    is_suppressed_by = (_find_overlaps(boxes, boxes) & (class_ids == class_ids.mT)).float().tril(-1)
    is_kept = torch.ones_like(scores)
    for _ in range(_NMS_ITERATIONS):
        is_kept = (is_suppressed_by @ is_kept == 0).float()
    top_scores, indices = (scores * is_kept).topk(min(MAX_DETECTIONS, candidates.shape[1]), 1)
    return torch.cat([candidates[..., :5].gather(1, indices.expand(-1, -1, 5)), top_scores], 2)


def _find_overlaps(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return (n, i, j): whether the IoU of each pair of boxes (n, i, 4) and (n, j, 4) exceeds NMS_IOU_THRESHOLD."""
    intersection, union = _compute_intersection_and_union(first[:, :, None], second[:, None])
    return intersection > NMS_IOU_THRESHOLD * union


def _get_cell_centers(count: int, device: torch.device) -> torch.Tensor:
    return (torch.arange(count, device=device) + 0.5) / count


def _render_gaussians(targets: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """Return a Gaussian (n, boxes, height, width) for each box, with a peak of 1. It is 0 for padding."""

    def render_axis(start: torch.Tensor, end: torch.Tensor, cell_count: int) -> torch.Tensor:
        sigmas = ((end - start) / _SIGMAS_PER_BOX).clamp_min(0.4 / cell_count)
        distances = (_get_cell_centers(cell_count, targets.device) - (start + end) / 2) / sigmas
        values = (-distances.square() / 2).clamp_min(-20).exp()
        return values / values.amax(-1, keepdim=True) * (distances.abs() < 3) * (end > start)

    left, top, right, bottom = targets[..., :4].split(1, -1)
    return render_axis(top, bottom, height)[..., None] * render_axis(left, right, width)[..., None, :]


def _decode_boxes(outputs: torch.Tensor) -> torch.Tensor:
    """Return each cell's box (n, 4, h, w), in fractions of the image size."""
    rows, columns = (_get_cell_centers(count, outputs.device) for count in outputs.shape[-2:])
    centers = torch.stack(torch.meshgrid(columns, rows, indexing="xy")) + OFFSET_UNIT * outputs[:, 1:3]
    radii = SIZE_UNIT / 2 * outputs[:, 3:5].clamp(-_MAX_LOG_SIZE, _MAX_LOG_SIZE).exp()
    return torch.cat([centers - radii, centers + radii], 1)


def _compute_generalized_iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the GIoU (Rezatofighi et al., 2019) of pairs of boxes. torchvision's synchronizes with the device."""
    intersection, union = _compute_intersection_and_union(first, second)
    hull = _compute_area(first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:]))
    return intersection / (union + _EPSILON) - (hull - union) / (hull + _EPSILON)


def _compute_intersection_and_union(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    first_start, first_end = first.split(2, -1)
    second_start, second_end = second.split(2, -1)
    intersection = _compute_area(first_start.maximum(second_start), first_end.minimum(second_end))
    return intersection, _compute_area(first_start, first_end) + _compute_area(second_start, second_end) - intersection


def _compute_area(top_left: torch.Tensor, bottom_right: torch.Tensor) -> torch.Tensor:
    width, height = (bottom_right - top_left).clamp_min(0).unbind(-1)
    return width * height
