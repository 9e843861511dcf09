"""The IPTC digital source type, stored in the XMP packet that photo tools and search engines read."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from endosynth.io.atomic import write_file
from endosynth.io.png import encode_chunk, encode_png

SOURCE_TYPES = {  # value of the `origin` column -> IPTC digital source type
    "synthetic": "trainedAlgorithmicMedia",
    "edited": "compositeWithTrainedAlgorithmicMedia",
    "pseudosynthetic": "algorithmicallyEnhanced",
}
# A camera may declare its sharpening as `algorithmicallyEnhanced`, so that type counts only if endosynth wrote it.
_GENERATED_SOURCE_TYPES = {SOURCE_TYPES["synthetic"], SOURCE_TYPES["edited"], "compositeSynthetic", "algorithmicMedia"}
_XMP_TEMPLATE = (
    '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description rdf:about="" '
    'xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" '
    'xmp:CreatorTool="endosynth" '
    'Iptc4xmpExt:DigitalSourceType="http://cv.iptc.org/newscodes/digitalsourcetype/{source_type}"/>'
    '</rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
)
_PNG_HEADER_LENGTH = 33  # the signature and the IHDR chunk
_XMP_CHUNK_PREFIX = b"XML:com.adobe.xmp\0\0\0\0\0"  # the keyword, no compression and no language
_SOURCE_TYPE_PATTERN = re.compile(rb"cv\.iptc\.org/newscodes/digitalsourcetype/([A-Za-z]{1,60})")
_ENDOSYNTH_CREATOR_PATTERN = re.compile(rb"""CreatorTool(=["']|>)endosynth""")


class SourceMetadata(NamedTuple):
    source_type: str | None
    is_generated: bool


def write_png_with_source_type(path: Path, pixels: np.ndarray, origin: str, compression_level: int = 1) -> None:
    """Write an RGB image as a PNG file whose only metadata is the source type of `origin`."""
    encoded = encode_png(pixels, compression_level)
    packet = _XMP_TEMPLATE.format(source_type=SOURCE_TYPES[origin])
    chunk = encode_chunk(b"iTXt", _XMP_CHUNK_PREFIX + packet.encode())
    write_file(path, encoded[:_PNG_HEADER_LENGTH] + chunk + encoded[_PNG_HEADER_LENGTH:])


def read_source_metadata(path: Path) -> SourceMetadata:
    """Read the source type from the header of a PNG, JPEG, WebP or TIFF file that any tool wrote."""
    packet = _read_xmp_packet(path)
    match = _SOURCE_TYPE_PATTERN.search(packet)
    if not match:
        return SourceMetadata(source_type=None, is_generated=False)
    source_type = match[1].decode()
    is_from_endosynth = bool(_ENDOSYNTH_CREATOR_PATTERN.search(packet))
    return SourceMetadata(source_type, is_generated=source_type in _GENERATED_SOURCE_TYPES or is_from_endosynth)


def _read_xmp_packet(path: Path) -> bytes:
    try:
        with Image.open(path) as image:
            packet = image.info.get("xmp")
    except OSError:  # a video, a DICOM file or an unusual TIFF; corruption is reported when the pixels are decoded
        return b""
    if isinstance(packet, str):
        return packet.encode()
    return packet if isinstance(packet, bytes) else b""
