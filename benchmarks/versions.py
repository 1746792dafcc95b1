"""Explains a real upgrade of MJX, and measures what comparing two versions costs.

    python benchmarks/versions.py upgrade OLD_PYTHON NEW_PYTHON
    python benchmarks/versions.py cost

`upgrade` needs this package and Playground in two environments. It records steps of a humanoid under the
first, and compares under the second. `cost` times `js.compare` against tracing, compiling and running both
versions. Each timing has a process of its own and no compilation cache, and the two kinds take turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxrl_sentinel as js

Pair = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]


def humanoid(integrator: str, damping: float = 1.0) -> tuple[Callable[..., Any], tuple[jax.Array, ...]]:
    """One step of a humanoid that spins as it touches the floor."""
    import mujoco
    from mujoco import mjx

    spec = find_spec("mujoco_playground")
    assert spec is not None and spec.origin, "This needs the playground extra."
    model = mujoco.MjModel.from_xml_path(
        str(Path(spec.origin).parent / "_src/dm_control_suite/xmls/humanoid.xml")
    )
    model.opt.integrator = getattr(mujoco.mjtIntegrator, f"mjINT_{integrator.upper()}")
    model.dof_damping *= damping
    on_device, data = mjx.put_model(model, impl="jax"), mjx.make_data(model, impl="jax")

    @jax.jit
    def step(qpos: jax.Array, qvel: jax.Array, ctrl: jax.Array) -> tuple[jax.Array, jax.Array]:
        after = mjx.step(on_device, data.replace(qpos=qpos, qvel=qvel, ctrl=ctrl))
        return after.qpos, after.qvel

    qvel = jnp.sin(jnp.arange(model.nv)).at[3:6].set(jnp.array([9.0, -5.0, 7.0]))
    return step, (data.qpos.at[2].set(1.28), qvel, jnp.cos(jnp.arange(model.nu)) / 2)


def record(folder: str) -> None:
    for integrator in ("euler", "rk4"):
        step, args = humanoid(integrator)
        path = js.record(step, *args).save(Path(folder, f"{integrator}.rec"))
        print(f"{path.name}: {path.stat().st_size / 1e6:.2f} MB", flush=True)


def compare(folder: str) -> None:
    os.chdir(folder)
    for integrator in ("euler", "rk4"):
        print(js.compare(humanoid(integrator)[0], against=f"{integrator}.rec"), flush=True)


def upgrade(old_python: str, new_python: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([old_python, __file__, "record", folder], check=True)
        subprocess.run([new_python, __file__, "compare", folder], check=True)


def simulator() -> Pair:
    old, args = humanoid("euler")
    return humanoid("euler", damping=1.01)[0], old, args


def gradient() -> Pair:
    def of(activation: Callable[[jax.Array], jax.Array]) -> Callable[..., Any]:
        def loss(layers: list[jax.Array], x: jax.Array) -> jax.Array:
            for number, weights in enumerate(layers):
                x = (activation if number == 2 else jnp.tanh)(x @ weights)
            return jnp.square(x).mean()

        return jax.jit(jax.grad(loss))

    *layers, x = jax.random.normal(jax.random.key(0), (5, 256, 256)) / 16
    return of(jax.nn.soft_sign), of(jnp.tanh), (layers, x)


def rollout() -> Pair:
    """A policy swings 256 pendulums for 1,000 steps, and their speed gets a lower limit."""

    def of(limit: float) -> Callable[..., Any]:
        def run(first: jax.Array, second: jax.Array, angle: jax.Array) -> jax.Array:
            def step(state: tuple[jax.Array, ...], _: None) -> tuple[tuple[jax.Array, ...], jax.Array]:
                angle, speed = state
                torque = jnp.tanh(jnp.stack([jnp.cos(angle), jnp.sin(angle), speed], 1) @ first) @ second
                speed = jnp.clip(speed + 0.05 * (15 * jnp.sin(angle) + torque), -limit, limit)
                return (angle + 0.05 * speed, speed), jnp.cos(angle).mean()

            return lax.scan(step, (angle, 0 * angle), length=1000)[1]

        return jax.jit(run)

    weights = jax.random.normal(jax.random.key(0), (4, 64)) / 4
    return of(7.5), of(8.0), (weights[:3], weights[3], jnp.linspace(-3, 3, 256))


def long_loop() -> Pair:
    """A chaotic loop of a million steps, rewritten, which changes near its end."""

    def old(t: jax.Array, x: jax.Array) -> jax.Array:
        return 3.9 * x * (1 - x)

    def new(t: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(t < 999_000, 3.9, 3.8) * (x - x * x)

    new_loop, old_loop = (jax.jit(lambda x, f=f: lax.fori_loop(0, 10**6, f, x)) for f in (new, old))
    return new_loop, old_loop, (jnp.linspace(0.1, 0.4, 16),)


def small() -> Pair:
    def of(limit: float) -> Callable[..., Any]:
        return jax.jit(
            lambda v: lax.scan(lambda v, _: (jnp.minimum(1.05 * v + 0.01, limit),) * 2, v, length=40)
        )

    return of(2.1), of(3.0), (jnp.ones(()),)


PAIRS = {pair.__name__: pair for pair in (simulator, gradient, rollout, long_loop, small)}


def timed(name: str, how: str) -> None:
    new, old, args = PAIRS[name]()
    compare_versions, start = js.compare, time.perf_counter()
    if how == "run":
        jax.block_until_ready([new(*args), old(*args)])
    else:
        assert compare_versions(new, *args, against=old).origin
    print(time.perf_counter() - start)


def cost(*names: str) -> None:
    def seconds(name: str, how: str) -> float:
        environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
        output = subprocess.check_output([sys.executable, __file__, "timed", name, how], env=environment)
        return float(output.split()[-1])

    for name in names or PAIRS:
        pairs = [(seconds(name, "run"), seconds(name, "compare")) for _ in range(3)]
        run, compared = map(statistics.median, zip(*pairs, strict=True))
        print(
            f"{name:10} both run in {run:5.2f} s, compared in {compared:5.2f} s: {compared / run:.1f} times"
        )


if __name__ == "__main__":
    commands: dict[str, Any] = {each.__name__: each for each in (upgrade, cost, record, compare, timed)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](*sys.argv[2:])
