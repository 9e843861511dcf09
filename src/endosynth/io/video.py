"""Frame sampling from video files."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np

from endosynth.io.images import InvalidFileError, check_image_size

_THUMBNAIL_SIZE = 32
_MIN_PIXEL_CHANGE = 8  # gray levels in the thumbnail; noise and compression artifacts stay below this
_MIN_CHANGED_FRACTION = 0.02  # more than the area of an on-screen clock
_DURATION_TOLERANCE_SECONDS = 2
_TIMESTAMP_TOLERANCE_SECONDS = 1e-6
_DEFAULT_FRAME_RATE = 25
_UNSPECIFIED_COLORSPACE = 2  # AVCOL_SPC_UNSPECIFIED
_MAX_SD_HEIGHT = 576
_MICROSECONDS_PER_SECOND = 1e6


class StaticFrameFilter:
    """Drops frames that are nearly identical to the last accepted frame, as in a frozen video."""

    def __init__(self) -> None:
        self._last_thumbnail: np.ndarray | None = None

    def accept_frame(self, pixels: np.ndarray) -> bool:
        """Return whether to keep the frame. An accepted frame becomes the reference for the next ones."""
        thumbnail = cv2.resize(pixels, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
        if self._last_thumbnail is not None:
            is_changed = cv2.absdiff(thumbnail, self._last_thumbnail).max(axis=2) > _MIN_PIXEL_CHANGE
            if is_changed.mean() < _MIN_CHANGED_FRACTION:
                return False
        self._last_thumbnail = thumbnail
        return True


class FrameSampler:
    """Selects the first frame in each interval of 1 / `fps` seconds, whether or not the frame rate is constant."""

    def __init__(self, fps: float) -> None:
        self._fps = fps
        self._last_interval = -1

    def accept_time(self, seconds: float) -> bool:
        interval = math.floor((seconds + _TIMESTAMP_TOLERANCE_SECONDS) * self._fps)
        is_new_interval = interval > self._last_interval
        self._last_interval = max(interval, self._last_interval)
        return is_new_interval


def iterate_video_frames(source: Path | BinaryIO, name: str, fps: float) -> Iterator[tuple[int, np.ndarray]]:
    """Yield (frame index, RGB uint8 pixels) at `fps` frames per second, skipping static frames.

    `source` is a path or a binary stream. `name` identifies it in error messages.
    """
    import av

    static_filter = StaticFrameFilter()
    sampler = FrameSampler(fps)
    index = -1
    try:
        # With a file object and all protocols disabled, a playlist disguised as a video cannot fetch anything.
        with (
            source.open("rb") if isinstance(source, Path) else source as file,
            av.open(file, options={"protocol_whitelist": "none"}) as container,
        ):
            stream = next((stream for stream in container.streams.video if stream.cctx), None)
            if stream is None:
                raise InvalidFileError(f"{name} has no video stream in a supported codec. Convert it to H.264.")
            check_image_size(name, stream.cctx.width, stream.cctx.height)
            stream.cctx.thread_type = "AUTO"
            frame_rate = float(stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE)
            frames = _deinterlace_frames(_decode_stream(container, stream, name), stream)
            for index, (seconds, frame) in enumerate(_add_timestamps(frames, 1 / frame_rate)):
                if not sampler.accept_time(seconds):
                    continue
                pixels = _convert_for_display(frame, stream, name)
                if static_filter.accept_frame(pixels):
                    yield index, pixels
    except (av.FFmpegError, OSError) as error:
        raise InvalidFileError(f"{name} cannot be read as a video ({error}). Replace it with an intact copy.") from None
    if index < 0:
        raise InvalidFileError(f"{name} contains no frames. Replace it with an intact copy.")


def _decode_stream(container: Any, stream: Any, name: str) -> Iterator[Any]:
    """Yield the frames of `stream`, then check for truncation, which FFmpeg does not report for AVI and Matroska."""
    decoded_seconds = 0.0
    for packet in container.demux():  # all streams, because the audio may be longer than the video
        timestamp = packet.pts if packet.dts is None else packet.dts
        if timestamp is not None:
            decoded_seconds = max(decoded_seconds, float((timestamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index == stream.index:
            yield from packet.decode()
    seconds_by_format = {
        "avi": stream.frames * stream.time_base,
        "matroska,webm": (container.duration or 0) / _MICROSECONDS_PER_SECOND,
    }
    declared_seconds = float(seconds_by_format.get(container.format.name, 0))
    if decoded_seconds < declared_seconds - _DURATION_TOLERANCE_SECONDS:
        raise InvalidFileError(
            f"{name} is truncated after {decoded_seconds:.0f} of its {declared_seconds:.0f} s. "
            "Replace it with an intact copy."
        )


def _deinterlace_frames(frames: Iterator[Any], stream: Any) -> Iterator[Any]:
    """Yield one progressive frame for each frame, using FFmpeg's yadif filter from the first interlaced frame on."""
    import av

    for first_frame in frames:
        if first_frame.interlaced_frame:
            break
        yield first_frame
    else:
        return
    graph = av.filter.Graph()
    buffer = graph.add_buffer(
        width=first_frame.width, height=first_frame.height, format=first_frame.format, time_base=stream.time_base
    )
    graph.link_nodes(buffer, graph.add("yadif", "deint=interlaced"), graph.add("buffersink")).configure()
    for frame in chain([first_frame], frames, [None]):  # None flushes the filter
        graph.push(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.pull()


def _add_timestamps(frames: Iterator[Any], frame_duration: float) -> Iterator[tuple[float, Any]]:
    """Yield (seconds since the first frame, frame). A missing timestamp is the last one plus `frame_duration`."""
    seconds = -frame_duration
    start_time = None
    for frame in frames:
        if frame.time is None:
            seconds += frame_duration
        else:
            # Timestamps restart in concatenated recordings. Smaller steps back come from reordered frames.
            if start_time is None or frame.time - start_time < seconds - _DURATION_TOLERANCE_SECONDS:
                start_time = frame.time - (seconds + frame_duration)
            seconds = frame.time - start_time
        yield seconds, frame


def _convert_for_display(frame: Any, stream: Any, name: str) -> np.ndarray:
    """Apply the pixel aspect ratio (SD video has non-square pixels) and the rotation, as a video player does."""
    width = round(frame.width * (stream.sample_aspect_ratio or 1))
    check_image_size(name, width, frame.height)
    # Players assume BT.709 for HD video without a color tag, whereas FFmpeg assumes BT.601.
    is_untagged_hd = frame.colorspace == _UNSPECIFIED_COLORSPACE and min(frame.width, frame.height) > _MAX_SD_HEIGHT
    colorspace = "ITU709" if is_untagged_hd else None
    pixels = frame.to_ndarray(format="rgb24", width=width, height=frame.height, src_colorspace=colorspace)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
