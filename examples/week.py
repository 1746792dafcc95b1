"""From three seeds to a policy that runs without JAX.

pip install ".[gymnasium,onnx,video]" "gymnasium[classic-control]"
python examples/week.py
"""

import time
from collections.abc import Callable
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime

import jaxrl_sentinel as js

TASK, STRONGER_GRAVITY = "Pendulum-v1", {"g": 13.0}
out = Path(time.strftime("runs/week-%Y%m%d-%H%M%S"))

# Train three seeds, and fine-tune the best on a changed environment.
results = js.train_seeds(TASK, range(3), library="gymnasium", steps="200k", out=out / "seeds")
best = max(results.values(), key=lambda result: result.metrics["eval/episode_reward"])
tuned = js.train(
    TASK,
    library="gymnasium",
    env_config=STRONGER_GRAVITY,
    init_from=best.run_dir,
    steps="100k",
    learning_rate=1e-3,
    out=out / "tuned",
)

print("The comparison is in", js.report(out / "seeds", tuned.run_dir, out=out / "comparison.html"))
print("The video is in", js.render(tuned.run_dir, out / "tuned.mp4"))
model = onnxruntime.InferenceSession(js.export(tuned.run_dir, out / "policy.onnx"))


def mean_return(act: Callable[[np.ndarray], np.ndarray], episodes: int = 5) -> float:
    env, total = gymnasium.make(TASK, **STRONGER_GRAVITY), 0.0
    for seed in range(episodes):
        (obs, _), ended = env.reset(seed=seed), False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(np.asarray(act(obs)))
            total, ended = total + reward, terminated or truncated
    return total / episodes


in_jax = mean_return(tuned.policy)
in_onnx = mean_return(lambda obs: model.run(["action"], {"obs": obs[None]})[0][0])
print(f"return {in_jax:.2f} in JAX, and {in_onnx:.2f} in onnxruntime")
