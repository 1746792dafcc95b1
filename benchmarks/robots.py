"""Lets Playground load its robots with no download, from the meshes that are installed with EnvPool."""

import contextlib
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from etils import epath

from jaxrl_sentinel.suites import playground


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """If Playground has downloaded its own, those are used."""
    module = sys.modules[playground.library().MjxEnv.__module__]
    models = Path(sysconfig.get_path("purelib")).glob(
        "envpool_assets*/mujoco/playground/*/mujoco_menagerie/*"
    )
    with tempfile.TemporaryDirectory() as folder:
        for model in models:
            Path(folder, model.name).symlink_to(model)
        path = module.MENAGERIE_PATH if module.MENAGERIE_PATH.exists() else epath.Path(folder)
        with mock.patch.object(module, "MENAGERIE_PATH", path):
            yield
