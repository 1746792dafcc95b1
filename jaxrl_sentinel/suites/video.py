"""Encodes frames as a GIF or an MP4. A subprocess imports this, so it does not import JAX."""

import itertools
from collections.abc import Iterable
from fractions import Fraction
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
    import av
    from PIL import Image

    images = (Image.fromarray(np.asarray(x)) for x in frames)
    first = next(images)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=Fraction(rate).limit_denominator(100))
        stream.width, stream.height = (side + side % 2 for side in first.size)  # H.264 needs even sides
        for image in itertools.chain([first], images):
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
