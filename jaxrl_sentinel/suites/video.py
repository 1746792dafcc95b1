"""Encodes frames as a GIF or an MP4. A subprocess imports this, so it does not import JAX."""

import contextlib
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

SUFFIXES = (".gif", ".mp4")


def save(frames: Iterable[Any], path: Path, frames_a_second: float = 25) -> None:
    """Each frame is a `[height, width, 3]` uint8 image."""
    (_save_mp4 if path.suffix.lower() == ".mp4" else _save_gif)(frames, path, frames_a_second)


def _save_gif(frames: Iterable[Any], path: Path, rate: float) -> None:
    from PIL import Image

    first, *rest = (Image.fromarray(np.asarray(x)).quantize(method=Image.Quantize.FASTOCTREE) for x in frames)
    first.save(path, save_all=True, append_images=rest, duration=1000 / rate, loop=0)


def _save_mp4(frames: Iterable[Any], path: Path, rate: float) -> None:
    import imageio_ffmpeg
    from PIL import Image

    images = (Image.fromarray(np.asarray(x)).convert("RGB") for x in frames)
    first = next(images)
    # H.264 needs even sides.
    options = {"macro_block_size": 2, "ffmpeg_log_level": "error"}
    with contextlib.closing(
        imageio_ffmpeg.write_frames(path.resolve(), first.size, fps=rate, **options)
    ) as writer:
        writer.send(None)
        for image in itertools.chain([first], images):
            writer.send(image.tobytes())
