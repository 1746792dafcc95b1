"""Times `check_gradient`, `compare` and `locate_divergence` against a cold compile and run of the gradient.

python benchmarks/finite_cost.py

Each program is timed as it is, and with a planted fault, which the tool then has to find.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import tyro
from brax import envs
from mujoco import mjx

import jaxrl_sentinel as js

Program = tuple[Callable[[Any, Any], jax.Array], Any, Any]
"""`loss(params, x)`, and its arguments."""


def network(module: nn.Module, *shape: int) -> Program:
    x = jax.random.normal(jax.random.key(0), shape)
    return (
        lambda params, x: jnp.square(module.apply(params, x)).mean(),
        module.init(jax.random.key(1), x),
        x,
    )


def attention() -> Program:
    def block() -> list[Any]:
        return [nn.MultiHeadDotProductAttention(4), nn.LayerNorm(), nn.Dense(256), nn.gelu, nn.Dense(64)]

    return network(nn.Sequential([layer for _ in range(4) for layer in block()]), 8, 32, 64)


def lstm() -> Program:
    return network(nn.Sequential([nn.RNN(nn.OptimizedLSTMCell(64)) for _ in range(2)]), 16, 50, 16)


def simulator(step: Callable[[jax.Array], jax.Array], size: int) -> Program:
    gain, x = np.random.default_rng(0).uniform(0.2, 0.9, (2, size)).astype(np.float32)
    return lambda gain, x: step(gain * x).sum(), gain, x


def brax_ant() -> Program:
    env = envs.get_environment("ant", backend="spring")
    state = jax.jit(env.reset)(jax.random.PRNGKey(0))
    return simulator(lambda action: env.pipeline_step(state.pipeline_state, action).q, env.action_size)


def mjx_ball() -> Program:
    xml = '<mujoco><worldbody><body><freejoint/><geom size="0.1"/></body></worldbody></mujoco>'
    model = mjx.put_model(mujoco.MjModel.from_xml_string(xml))
    data = mjx.make_data(model)
    return simulator(lambda velocity: mjx.step(model, data.replace(qvel=velocity)).qpos, 6)


def calls(program: Program, faulty: bool) -> dict[str, Callable[[], Any]]:
    loss, params, x = program
    steep = jax.custom_jvp(lambda x: x)
    steep.defjvp(lambda xs, dxs: (xs[0], 2 * dxs[0]))

    def after(fault: Callable[[Any], Any]) -> Callable[..., Any]:
        return jax.jit(lambda params, x: loss(params, fault(x) if faulty else x))

    def step(params: Any, x: jax.Array) -> Any:
        gradient = jax.grad(loss)(params, x)
        return jax.tree.map(jnp.subtract, params, gradient if faulty else jax.lax.pmean(gradient, "i"))

    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), params), np.stack([x, 0.5 * x])
    return {
        "gradient": lambda: jax.block_until_ready(jax.jit(jax.grad(loss))(params, x)),
        "check_gradient": lambda: js.check_gradient(after(steep), params, x),
        "compare": lambda: js.compare(after(lambda x: jax.lax.reduce_precision(x, 8, 1)), params, x),
        "locate_divergence": lambda: js.locate_divergence(jax.pmap(step, "i"), *stacked),
    }


def main(only: tuple[str, ...] = (), rounds: int = 3) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_num_cpu_devices", 2)
    for make in (x for x in (attention, lstm, brax_ant, mjx_ball) if not only or x.__name__ in only):
        program, times, verdicts = make(), dict[tuple[bool, str], list[float]](), {}
        for faulty in [False, True] * rounds:
            for name, call in calls(program, faulty).items():
                jax.clear_caches()
                began = time.perf_counter()
                verdicts[faulty, name] = getattr(call(), "verdict", "")
                times.setdefault((faulty, name), []).append(time.perf_counter() - began)
        cold = statistics.median(times.pop((False, "gradient")) + times.pop((True, "gradient")))
        print(f"{make.__name__}: the gradient takes {cold:.1f} s")
        for (faulty, name), own in times.items():
            print(f"  {name:18} {verdicts[faulty, name]:8} {statistics.median(own) / cold:.1f}×", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
