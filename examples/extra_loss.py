"""PPO with an extra loss: a pole that leans left should get the mirror image of the push for leaning right.

python examples/extra_loss.py
jaxrl-sentinel train brax inverted_pendulum --algo examples/extra_loss.py:MirrorPPO --mirror-cost 0.5
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

import jaxrl_sentinel as js


class MirrorPPO(js.PPO):
    @dataclasses.dataclass(frozen=True)
    class Config(js.PPO.Config):
        mirror_cost: float = js.setting(1.0, "The weight of the mirror loss.", zero=True)

    def loss(self, params: Any, normalizer: Any, samples: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
        total, metrics = super().loss(params, normalizer, samples)
        policy, _ = self.agent.apply(params, normalizer, samples.obs)
        mirrored, _ = self.agent.apply(params, normalizer, -samples.obs)
        asymmetry = jnp.square(policy.mode() + mirrored.mode()).sum(-1)
        mirror_loss = (samples.weight * asymmetry).mean()  # the weight leaves invalid steps out
        return total + self.config.mirror_cost * mirror_loss, metrics | {"mirror_loss": mirror_loss}


def show(env_steps: int, row: dict[str, float]) -> None:
    if "eval/episode_reward" in row and env_steps:
        score, mirror_loss = row["eval/episode_reward"], row["training/mirror_loss"]
        print(f"step {env_steps}: return {score:.0f}, mirror loss {mirror_loss:.4f}")


if __name__ == "__main__":
    js.train("inverted_pendulum", algo=MirrorPPO, steps="100k", episode_length=200, sinks=[show])
