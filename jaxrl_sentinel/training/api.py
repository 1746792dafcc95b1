"""`js.train` and `js.resume`.

`python docs/generate.py` writes the keywords of `train` from the config classes, with their descriptions.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from jaxrl_sentinel.algorithms.base import Algorithm
from jaxrl_sentinel.suites.base import Suite
from jaxrl_sentinel.training import runs, seeds
from jaxrl_sentinel.training.runs import Result
from jaxrl_sentinel.training.sinks.base import Caller, ProgressFn
from jaxrl_sentinel.training.sinks.broadcast import Broadcast, Sinks
from jaxrl_sentinel.training.storage.run_folder import PathLike, RunFolder


def train(
    env: object,
    algo: str | type[Algorithm] | None = None,
    progress_fn: ProgressFn | None = None,
    *,
    sinks: Sinks | None = None,
    library: str | type[Suite] | None = None,
    out: PathLike | None = None,
    config: PathLike | None = None,
    preset: Literal["cpu", "accelerator"] | None = None,
    devices: int | None = None,
    steps: int | float | str | None = None,
    seed: int | None = None,
    init_from: PathLike | None = None,
    episode_length: int | None = None,
    action_repeat: int | None = None,
    action_masks: bool | None = None,
    resets: Literal["fresh", "ahead", "cached"] | None = None,
    reset_every: int | None = None,
    matmul_precision: Literal["default", "high", "highest"] | None = None,
    lanes: bool | None = None,
    stall_timeout: float | None = None,
    num_evals: int | None = None,
    num_eval_envs: int | None = None,
    eval_env: object = None,
    deterministic_eval: bool | None = None,
    run_evals: bool | None = None,
    checkpoint_every: int | float | str | None = None,
    on_fault: Literal["halt", "skip"] | None = None,
    max_consecutive_skips: int | None = None,
    max_quarantine_rate: float | None = None,
    debug_nans: bool | None = None,
    diagnose: bool | None = None,
    check_gradient: bool | None = None,
    wandb: str | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    detect_cluster: bool | None = None,
    env_config: Mapping[str, Any] | None = None,
    solver_iterations: int | None = None,
    randomization_fn: object = None,
    keep_info: Sequence[str] | None = None,
    bootstrap_on_timeout: bool | None = None,
    wrapper_info: bool | None = None,
    backend: str | None = None,
    env_batch_size: int | None = None,
    subprocesses: bool | None = None,
    num_envs: int | None = None,
    learning_rate: float | None = None,
    decay_steps: int | float | str | None = None,
    discounting: float | None = None,
    reward_scaling: float | None = None,
    max_grad_norm: float | None = None,
    normalize_observations: bool | None = None,
    policy_hidden_sizes: Sequence[int] | int | str | None = None,
    value_hidden_sizes: Sequence[int] | int | str | None = None,
    network: object = None,
    optimizer: object = None,
    policy_obs_key: str | None = None,
    value_obs_key: str | None = None,
    activation: Literal["auto", "swish", "relu", "tanh", "elu", "gelu"] | None = None,
    observation_clip: float | None = None,
    unroll_length: int | None = None,
    batch_size: int | None = None,
    entropy_cost: float | None = None,
    vf_coefficient: float | None = None,
    bfloat16: bool | None = None,
    distribution: Literal["tanh_normal", "normal"] | None = None,
    rnn_size: int | None = None,
    normalize_rewards: bool | None = None,
    num_minibatches: int | None = None,
    num_updates_per_batch: int | None = None,
    gae_lambda: float | None = None,
    clipping_epsilon: float | None = None,
    clipping_epsilon_value: float | None = None,
    normalize_advantage: bool | None = None,
    stray_cost: float | None = None,
    desired_kl: float | None = None,
    min_learning_rate: float | None = None,
    max_learning_rate: float | None = None,
    horizon_length: int | None = None,
    action_noise: float | None = None,
    terminal_value: bool | None = None,
    max_dropped_share: float | None = None,
    float64: bool | None = None,
    target_retention: float | None = None,
    critic_epochs: int | None = None,
    critic_learning_rate: float | None = None,
    vtrace_lambda: float | None = None,
    max_rho: float | None = None,
    queue_size: int | None = None,
    grad_updates_per_step: int | None = None,
    min_replay_size: int | None = None,
    max_replay_size: int | None = None,
    tau: float | None = None,
    q_network_batch_norm: bool | None = None,
    q_network_layer_norm: bool | None = None,
    pessimism: float | None = None,
    entropy_per_action: float | None = None,
    **own_settings: object,
) -> Result:
    """Trains a policy, and audits every update.

    A setting that is None comes from `config`, or else from the preset for the algorithm, the environment
    and the hardware. Each is also a flag of `jaxrl-sentinel train`.

    Args:
        env: a name, "file.py:Name" or "module:Name"; or an environment, its class, or a factory. It may be a
            `js.Env`, or from Brax, Playground or Gymnasium.
        algo: "ppo", which is the default, "apg", "vtrace" or "sac"; or a subclass of `js.Algorithm`, or
            "file.py:Name" for one.
        progress_fn: called as `progress_fn(env_steps, metrics)` after each evaluation, as in Brax.
        sinks: each is a `js.Sink`, or a function that gets every row as `fn(env_steps, row)`.
        library: where a named environment comes from: "brax", which is the default, "playground", "gymnax",
            "jumanji", "pgx", "envpool" or "gymnasium"; or a subclass of `js.Suite`. For an environment of
            your own, leave it out.
        out: the run folder. By default a new one under `runs/`.
        config: a TOML file of settings, such as another run's `config.toml`.
        preset: Whose defaults to use. By default the hardware's.
        devices: How many devices each process learns on. By default all that no actor needs.
        steps: Environment steps, rounded up to whole updates.
        seed: Fixes every random choice.
        init_from: A run folder whose weights and normaliser to start from.
        episode_length: The time limit of an episode. By default the task's own, or else 1,000 steps.
        action_repeat: Steps for which each action is held. By default the task's own.
        action_masks: Keep to the environment's action_mask, if it gives one.
        resets: Where an episode starts: from a fresh reset, from one made ahead, or from a cached one.
        reset_every: Steps of one environment after which the cached starts are replaced.
        matmul_precision: Of float32 matrix products on a GPU or TPU. By default highest for a simulator in
            JAX.
        lanes: Batch the physics with the environment axis last. By default where faster.
        stall_timeout: Stop after this many seconds without progress.
        num_evals: Evaluations, evenly spaced from the start to the end.
        num_eval_envs: Episodes in an evaluation. In JAX, up to 128 if they are short.
        eval_env: An environment for evaluation, from the same library.
        deterministic_eval: Evaluate the likeliest action, and not a sampled one.
        run_evals: Whether evaluations play any episodes.
        checkpoint_every: Steps between checkpoints. By default a tenth of the run.
        on_fault: What to do about a non-finite update.
        max_consecutive_skips: Stop once this many updates in a row were skipped.
        max_quarantine_rate: Stop once a larger share of recent episodes went non-finite.
        debug_nans: Run under jax.debug_nans, and stop at the first NaN of any kind.
        diagnose: Replay the first fault of each kind, and print the line that made it.
        check_gradient: With APG, check the simulator's gradient when a new run starts.
        wandb: Log to this project of Weights & Biases, as PROJECT or ENTITY/PROJECT.
        coordinator: HOST:PORT at which process 0 listens, and nowhere else.
        num_processes: How many processes take part.
        process_id: This process's number, from 0.
        detect_cluster: Ask SLURM or a TPU pod for the coordinator, the count and the id.
        env_config: Arguments for the environment's constructor. Join nested keys with dots.
        solver_iterations: (brax, playground) Iterations of MJX's constraint solver. APG needs 1.
        randomization_fn: (brax, playground) Randomises the physics. Playground has a default.
        keep_info: (brax, playground) Entries of `info` that outlive their episode.
        bootstrap_on_timeout: (brax, playground) Take an end with info['time_out'] as a truncation. On, except
            for inverted_pendulum.
        wrapper_info: (brax, playground) Give `info` the entries of the libraries' training wrappers. Cached
            starts always do.
        backend: (brax) Brax's physics: generalized, mjx, positional or spring.
        env_batch_size: (envpool) Makes EnvPool asynchronous: act on this many at a time.
        subprocesses: (gymnasium) Give each Gymnasium environment a process of its own.
        num_envs: Environments stepped side by side.
        learning_rate: The optimiser's step size.
        decay_steps: Steps over which the rate falls to a tenth.
        discounting: The discount, γ.
        reward_scaling: Multiplies rewards in the loss, not in reports.
        max_grad_norm: Clips the gradient's norm: the policy's and the value's apart, if they share no
            weights.
        normalize_observations: Standardise observations with running statistics.
        policy_hidden_sizes: The policy's layers, as in 64,64.
        value_hidden_sizes: The value function's layers.
        network: By default, by observation shape. gru and lstm add a memory to that.
        optimizer: RMSProp has IMPALA's constants.
        policy_obs_key: The one entry of a dictionary observation for the policy.
        value_obs_key: Likewise, for the value function. By default it reads all.
        activation: Of the built-in networks. auto is swish, but ReLU for images.
        observation_clip: Clip normalised observations at this size. By default large ones are only
            compressed.
        unroll_length: (ppo, vtrace, sac) Steps in a trajectory.
        batch_size: (ppo, vtrace, sac) Trajectories in one step of the optimiser; for SAC, transitions.
        entropy_cost: (ppo, vtrace) The weight of the entropy bonus.
        vf_coefficient: (ppo, vtrace) The weight of half the squared value error.
        bfloat16: (ppo, vtrace) Compute the network in bfloat16. Its weights stay float32.
        distribution: (ppo, vtrace) Of continuous actions. normal is clipped, and its scale ignores the
            observation.
        rnn_size: (ppo, vtrace) Units in the cell of a gru or lstm network.
        normalize_rewards: (ppo, vtrace) Divide rewards by the running spread of the discounted return.
        num_minibatches: (ppo) Minibatches collected for each update.
        num_updates_per_batch: (ppo) Epochs: passes over the minibatches of an update.
        gae_lambda: (ppo) The λ of advantage estimation.
        clipping_epsilon: (ppo) How far the probability ratio may move from 1.
        clipping_epsilon_value: (ppo) How far the value may move in one update.
        normalize_advantage: (ppo) Standardise the advantages of each update.
        stray_cost: (ppo) Pulls back a probability ratio that has halved or doubled.
        desired_kl: (ppo) Adapt the learning rate to keep the KL divergence near this.
        min_learning_rate: (ppo) The lowest rate to which desired_kl may lead.
        max_learning_rate: (ppo) The highest rate to which desired_kl may lead.
        horizon_length: (apg) Steps that the gradient goes back through.
        action_noise: (apg) Multiplies the learned spread of the actions.
        terminal_value: (apg) Learn the value of what lies beyond the horizon.
        max_dropped_share: (apg) Reject an update if more of its environments' gradients are not finite.
        float64: (apg) Simulate and learn in double precision.
        target_retention: (apg) The share of the target critic that an update keeps. At 0 there is no target
            critic.
        critic_epochs: (apg) Passes of the critic over the steps of an update.
        critic_learning_rate: (apg) By default learning_rate, with no decay.
        vtrace_lambda: (vtrace) The λ that shortens V-trace's traces.
        max_rho: (vtrace) Clips the importance ratio ρ.
        queue_size: (vtrace) Batches that the actor may run ahead of the learner.
        grad_updates_per_step: (sac) Steps of the optimiser each time that all environments step.
        min_replay_size: (sac) Steps to collect before learning begins.
        max_replay_size: (sac) Transitions that the replay buffer holds.
        tau: (sac) How far the target critics move in a step of the optimiser.
        q_network_batch_norm: (sac) Normalise the critics' hidden units over the minibatch, and fix the length
            of their weights.
        q_network_layer_norm: (sac) Give the critics layer normalisation instead, as Brax does.
        pessimism: (sac) Values an action at the two critics' mean if 0, and at the lower one if 1.
        entropy_per_action: (sac) The entropy to aim at, for each entry of the action.
        **own_settings: the fields of your own algorithm's or suite's `Config`.

    Returns:
        A result with the trained `policy`, the final `state`, the last row of `metrics`, and the `run_dir`.

    Raises:
        ValueError: the input is bad. Nothing was written.
        TrainingFault: an update was not finite, or replicas diverged. The message holds the diagnosis.
        TrainingStalled: an environment raised, or something made no progress for `stall_timeout` seconds.

    Example:
        >>> import jaxrl_sentinel as js
        >>> rows = []
        >>> result = js.train("fast", steps=2048, sinks=[lambda env_steps, row: rows.append(row)])
        >>> rows[-1] == result.metrics
        True
    """
    settings = _given(locals())
    return runs.start(env, settings, Broadcast(Caller(progress_fn), sinks))


def resume(
    run_dir: PathLike,
    env: object = None,
    progress_fn: ProgressFn | None = None,
    *,
    sinks: Sinks | None = None,
    algo: str | type[Algorithm] | None = None,
    steps: int | float | str | None = None,
    devices: int | None = None,
    checkpoint_every: int | float | str | None = None,
    on_fault: Literal["halt", "skip"] | None = None,
    max_consecutive_skips: int | None = None,
    max_quarantine_rate: float | None = None,
    debug_nans: bool | None = None,
    diagnose: bool | None = None,
    stall_timeout: float | None = None,
    lanes: bool | None = None,
    matmul_precision: Literal["default", "high", "highest"] | None = None,
    wandb: str | None = None,
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    detect_cluster: bool | None = None,
    **own_settings: object,
) -> Result | dict[int, Result]:
    """Continues a run from its newest intact checkpoint, exactly as if it had never stopped.

    A setting that is None keeps the value that the run had. Settings that are not listed cannot change.

    Args:
        run_dir: the run folder. Given the folder of a sweep, it finishes all the seeds.
        env: the run's environment, if it was a Python object or its file has moved.
        progress_fn: as for `js.train`.
        sinks: as for `js.train`. They get the rows from the checkpoint on.
        algo: the run's algorithm, if it was a class in a script or notebook, or its file has moved.
        steps: Environment steps, rounded up to whole updates.
        devices: How many devices each process learns on. By default all that no actor needs.
        checkpoint_every: Steps between checkpoints. By default a tenth of the run.
        on_fault: What to do about a non-finite update.
        max_consecutive_skips: Stop once this many updates in a row were skipped.
        max_quarantine_rate: Stop once a larger share of recent episodes went non-finite.
        debug_nans: Run under jax.debug_nans, and stop at the first NaN of any kind.
        diagnose: Replay the first fault of each kind, and print the line that made it.
        stall_timeout: Stop after this many seconds without progress.
        lanes: Batch the physics with the environment axis last. By default where faster.
        matmul_precision: Of float32 matrix products on a GPU or TPU. By default highest for a simulator in
            JAX.
        wandb: Log to this project of Weights & Biases, as PROJECT or ENTITY/PROJECT.
        coordinator: HOST:PORT at which process 0 listens, and nowhere else.
        num_processes: How many processes take part.
        process_id: This process's number, from 0.
        detect_cluster: Ask SLURM or a TPU pod for the coordinator, the count and the id.
        **own_settings: any other setting that held code of your own, such as `network`, likewise; and for a
            sweep, `seeds_at_once`.

    Returns:
        A result, as from `js.train`. For a sweep, the results by seed, as from `js.train_seeds`.

    Raises:
        ValueError: the input is bad, or another process is training in the folder.
        TrainingFault: as for `js.train`.
        TrainingStalled: as for `js.train`.

    Example:
        >>> import jaxrl_sentinel as js
        >>> result = js.resume("runs/fast", steps=4096)  # from js.train("fast", steps=2048, out="runs/fast")
        >>> result.metrics["env_steps"]
        4096
    """
    settings = _given(locals())
    if RunFolder(run_dir).is_sweep:
        return seeds.results_of(functools.partial(seeds.resume, run_dir, env, settings), progress_fn, sinks)
    return runs.resume(run_dir, env, settings, Broadcast(Caller(progress_fn), sinks))


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    others = ("run_dir", "env", "progress_fn", "sinks", "own_settings")
    named = {name: value for name, value in arguments.items() if name not in others}
    return named | arguments["own_settings"]
