"""The documentation of an export: a machine-readable manifest, and a dataset card for its recipients."""

import json
import re
from collections import Counter
from typing import Any

from endosynth.auditing.results import Audit
from endosynth.data.provenance import list_credits
from endosynth.io.records import FORMAT_VERSION
from endosynth.migration.exports import migrate_manifest
from endosynth.progress import format_count
from endosynth.report.text.conclusions import describe_privacy, describe_realism
from endosynth.schema import FrozenModel
from endosynth.sharing.formats import ExportContent

MANIFEST_FILE = "manifest.json"

_CARD_TEMPLATE = """\
---
pretty_name: Generated endoscopy images
tags: [synthetic, medical, endoscopy]
---

# Generated endoscopy images

{image_count} in the {format} format, from {generator}.
**The images are generated and do not show real findings.** They are for research, not for diagnosis.
Never test a model on them, and never mix them into data that is presented as real.

{notes}

    {loading_instructions}

## Classes

```json
{classes}
```

## Audit

The audit covers all {audited_count:,} images, before any were excluded. `report.html` has the results and the methods.

{conclusions}

## Watermark and metadata

Each image has an invisible watermark and an IPTC digital source type, which `endosynth verify` reads. A model could
learn the watermark as a shortcut, so endosynth's commands remove it when they load the images. `manifest.json` lists
the SHA-256 hash and the conditioning of each image.

## License

No license is granted here. The terms of the generator's training data and pretrained weights may apply to its images.
{credits}"""


class ManifestEntry(FrozenModel):
    file_name: str
    sha256: str
    origin: str
    number: int  # the index in the generated dataset; with the seed, it reproduces the image
    condition: dict[str, str]  # the values of the shared columns
    mask: str | None  # a hash of the mask's class IDs
    parents: tuple[str, ...]  # the fingerprints of the real frames that the image was derived from


class Manifest(FrozenModel):
    """The contents of `manifest.json`. `generator`, `weights` and `seed` are None for images from another tool."""

    format_version: int = FORMAT_VERSION
    endosynth: str  # the package version
    format: str
    generator: str | None
    weights: str | None
    seed: int | None
    left_out: dict[str, int]  # the number of excluded images for each reason
    prompts_withheld: int  # the number of images whose prompt occurs in only one or two real groups, and was removed
    images: tuple[ManifestEntry, ...]

    @classmethod
    def migrate_v1(cls, content: dict[str, Any]) -> dict[str, Any]:
        return migrate_manifest(content)


def render_dataset_card(manifest: Manifest, content: ExportContent, audit: Audit, loading_instructions: str) -> str:
    """Return the Markdown text of the README of an export."""
    audit_values = audit.model_dump()
    conclusions = [describe_realism(audit_values), describe_privacy(audit_values)]
    classes = {"labels": content.info.classes, "masks": dict(enumerate(content.info.mask_classes))}
    if content.info.box_classes:
        classes["boxes"] = dict(enumerate(content.info.box_classes))
    credits = list_credits(content.originals.info.lineage)
    return _CARD_TEMPLATE.format(
        image_count=format_count(len(manifest.images), "image"),
        format=manifest.format,
        generator=f"the generator `{manifest.generator}`" if manifest.generator else "an unknown generator",
        notes="\n".join(f"- {note}" for note in _list_notes(manifest, content, audit)),
        loading_instructions=loading_instructions,
        classes=json.dumps(classes, ensure_ascii=False),
        audited_count=audit.images,
        conclusions="\n".join(
            f"- **{conclusion.question}** {conclusion.headline} {conclusion.detail}" for conclusion in conclusions
        ),
        credits="".join(f"\nTraining data: {_escape_markdown(credit)}\n" for credit in credits),
    )


def _list_notes(manifest: Manifest, content: ExportContent, audit: Audit) -> list[str]:
    origin_counts = Counter(entry.origin for entry in manifest.images)
    notes = [f"Origin `{origin}`: {count:,}." for origin, count in origin_counts.items()]
    if origin_counts.keys() - {"synthetic"}:
        notes.append("**The `edited` and `pseudosynthetic` images contain real pixels. Treat them as patient data.**")
    if audit.data.phantom:
        notes.append("The audit used a rendered phantom as its real data, so its results do not apply to patients.")
    if content.info.classes or content.info.mask_classes or content.info.box_classes:
        notes.append(
            "Annotations are the generator's conditioning or a model's predictions. No clinician checked them."
        )
    model_labeled_count = content.originals.count_model_labeled()
    if model_labeled_count:
        notes.append(f"{model_labeled_count:,} masks are model-labelled.")
    if not content.info.phantom and any(record.public for record in content.originals.info.lineage):
        notes.append(
            "The generator was also trained on public frames. The audit searched only the frames passed to it."
        )
    notes += [f"Excluded, {reason}: {count:,}." for reason, count in manifest.left_out.items()]
    if manifest.prompts_withheld:
        notes.append(f"{manifest.prompts_withheld:,} images have no prompt, because it could identify a patient.")
    return notes


def _escape_markdown(text: str) -> str:
    """Escape the characters in user-supplied text that Markdown or HTML would interpret."""
    return re.sub(r"([\\`*_\[\]<>&])", r"\\\1", text)
