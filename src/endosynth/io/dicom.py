"""Frames and patient IDs from single-frame, multi-frame and video DICOM files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from endosynth.io.file_tree import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from endosynth.io.images import InvalidFileError, check_image_size, convert_to_rgb
from endosynth.io.names import is_known_id
from endosynth.io.video import FrameSampler, StaticFrameFilter, iterate_video_frames

_DICOM_SUFFIXES = {".dcm", ".dicom"}
_NON_DICOM_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".txt", ".json", ".csv"}
_PREAMBLE_BYTES = 128
_MAGIC_NUMBER = b"DICM"
_ELEMENT_HEADER_BYTES = 12  # the tag, type and length that precede the pixel data


def is_dicom(path: Path) -> bool:
    """Check the suffix or, because archives often name DICOM files by a number or a UID, the magic number.

    An unreadable file counts as DICOM, so that `DicomFile` reports it with the other problems of the input.
    """
    if path.suffix.lower() in _DICOM_SUFFIXES:
        return True
    if path.suffix.lower() in _NON_DICOM_SUFFIXES or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(_PREAMBLE_BYTES + len(_MAGIC_NUMBER))[_PREAMBLE_BYTES:] == _MAGIC_NUMBER
    except OSError:
        return True


class DicomFile:
    """A DICOM file whose header has been read. `name` identifies it in the `InvalidFileError` of any method."""

    def __init__(self, path: Path, name: str) -> None:
        import pydicom
        from pydicom.encaps import generate_fragments
        from pydicom.uid import MPEGTransferSyntaxes

        self.path = path
        self.name = name
        self._video: bytes | None = None
        with self._translate_errors(), path.open("rb") as file:
            self._header = pydicom.dcmread(file, stop_before_pixels=True)
            if self._header.file_meta.TransferSyntaxUID in MPEGTransferSyntaxes:
                file.seek(_ELEMENT_HEADER_BYTES, io.SEEK_CUR)
                fragments = list(generate_fragments(file))[1:]  # the first is the offset table
                self._video = b"".join(fragments)
            check_image_size(name, int(self._header.Columns), int(self._header.Rows))

    def get_patient_id(self) -> str:
        """Return PatientID, else PatientName, or "" if both are missing or anonymized."""
        with self._translate_errors():
            values = (str(self._header.get(key) or "") for key in ("PatientID", "PatientName"))
            return next(filter(is_known_id, values), "")

    def get_study_uid(self) -> str:
        with self._translate_errors():
            return str(self._header.get("StudyInstanceUID") or "")

    def iterate_frames(self, fps: float) -> Iterator[tuple[int | None, np.ndarray]]:
        """Yield (frame index, RGB uint8 pixels) at `fps`, skipping static frames. A still image has the index None."""
        with self._translate_errors():
            if self._video is not None:
                yield from iterate_video_frames(io.BytesIO(self._video), self.name, fps)
                return
            frame_count = int(self._header.get("NumberOfFrames") or 1)
            indices = self._sample_indices(frame_count, fps)
            static_filter = StaticFrameFilter()
            for index, values in zip(indices, self._decode_frames(indices, frame_count), strict=True):
                pixels = self._apply_aspect_ratio(self._convert_for_display(values))
                if static_filter.accept_frame(pixels):
                    yield (index if frame_count > 1 else None), pixels

    def _sample_indices(self, frame_count: int, fps: float) -> list[int]:
        """Return the indices of the frames to read, which are all frames if the file has no timing."""
        if frame_count > self.path.stat().st_size:
            raise ValueError(f"it is too small for {frame_count} frames")
        header = self._header
        milliseconds_per_frame = header.get("FrameTime") or (header.get("CineRate") and 1000 / header.CineRate)
        if header.get("FrameTimeVector") and np.size(header.FrameTimeVector) == frame_count:
            milliseconds = np.cumsum(np.array(header.FrameTimeVector, float))
        elif milliseconds_per_frame:
            milliseconds = np.arange(frame_count) * float(milliseconds_per_frame)
        else:
            return list(range(frame_count))
        sampler = FrameSampler(fps)
        return [index for index, time in enumerate(milliseconds) if sampler.accept_time(time / 1000)]

    def _decode_frames(self, indices: list[int], frame_count: int) -> Iterator[np.ndarray]:
        import pydicom
        from pydicom import uid
        from pydicom.pixels import iter_pixels

        syntax = self._header.file_meta.TransferSyntaxUID
        if syntax in {uid.JPEGLossless, uid.JPEGLosslessSV1, *uid.JPEGLSTransferSyntaxes}:
            pixel_data = pydicom.dcmread(self.path).PixelData
            for index in indices:
                encoded_frame = pydicom.encaps.get_frame(pixel_data, index, number_of_frames=frame_count)
                yield self._decode_lossless_frame(encoded_frame, is_jpeg_ls=syntax in uid.JPEGLSTransferSyntaxes)
        else:  # pydicom seeks to each frame, which is impossible in a deflated file
            yield from iter_pixels(pydicom.dcmread(self.path) if syntax.is_deflated else self.path, indices=indices)

    def _decode_lossless_frame(self, encoded_frame: bytes, *, is_jpeg_ls: bool) -> np.ndarray:
        """Use imagecodecs, as pydicom's plug-ins are under the GPL or have no wheels for the latest Python."""
        import imagecodecs
        from pydicom.pixels import convert_color_space

        shape = (int(self._header.Rows), int(self._header.Columns), int(self._header.SamplesPerPixel))
        if is_jpeg_ls:
            values = imagecodecs.jpegls_decode(encoded_frame)
        else:  # equal input and output color spaces return the stored samples
            colorspace = "RGB" if shape[2] == 3 else None
            values = imagecodecs.jpeg8_decode(encoded_frame, colorspace=colorspace, outcolorspace=colorspace)
        if values.shape == (shape[2], *shape[:2]):  # JPEG-LS without interleaving
            values = np.moveaxis(values, 0, -1)
        if np.atleast_3d(values).shape != shape:
            raise ValueError(f"a frame has the shape {values.shape}, but the header declares {shape}")
        if self._header.PhotometricInterpretation == "YBR_FULL":
            return convert_color_space(values, "YBR_FULL", "RGB")
        return values

    def _convert_for_display(self, values: np.ndarray) -> np.ndarray:
        from pydicom.pixels import apply_color_lut

        interpretation = self._header.PhotometricInterpretation
        if interpretation == "PALETTE COLOR":
            return convert_to_rgb(apply_color_lut(values, self._header))
        pixels = np.ascontiguousarray(convert_to_rgb(values, int(self._header.BitsStored)))
        return 255 - pixels if interpretation == "MONOCHROME1" else pixels

    def _apply_aspect_ratio(self, pixels: np.ndarray) -> np.ndarray:
        pixel_height, pixel_width = map(float, self._header.get("PixelAspectRatio") or (1, 1))
        if pixel_height == pixel_width or min(pixel_height, pixel_width) <= 0:
            return pixels
        height = len(pixels)
        width = round(pixels.shape[1] * pixel_width / pixel_height)
        check_image_size(self.name, width, height)
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except InvalidFileError:
            raise
        except PermissionError as error:
            raise InvalidFileError(f"{self.name} cannot be read ({error.strerror}). Check its permissions.") from None
        except Exception as error:  # pydicom propagates any exception from a corrupt element or a missing codec
            raise InvalidFileError(
                f"{self.name} cannot be read as a DICOM image ({error}). Export it again without compression."
            ) from None
