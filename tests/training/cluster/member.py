"""One of two processes with two devices each: `member.py FOLDER ADDRESS PROCESS_ID`.

Starting a pair is slow, so one pair plays every scene in turn, and writes down what happened. Each starts
`jax.distributed` itself, as a user's program may. As on a TPU pod, JAX's index is not the id that it got.
"""

import contextlib
import io
import json
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax
from jax._src.distributed import global_state
from orbax.checkpoint._src.futures import signaling_client

import jaxrl_sentinel as js
from jaxrl_sentinel import doctor, installation
from jaxrl_sentinel.algorithms import ppo
from jaxrl_sentinel.cli.main import main
from jaxrl_sentinel.envs.host.trajectories import Trajectories
from jaxrl_sentinel.sentinel.processes import share
from jaxrl_sentinel.training import devices
from jaxrl_sentinel.training.jobs.base import Job
from jaxrl_sentinel.training.storage import store
from tests.runs import USER_ENVS, flags
from tests.toys import SMALL, Point, flip_bit
from tests.user_algorithms import Reinforce, Target

OWN_CODE = USER_ENVS.with_name("user_algorithms.py")
BRIEF = {"num_envs": 8, "unroll_length": 4, "episode_length": 4, "num_evals": 1, "checkpoint_every": "1M"}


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
def a_bit_flipped_on_the_last_device():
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


def join(address, process):
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    global_state.process_id = 1 - process  # from which the CPU's devices take their index


@contextlib.contextmanager
def as_a_pod_without_flags(process):
    """JAX knows every host's devices, but `jax.distributed` has not been started."""
    signaling_client.get_signaling_client.cache_clear()
    with mock.patch.object(global_state, "client", None), mock.patch("socket.gethostname") as hostname:
        hostname.return_value = f"worker-{process}"
        yield


def shared_among_odd_devices(process):
    """One process has fewer devices, and the other's are not listed together."""
    odd = [jax.devices()[i] for i in (2, 0, 3)]
    with mock.patch("jax.devices", lambda: odd), mock.patch("jax.local_device_count", lambda: 2 - process):
        return share(str(process) * 3000)


def own_program(folder):
    """With one device in each process, which is what SLURM often gives."""
    rows = []
    result = js.train(
        Target, Reinforce, out=folder, devices=1, steps=640, sinks=[lambda _, row: rows.append(row)], **BRIEF
    )
    return {"action": result.policy(np.zeros(1)).tolist(), "rows": len(rows)}


@contextlib.contextmanager
def terminated(process):
    step = Job.step

    def signalled(job, state, batch):
        if process == 0 and int(state.counters.updates) == 5:
            signal.raise_signal(signal.SIGTERM)
        return step(job, state, batch)

    with mock.patch.object(Job, "step", signalled):
        yield


def play(folder, address, process):
    place, notes = [f"--coordinator={address}", "--num-processes=2", f"--process-id={process}"], {}

    def command(scene, *words):
        with (
            contextlib.redirect_stderr(io.StringIO()) as said,
            contextlib.redirect_stdout(io.StringIO()) as out,
        ):
            status = main(words)
        notes[scene] = {"status": status, "said": said.getvalue(), "printed": out.getvalue()}
        return status

    def train(scene, *arguments, place=place):
        return command(scene, "train", *arguments, f"--out={folder / scene}", *place)

    join(address, process)
    notes["own program"] = own_program(folder / "own")
    target = ["jax", f"{OWN_CODE}:Target", f"--algo={OWN_CODE}:Reinforce", "--devices=1", "--steps=640"]
    target += [f"--{name.replace('_', '-')}={value}" for name, value in BRIEF.items()]
    with as_a_pod_without_flags(process):
        train("pod mistyped", *target, f"--num-envs={7 + process}", place=[])
        with terminated(process):
            train("pod", *target, place=[])
        command("pod resumed", "resume", str(folder / "pod"))
        with mock.patch.object(installation, "_LIBRARIES", ()):
            notes["doctor"] = {finding.name: finding.status for finding in doctor.examine()}
    train("miscounted", *target, place=[*place, "--num-processes=3"])
    train("same id", *target, place=[*place, "--process-id=1"])

    reach = ["brax", f"{USER_ENVS}:Reach", *flags(learning_rate=0.01, steps=3840, checkpoint_every="1M")]
    train("mismatch", *reach, f"--seed={process}")
    notes["audits"], notes["shared"] = audits(), shared_among_odd_devices(process)
    np.savez(folder / f"update-{process}.npz", **update_on_a_fixed_batch())
    train("ppo", *reach)
    small = ["--devices=2", "--num-evals=1", "--checkpoint-every=1M", "--policy-hidden-sizes=8"]
    train("apg", "brax", f"{USER_ENVS}:Kinked", "--algo=apg", "--horizon-length=6", *small)
    train(
        "vtrace", "envpool", "CartPole-v1", "--algo=vtrace", "--steps=300k", "--env-batch-size=48", *small[:3]
    )
    with a_bit_flipped_on_the_last_device():
        train("rollback", *reach, "--on-fault=skip")
    with a_bit_flipped_on_the_last_device():
        status = train("flip", *reach)
    (folder / f"notes-{process}.json").write_text(json.dumps(notes))
    return status


if __name__ == "__main__":
    sys.exit(play(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
