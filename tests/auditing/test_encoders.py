"""The encoders, with parity tests against torch-fidelity and clean-fid on randomly initialized Inception weights."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from cleanfid import fid as clean_fid
from scipy.linalg import sqrtm
from torch.nn import functional as F
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_kid import kid_features_to_metric
from torchvision.models import Inception3

import endosynth
from endosynth import InputError
from endosynth.auditing import encoders
from endosynth.auditing.encoders import Encoder, check_encoder_independence, create_encoder, redact_encoder_spec
from endosynth.auditing.features import extract_features
from endosynth.auditing.realism import metrics
from endosynth.auditing.realism.metrics import FeatureSet, score_feature_sets
from endosynth.data.provenance import GenerateProvenance, UnknownProvenance
from endosynth.pretrained import inception
from endosynth.pretrained.dinov2 import embed_images
from endosynth.pretrained.winograd import WinogradConvolution
from endosynth.stats.distribution_metrics import compute_frechet_distances, compute_inception_scores, compute_kid
from endosynth.training.rng import seed_global_rng

FLOAT32_TOLERANCE = 1e-4  # relative
IDENTITY_ENCODER = Encoder("identity", "none", "", np.asarray, np.asarray)
CLIP_GUIDED = GenerateProvenance(generator="clip-guided", settings={"embedding": {"clip": "someone/clip"}})


@pytest.fixture(scope="module")
def inception_weights(tmp_path_factory):
    """Random weights that preserve the signal's scale, with batch norms that are far from the identity."""
    with seed_global_rng("inception"):
        state_dict = Inception3(1008, aux_logits=False, init_weights=False).state_dict()
        for name, tensor in state_dict.items():
            if name.endswith("conv.weight"):
                torch.nn.init.kaiming_normal_(tensor)
            elif ".bn." in name and tensor.ndim:
                tensor += 0.1 * torch.randn_like(tensor)
    path = tmp_path_factory.mktemp("weights") / "inception.pth"
    torch.save(state_dict, path)
    return path


@pytest.fixture(scope="module")
def reference_network(inception_weights):
    return FeatureExtractorInceptionV3("inception", ["2048", "logits_unbiased"], str(inception_weights))


@pytest.fixture(scope="module")
def frames(phantom, write_dataset, tmp_path_factory):
    """Non-square images, both smaller and larger than the network's input."""
    samples = []
    for index in range(6):
        image = phantom.read_image(5 * index)[: 96 - 5 * index]
        samples.append((image.repeat(1 + index, 0).repeat(1 + index, 1), None, {}))
    return write_dataset(tmp_path_factory.mktemp("frames"), phantom, samples, masks=False)


@pytest.fixture
def isolated_registry(monkeypatch):
    monkeypatch.setattr(encoders, "_FACTORIES", dict(encoders._FACTORIES))


def compute_frechet_distance(first, second):
    return compute_frechet_distances(first, second, np.ones((1, len(first)), bool))[0]


def assert_features_match(actual, expected):
    assert np.abs(actual - expected).max() < FLOAT32_TOLERANCE * np.abs(expected).max()
    for compute_distance in (compute_frechet_distance, compute_kid):
        actual_distance = compute_distance(*np.split(actual.astype(float), 2))
        expected_distance = compute_distance(*np.split(expected.astype(float), 2))
        assert actual_distance == pytest.approx(expected_distance, rel=10 * FLOAT32_TOLERANCE)
        assert abs(expected_distance) > 1e-6


def save_timm_model(architecture, directory):
    timm.models._hub.save_for_hf(timm.create_model(architecture), directory, safe_serialization=True)
    return f"timm/local-dir:{directory}"


@pytest.mark.slow
def test_inception_encoder_matches_torch_fidelity(inception_weights, reference_network, frames, tmp_path):
    encoder = create_encoder(f"inception={inception_weights}")
    features = extract_features(frames, encoder, tmp_path).vectors
    images = [torch.from_numpy(frames.read_image(index)).permute(2, 0, 1)[None] for index in range(len(frames))]
    expected_features, expected_logits = map(torch.cat, zip(*map(reference_network, images), strict=True))
    assert_features_match(features, expected_features.numpy())
    logit_errors = encoder.classifier(torch.from_numpy(features)) - expected_logits
    assert logit_errors.abs().max() < FLOAT32_TOLERANCE * expected_logits.abs().max()


@pytest.mark.slow
def test_clean_inception_encoder_matches_clean_fid(inception_weights, reference_network, frames, tmp_path):
    layers = torch.nn.Sequential(*list(reference_network.children())[:-1])
    expected = clean_fid.get_folder_features(
        str(frames.root),
        lambda images: layers((images - 128) / 128).flatten(1),
        num_workers=0,
        device=torch.device("cpu"),
        verbose=False,
    )
    encoder = create_encoder(f"clean-inception={inception_weights}")
    assert_features_match(extract_features(frames, encoder, tmp_path).vectors, expected)


@pytest.mark.slow
def test_inception_encoder_is_named_fid_only_with_standard_weights(inception_weights, monkeypatch):
    encoder = create_encoder(f"inception={inception_weights}")
    assert "FID" not in encoder.frechet_name
    assert "not the standard" in encoder.weights
    monkeypatch.setattr(inception, "STANDARD_HASH", hashlib.sha256(inception_weights.read_bytes()).hexdigest())
    assert create_encoder(f"clean-inception={inception_weights}").frechet_name == "clean-FID"


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_inception_encoder_names_truncated_weights_file(inception_weights, suffix, tmp_path):
    path = tmp_path / f"truncated{suffix}"
    path.write_bytes(inception_weights.read_bytes()[:100_000])
    with pytest.raises(InputError, match=rf"truncated\{suffix} cannot be read.*complete copy of https://"):
        create_encoder(f"inception={path}")


@pytest.mark.slow
def test_load_inception_reads_legacy_format_only_with_full_standard_hash(inception_weights, monkeypatch, tmp_path):
    path = tmp_path / "legacy.pth"
    state_dict = torch.load(inception_weights) | {"note": Path("not a tensor")}  # older PyTorch rejects only this
    torch.save(state_dict, path, _use_new_zipfile_serialization=False)
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    monkeypatch.setattr(inception, "STANDARD_HASH", digest[:8].ljust(64, "0"))
    with pytest.raises(InputError, match="cannot be read"):
        inception.load_inception(path, winograd=False)
    monkeypatch.setattr(inception, "STANDARD_HASH", digest)
    assert inception.load_inception(path, winograd=False)[1] == digest


def test_inception_encoder_explains_failed_download(monkeypatch, tmp_path):
    def fail_download(*_, **__):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    with pytest.raises(InputError, match=rf"no route.*copy it to {tmp_path}.*inception=FILE"):
        create_encoder("inception")


@pytest.mark.parametrize(
    ("kernel_size", "padding"), [((3, 3), (0, 0)), ((5, 5), (2, 2)), ((1, 7), (0, 3)), ((7, 1), (3, 0))]
)
def test_winograd_convolution_matches_conv2d(kernel_size, padding):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn((2, 5, 13, 18), generator=generator)
    weight = torch.randn((4, 5, *kernel_size), generator=generator)
    bias = torch.randn(4, generator=generator)
    expected = F.conv2d(inputs, weight, bias, padding=padding).relu()
    assert torch.allclose(WinogradConvolution(weight, bias, padding)(inputs), expected, atol=1e-3)


@pytest.mark.parametrize("count", [40, 300])
def test_score_feature_sets_matches_reference_libraries(count, rng, monkeypatch):
    # clean-fid passes an argument that SciPy has deprecated.
    monkeypatch.setattr(clean_fid.linalg, "sqrtm", lambda matrix, disp: (sqrtm(matrix), 0))
    first = rng.gamma(2, size=(count, 96))
    second = rng.gamma(2.3, size=(count, 96))
    encoder = replace(IDENTITY_ENCODER, classifier=lambda features: features[:, :30])
    groups = np.arange(count)
    scores = score_feature_sets(FeatureSet(first, groups), FeatureSet(second, groups), encoder, rng).scores

    tensors = [torch.from_numpy(first), torch.from_numpy(second)]
    (fid,) = fid_statistics_to_metric(*map(fid_features_to_statistics, tensors), False).values()
    kid, _ = kid_features_to_metric(*tensors, kid_subsets=1, kid_subset_size=count, verbose=False).values()
    inception_score, _ = isc_features_to_metric(tensors[0][:, :30], shuffle=False).values()
    assert scores["frechet"].value == pytest.approx(fid, rel=1e-6) == clean_fid.fid_from_feats(first, second)
    assert scores["kid"].value == pytest.approx(kid, rel=1e-6) == clean_fid.kernel_distance(first, second, 1)
    assert scores["inception_score"].value == pytest.approx(inception_score, rel=1e-6)


def test_inception_score_matches_torch_fidelity_for_uneven_splits(rng):
    logits = rng.gamma(2, size=(37, 96))
    expected = isc_features_to_metric(torch.from_numpy(logits), shuffle=False)["inception_score_mean"]
    assert compute_inception_scores(logits, np.ones((1, 37), bool))[0] == pytest.approx(expected)


def test_score_feature_sets_averages_kid_subsets_like_torch_fidelity(rng, monkeypatch):
    monkeypatch.setattr(metrics, "KID_SUBSET_SIZE", 50)
    first, second = rng.gamma([[[2]], [[2.5]]], size=(2, 200, 16))
    feature_sets = [FeatureSet(features, np.arange(200)) for features in (first, second)]
    reference_rng = np.random.RandomState(7)  # samples the same subsets as torch-fidelity
    kid = score_feature_sets(*feature_sets, IDENTITY_ENCODER, reference_rng).scores["kid"].value
    expected, _ = kid_features_to_metric(
        torch.from_numpy(first), torch.from_numpy(second), kid_subsets=10, kid_subset_size=50, rng_seed=7, verbose=False
    ).values()
    assert kid == pytest.approx(expected) != compute_kid(first, second)


@pytest.mark.slow
def test_timm_encoder_reproduces_model_logits(frames, tmp_path):
    encoder = create_encoder("timm/resnet18.a1_in1k")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    features = torch.from_numpy(extract_features(frames, encoder, tmp_path).vectors[:1])
    mean, std = torch.tensor([model.pretrained_cfg["mean"], model.pretrained_cfg["std"]])[..., None, None]
    expected = model((encoder.preprocess(frames.read_image(0))[None] / 255 - mean) / std)
    assert torch.allclose(encoder.classifier(features), expected, atol=1e-2)


def test_local_timm_encoder_is_described_without_its_path(tmp_path):
    spec = save_timm_model("test_convnext", tmp_path / "jane=doe")
    encoder = create_encoder(spec)
    assert "jane" not in f"{encoder.name} {encoder.weights} {encoder.feature_description} {redact_encoder_spec(spec)}"
    assert encoder.name == "timm/test_convnext"
    assert "SHA-256" in encoder.weights


def test_local_timm_encoder_rejects_pickled_weights(tmp_path):
    spec = save_timm_model("test_convnext", tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"no model\.safetensors"):
        create_encoder(spec)


@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 1), (-1, 1)])
def test_embed_images_rejects_float_images_of_any_range(low, high):
    with pytest.raises(InputError, match="uint8"):
        embed_images(torch.linspace(low, high, 3 * 28 * 28).view(1, 3, 28, 28))


@pytest.mark.usefixtures("isolated_registry")
@pytest.mark.parametrize(("spec", "expected_weights"), [("custom", ""), ("custom=a=b.safetensors", "a=b.safetensors")])
def test_register_encoder_passes_weights_to_factory(spec, expected_weights):
    endosynth.register_encoder("custom", lambda weights: replace(IDENTITY_ENCODER, weights=weights))
    assert create_encoder(spec).weights == expected_weights


@pytest.mark.usefixtures("isolated_registry")
@pytest.mark.parametrize(("name", "message"), [("clip", "already registered"), ("a=b", "invalid"), ("", "invalid")])
def test_register_encoder_rejects_unusable_name(name, message):
    with pytest.raises(InputError, match=message):
        endosynth.register_encoder(name, lambda _: IDENTITY_ENCODER)


@pytest.mark.parametrize("spec", ["clip=someone/clip", "timm/efficientnet_b0.ra_in1k", "timm/efficientnet_b0"])
def test_independence_check_rejects_training_encoder_only_for_known_generator(spec):
    with pytest.raises(InputError, match="cannot evaluate"):
        check_encoder_independence(spec, spec, CLIP_GUIDED)
    check_encoder_independence(spec, spec, UnknownProvenance())


@pytest.mark.parametrize("spec", ["clip", "clip=someone", "embedding"])
def test_independence_check_accepts_other_encoder(spec):
    check_encoder_independence(spec, "CLIP", CLIP_GUIDED)


@pytest.mark.slow
def test_audit_rejects_local_copy_of_training_encoder(phantom, frames, tmp_path):
    spec = save_timm_model("efficientnet_b0", tmp_path / "copy")
    info = frames.info.model_copy(update={"made_by": GenerateProvenance(generator="cascade")})
    images = replace(frames, info=info).copy_to(tmp_path / "images")
    with pytest.raises(InputError, match="cannot evaluate"):
        endosynth.audit(images.root, phantom.root, tmp_path / "audit", encoders=spec)
