"""What a run changes in its caller's process, and puts back when it ends."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxrl_sentinel import upstream, user_code

CACHE_BYTES = 2 * 2**30


def cache_folder() -> Path:
    """The user's folder for what this package keeps between runs."""
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxrl-sentinel"


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Within the block, compiled programs are cached, and a user's file can import its neighbours."""
    cpu_devices = jax.config.values["jax_num_cpu_devices"]
    try:
        with user_code.importing(), _compilation_cache():
            yield
    finally:
        upstream.restore_cpu_devices_option(cpu_devices)


@contextlib.contextmanager
def jax_options(**options: object) -> Iterator[None]:
    """For every thread, unlike JAX's own contexts."""
    before = {name: jax.config.values[name] for name in options}
    try:
        for name, value in options.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


@contextlib.contextmanager
def _compilation_cache() -> Iterator[None]:
    """A cache that the caller has set up, or turned off, is left as it is."""
    config = jax.config.values
    wanted = config["jax_compilation_cache_dir"] is None and config["jax_enable_compilation_cache"]
    folder = _prepared_cache() if wanted else None
    if folder is None:
        yield
        return
    limit = config["jax_compilation_cache_max_size"]
    with jax_options(
        jax_compilation_cache_dir=str(folder),
        jax_compilation_cache_max_size=CACHE_BYTES if limit == -1 else limit,
    ):
        compilation_cache.reset_cache()  # JAX reads those options only once
        try:
            yield
        finally:
            compilation_cache.reset_cache()


def _prepared_cache() -> Path | None:
    """None if the folder cannot be made."""
    try:
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        # JAX evicts by a second file beside each entry, and caches nothing more once it misses one.
        for entry in folder.glob("*-cache"):
            if not entry.with_name(entry.name.removesuffix("cache") + "atime").exists():
                entry.unlink(missing_ok=True)
    except (OSError, RuntimeError):  # the last is for a user with no home
        return None
    return folder
