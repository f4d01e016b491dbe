"""Clips: a video file or a list of frames, of which a few evenly spaced frames are decoded."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from PIL import Image

from vlm_ddp.dataset.media.images import MAX_PIXELS, Picture
from vlm_ddp.util import extras
from vlm_ddp.util.errors import BadRow, first_line

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg")
# No playlists: they would open other files and URLs.
CONTAINERS = "mov,matroska,avi,mpeg,mpegts,gif"
DEFAULT_FRAMES = 8


class Packet(NamedTuple):
    """One compressed frame of a video file."""

    time: int  # in units of the track's `time_base`
    is_keyframe: bool  # decoding can start here
    hidden: bool  # other frames need it, but it is never shown


@dataclass
class Frames:
    images: list[Image.Image]
    seconds: list[float]  # at which each is shown
    duration: float


@dataclass(frozen=True, slots=True)
class Clip:
    """A clip that has not been decoded. It stands wherever a `Picture` can."""

    files: tuple[Picture, ...]  # its frames, a second apart; or, if `encoded`, one video file
    encoded: bool = False

    def __str__(self) -> str:
        name = self.path or "the embedded clip"
        if self.encoded:
            return name
        return f"{name} and {len(self.files) - 1} more frames"

    @property
    def path(self) -> str:
        return self.files[0].path

    @property
    def data(self) -> bytes | None:
        return self.files[0].data

    def identity(self) -> str:
        return "clip\0" + "\0".join(file.identity() for file in self.files)

    def digest(self) -> str:
        if not self.encoded:
            return xxhash.xxh3_128_hexdigest("".join(file.digest() for file in self.files).encode())
        return self.files[0].document()

    def document(self) -> str:
        """A clip has no pages, so it is its own document."""
        return self.digest()

    def sample(self, count: int, side: int | None = None) -> Frames:
        """Up to `count` evenly spaced frames, the first and the last among them."""
        if self.encoded:
            frames = self.decode_file(count)
        else:
            chosen = evenly(len(self.files), count)
            images = [self.files[index].open(side) for index in chosen]
            frames = Frames(images, [float(index) for index in chosen], len(self.files))
        size = frames.images[0].size
        for index, image in enumerate(frames.images):
            if image.size != size:
                frames.images[index] = image.resize(size)
        return frames

    def decode_file(self, count: int) -> Frames:
        av = extras.require("av")
        options = {"format_whitelist": CONTAINERS}
        with self.files[0].stream() as stream:
            try:
                with av.open(stream, "r", container_options=options) as container:
                    return decode(container, count)
            except av.FFmpegError as error:
                reason = error.strerror or first_line(error)
                raise BadRow(f"{self} is damaged or not a video: {reason}") from None
            except OSError as error:
                raise BadRow(f"can't read {self}: {error.strerror}") from None
            except BadRow as error:
                raise BadRow(f"{self} {error}") from None

    def check(self) -> None:
        if self.encoded:
            self.sample(2)  # the first and the last frame, which finds a file that is cut off
        else:
            for file in self.files:
                file.check()

    def open(self, side: int | None = None) -> Image.Image:
        """Four frames side by side, for reports."""
        images = self.sample(4, side).images
        return Image.fromarray(np.hstack([np.asarray(image) for image in images]))


def evenly(total: int, count: int) -> list[int]:
    return np.linspace(0, total - 1, min(count, total)).round().astype(int).tolist()


def decode(container: Any, count: int) -> Frames:
    """Choose frames by their packets, and decode each from the key frame before it."""
    if not container.streams.video:
        raise BadRow("has no picture")
    track = container.streams.video[0]
    if track.cctx.width * track.cctx.height > MAX_PIXELS:
        raise BadRow(f"is over the limit of {MAX_PIXELS:,} pixels; scale it down")
    packets = [Packet(p.pts, p.is_keyframe, p.is_discard) for p in container.demux(track) if p.size]
    # An AVI file counts dropped frames too, so it may have fewer than it says.
    if len(packets) < track.frames and container.format.name != "avi":
        raise BadRow(f"is cut off: it has {len(packets):,} of its {track.frames:,} frames")
    if not packets or any(packet.time is None for packet in packets):
        raise BadRow("has no frames with times; convert it to MP4")
    times = sorted(packet.time for packet in packets if not packet.hidden)
    keys = sorted(packet.time for packet in packets if packet.is_keyframe) or times[:1]
    # Most frames of an MPEG file get their times by counting, which a seek upsets.
    if container.format.name == "mpeg":
        keys = keys[:1]
    chosen = [times[index] for index in evenly(len(times), count)]
    seconds = [float((time - times[0]) * track.time_base) for time in chosen]
    length = float((times[-1] - times[0]) * track.time_base) + 1 / float(track.average_rate or 25)
    return Frames(list(frames_at(container, chosen, keys)), seconds, length)


def frames_at(container: Any, times: Sequence[int], keys: Sequence[int]) -> Iterator[Image.Image]:
    # Use neither FFmpeg's threads nor PyAV's shared converter: a forked DataLoader worker would
    # wait forever for threads that only its parent has.
    container.streams.video[0].cctx.thread_count = 1
    converter = extras.require("av").video.reformatter.VideoReformatter()
    decoding: Iterator[Any] = iter(())
    reached = None  # the time of the last frame decoded
    for time in times:
        earlier = keys[: bisect.bisect_right(keys, time)] or keys[:1]
        if reached is None or earlier[-1] > reached:
            decoding = decoding_from(container, earlier)
        frame = next((frame for frame in decoding if frame.pts >= time), None)
        if frame is None or frame.pts != time:
            raise BadRow("is damaged: some frames can't be decoded")
        reached = time
        image = converter.reformat(frame, format="rgb24", threads=1).to_image()
        yield image.rotate(frame.rotation, expand=True)  # phones record sideways, and note the turn


def decoding_from(container: Any, keys: Sequence[int]) -> Iterator[Any]:
    """Decode from the last key frame, or an earlier one if the seek lands too late, as in AVI."""
    track = container.streams.video[0]
    for time in [*reversed(keys[-4:]), 0]:
        container.seek(time, stream=track)
        frames = container.decode(track)
        first = next(frames, None)
        if first and first.key_frame and first.pts <= keys[-1]:
            return itertools.chain([first], frames)
    return iter(())
