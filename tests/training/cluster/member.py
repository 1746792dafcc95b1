"""One of two processes with two devices each: `member.py FOLDER ADDRESS PROCESS_ID`.

Starting a pair is slow, so one pair plays every scene in turn, and writes down what happened.
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import jaxrl_sentinel as js
from jaxrl_sentinel.algorithms import ppo
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.job import Job
from jaxrl_sentinel.training.storage import store
from tests.runs import USER_ENVS, flags
from tests.toys import SMALL, Point, flip_bit


def update_on_a_fixed_batch():
    algorithm, mesh = (
        ppo.PPO(Point.spec, ppo.Config(**SMALL, max_grad_norm=100)),
        devices.mesh_of(jax.devices()),
    )
    algorithm.optimizer = optax.sgd(0.1)
    rng, batch = np.random.default_rng(0), Trajectories.blank(Point.spec, 6, 16)
    for field in (batch.obs, batch.sample, batch.reward):
        field[:] = rng.normal(size=field.shape)
    batch.usable[:], batch.log_prob[:] = rng.random((6, 16)) < np.linspace(0.4, 1, 16), -1
    batch = jax.tree.map(lambda x: devices.place(x, jax.NamedSharding(mesh, devices.BATCH)), batch)
    state = jax.jit(algorithm.init, out_shardings=devices.shardings(devices.STATE, mesh, devices.STATE))(
        jax.random.key(0)
    )
    step = devices.mapped(
        algorithm.step, mesh, (devices.STATE, devices.BATCH), (devices.STATE, devices.REPLICATED)
    )
    return store.flatten(step(state, batch)[0])


def audits():
    mesh = devices.mesh_of(jax.devices())
    same = devices.place(np.ones(3, np.float32), jax.NamedSharding(mesh, devices.REPLICATED))
    rows = np.ones((4, 2), np.float32)
    rows[3, 1] = np.nan
    split = devices.place(rows, jax.NamedSharding(mesh, devices.SPLIT))
    flipped = flip_bit(same, replica=0 if jax.process_index() == 1 else None, element=2)
    return {
        "healthy": js.audit({"same": same, "local": np.ones(2)}).to_dict(),
        "flipped": js.audit({"same": same, "flipped": flipped}).to_dict(),
        "data": js.audit(split, stacked=False).to_dict(),
        "stacked": js.audit(split).to_dict(),
    }


@contextlib.contextmanager
def a_bit_flipped_in_process_1():
    step, pending = Job.step, [3]

    def faulty(job, state, batch):
        result, update = step(job, state, batch)
        if int(result.counters.updates) in pending:
            pending.clear()
            head = result.learner.params["value"]["head"]
            head["kernel"] = flip_bit(head["kernel"], replica=1 if jax.process_index() == 1 else None)
        return result, update

    Job.step = faulty
    yield
    Job.step = step


def play(folder, address, process):
    place, notes = [f"--coordinator={address}", "--num-processes=2", f"--process-id={process}"], {}

    def train(scene, *arguments):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            status = main(["train", *arguments, f"--out={folder / scene}", *place])
        notes[scene] = {"status": status, "said": said.getvalue()}
        return status

    reach = ["brax", f"{USER_ENVS}:Reach", *flags(learning_rate=0.01, steps=3840, checkpoint_every="1M")]
    train("mismatch", *reach, f"--seed={process}")
    notes["audits"] = audits()
    np.savez(folder / f"update-{process}.npz", **update_on_a_fixed_batch())
    train("ppo", *reach)
    small = ["--devices=2", "--num-evals=1", "--checkpoint-every=1M", "--policy-hidden-sizes=8"]
    train("apg", "brax", f"{USER_ENVS}:Kinked", "--algo=apg", "--horizon-length=6", *small)
    train(
        "vtrace", "envpool", "CartPole-v1", "--algo=vtrace", "--steps=200k", "--env-batch-size=48", *small[:3]
    )
    with a_bit_flipped_in_process_1():
        train("rollback", *reach, "--on-fault=skip")
    with a_bit_flipped_in_process_1():
        status = train("flip", *reach)
    (folder / f"notes-{process}.json").write_text(json.dumps(notes))
    return status


if __name__ == "__main__":
    sys.exit(play(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
