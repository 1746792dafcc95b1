"""Writes a GIF or an MP4, from frames or from poses. A subprocess runs this, so it does not import JAX."""

from __future__ import annotations

import itertools
import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxrl_sentinel.errors import UsageError

if TYPE_CHECKING:
    from brax.base import Transform
    from mujoco import MjModel

SUFFIXES = (".gif", ".mp4")


def save(frames: Iterable[ArrayLike], path: Path, frames_a_second: float = 25) -> None:
    """Each frame is a `[height, width, 3]` uint8 image."""
    (_save_mp4 if path.suffix.lower() == ".mp4" else _save_gif)(frames, path, frames_a_second)


def _save_gif(frames: Iterable[ArrayLike], path: Path, rate: float) -> None:
    from PIL import Image

    first, *rest = (Image.fromarray(np.asarray(x)).quantize(method=Image.Quantize.FASTOCTREE) for x in frames)
    first.save(path, save_all=True, append_images=rest, duration=1000 / rate, loop=0)


def _save_mp4(frames: Iterable[ArrayLike], path: Path, rate: float) -> None:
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


_WIDTH, _HEIGHT, _FRAMES_A_SECOND = 480, 360, 25
_ADVICE = "It needs EGL (apt install libegl1), or another MUJOCO_GL. A .html file needs neither."


def film(model: MjModel, timestep: float, poses: list[Transform], path: Path) -> None:
    """Films the poses of a MuJoCo model's bodies, with no display.

    MuJoCo chooses its OpenGL when it is imported, and a bad driver ends the process. So this runs in a new
    one. The film plays in real time, so steps are left out where they are short.
    """
    stride = max(round(1 / (_FRAMES_A_SECOND * timestep)), 1)
    places = [(np.asarray(pose.pos, float), np.asarray(pose.rot, float)) for pose in poses[::stride]]
    defaults = {"MUJOCO_GL": "egl"} if sys.platform == "linux" else {}
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps((model, places, path, 1 / (stride * timestep))),
        env=defaults | os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
    )
    if done.returncode:
        said = done.stdout.decode(errors="replace").strip() or f"status {done.returncode}"
        raise UsageError(f"MuJoCo could not draw the episode ({said}). {_ADVICE}")


def _frames(model: MjModel, places: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[np.ndarray]:
    """The bodies are put where the simulator had them, even if that pulls a joint apart."""
    import mujoco

    data, size, camera = mujoco.MjData(model), model.vis.global_, camera_of(model)
    size.offwidth, size.offheight = _WIDTH, _HEIGHT
    model.vis.quality.shadowsize, model.vis.quality.offsamples = 1024, 0  # these take most of a CPU's time
    model.geom_size[model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE, :2] = 0  # endless, as for the physics
    mujoco.mj_forward(model, data)
    attached = [
        (data.xipos, data.ximat, model.body_ipos, model.body_iquat, range(model.nbody)),
        (data.geom_xpos, data.geom_xmat, model.geom_pos, model.geom_quat, model.geom_bodyid),
        (data.site_xpos, data.site_xmat, model.site_pos, model.site_quat, model.site_bodyid),
    ]
    with mujoco.Renderer(model, _HEIGHT, _WIDTH) as renderer:
        renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        for data.xpos[1:], data.xquat[1:] in places:
            for matrix, quaternion in zip(data.xmat, data.xquat, strict=True):
                mujoco.mju_quat2Mat(matrix, quaternion)
            for arrays in attached:
                for item in zip(*arrays, strict=True):
                    mujoco.mj_local2Global(data, *item, 0)
            for update in (mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_tendon):
                update(model, data)
            renderer.update_scene(data, camera)
            yield renderer.render()


def camera_of(model: MjModel) -> int:
    """The first that follows a free body, which would walk out of a fixed one's view. Or else the first."""
    import mujoco

    free = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
    modes = [mujoco.mjtCamLight.mjCAMLIGHT_TRACK.value, mujoco.mjtCamLight.mjCAMLIGHT_TRACKCOM.value]
    follows = np.isin(model.cam_mode, modes) & np.isin(model.body_rootid[model.cam_bodyid], free)
    return int(follows.argmax()) if model.ncam else -1


if __name__ == "__main__":
    try:
        model, places, path, rate = pickle.load(sys.stdin.buffer)
        save(_frames(model, places), path, rate)
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
        sys.exit(1)
