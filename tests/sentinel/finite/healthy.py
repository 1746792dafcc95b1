"""Healthy programs. Each is made as `(loss, params, batch)`, for `loss(params, batch)`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.experimental.ode import odeint

from jaxrl_sentinel.algorithms.ppo import Config, Samples, clipped_objective
from jaxrl_sentinel.networks import ActorCritic, convolution
from jaxrl_sentinel.rl import distributions, gradients, returns, statistics

PROGRAMS = {}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def network(name, module, *shape):
    def make():
        def error(params, x):
            out = module().apply(params, x, rngs={"dropout": jax.random.key(1)})
            return jnp.square(out - normal(*out.shape, seed=1)).mean()

        shapes = jax.eval_shape(module().init, jax.random.key(0), normal(*shape))
        leaves, tree = jax.tree.flatten(shapes)
        params = tree.unflatten(0.4 * normal(*x.shape, seed=i + 2) for i, x in enumerate(leaves))
        return error, params, normal(*shape)

    PROGRAMS[name] = make


def layers(*parts):
    return lambda: nn.Sequential([part() if isinstance(part, functools.partial) else part for part in parts])


dense, layer = functools.partial(nn.Dense, 6), functools.partial
pool = lambda x: nn.max_pool(x, (2, 2), (2, 2))  # noqa: E731
network("relu", layers(dense, nn.relu, dense, nn.leaky_relu, dense), 8, 5)
network("gelu", layers(dense, nn.gelu, dense, nn.elu, dense, nn.softplus), 8, 5)
network("layer_norm", layers(dense, layer(nn.LayerNorm), nn.swish, dense, layer(nn.RMSNorm)), 8, 5)
network("dropout", layers(dense, layer(nn.Dropout, 0.3, deterministic=False), nn.tanh, dense), 8, 5)
network("pooling", layers(layer(nn.Conv, 4, (3, 3)), layer(nn.GroupNorm, 2), nn.relu, pool), 2, 6, 6, 2)
network("our_convolution", lambda: nn.Conv(3, (3, 3), 2, conv_general_dilated=convolution), 2, 7, 7, 2)
network("attention", lambda: nn.MultiHeadDotProductAttention(2), 2, 5, 8)
network("gru", lambda: nn.RNN(nn.GRUCell(4)), 2, 12, 3)
network("lstm", lambda: nn.RNN(nn.OptimizedLSTMCell(4)), 2, 12, 3)


def on_outputs(function):
    """A loss of a linear layer's 8 × 4 outputs."""

    def error(params, x):
        return jnp.mean(function(x @ params["w"] + params["b"]))

    PROGRAMS[function.__name__] = lambda: (error, {"w": normal(5, 4) / 2, "b": normal(4)}, normal(8, 5))
    return function


TARGET, LABELS = normal(8, 4, seed=1), np.arange(8) % 4
ENDED, CUT = np.arange(32).reshape(8, 4) % 7 == 0, np.arange(32).reshape(8, 4) % 11 == 0


@on_outputs
def cross_entropy(y):
    return optax.softmax_cross_entropy_with_integer_labels(y, LABELS)


@on_outputs
def binary_cross_entropy(y):
    return optax.sigmoid_binary_cross_entropy(y, TARGET > 0) + optax.sigmoid_focal_loss(y, TARGET > 0)


@on_outputs
def huber(y):
    return optax.huber_loss(y, TARGET) + optax.log_cosh(y, TARGET)


@on_outputs
def cosine(y):
    return optax.cosine_distance(y, TARGET, epsilon=1e-6)


@on_outputs
def advantages(y):
    values = lax.stop_gradient(y)
    targets = values + returns.gae(TARGET, values, jnp.roll(values, -1, 0), ENDED, CUT, 0.99, 0.95)
    return jnp.square(y - targets) + returns.gae(y, TARGET, -TARGET, ENDED, CUT, 0.99, 0.95)


@on_outputs
def v_trace(y):
    targets, advantage = returns.vtrace(TARGET, y, jnp.roll(y, -1, 0), ENDED, CUT, 0.3 * y[::-1], 0.99)
    return jnp.square(y - lax.stop_gradient(targets)) + advantage


@on_outputs
def squashed_gaussian(y):
    policy = distributions.TanhGaussian.from_outputs(y)
    sample = policy.sample(jax.random.key(0))
    return policy.log_prob(sample) - 0.1 * policy.entropy() + policy.action(sample).sum(-1)


@on_outputs
def reinforce(y):
    policy = distributions.Categorical(y)
    return -policy.log_prob(policy.sample(jax.random.key(0))) * TARGET[:, 0] - policy.entropy()


@on_outputs
def normalizer(y):
    batch = statistics.Moments(jnp.uint32(8), y.mean(0), y.var(0))
    running = statistics.Normalizer.create((4,)).update(batch).update(batch._replace(mean=TARGET[0]))
    return running.normalize(y) * gradients.clip_by_global_norm(y, 1.0)[0]


@on_outputs
def double_q(y):
    best = jnp.take_along_axis(y[::-1], y.argmax(-1, keepdims=True), -1)
    return jnp.square(y.max(-1, keepdims=True) - 0.9 * lax.stop_gradient(best))


@on_outputs
def straight_through(y):
    return jnp.square(y + lax.stop_gradient(jnp.round(y) - y) - TARGET)


@on_outputs
def order_statistics(y):
    return jnp.sort(y)[:, 1] * lax.top_k(y, 2)[0].sum(-1) + jnp.median(y)


@on_outputs
def gaussian_process(y):
    kernel = jnp.exp(-jnp.square(y[:, None] - y).sum(-1) / 2) + 0.3 * jnp.eye(8)
    return TARGET[:, 0] @ jnp.linalg.solve(kernel, TARGET[:, 0]) + jnp.linalg.slogdet(kernel)[1]


@on_outputs
def spectrum(y):
    return jnp.linalg.eigvalsh(y.T @ y).max() + jnp.abs(jnp.fft.fft(y)).mean()


@on_outputs
def pendulum(y):
    def step(state, torque):
        speed = 0.98 * state[1] + 0.05 * (jnp.clip(torque, -1, 1) - jnp.sin(state[0]))
        return (state[0] + 0.05 * speed, speed), jnp.cos(state[0])

    return lax.scan(jax.checkpoint(step), (y[0], y[1]), jnp.tile(y, (12, 1)))[1]


@on_outputs
def adjoint(y):
    return odeint(lambda x, _, rate: -jnp.square(rate) * x + jnp.sin(x), y[0], jnp.arange(2.0), y[1])[-1]


@on_outputs
def branches(y):
    return lax.map(lambda row: lax.cond(row.sum() > 0, jnp.tanh, jnp.square, row), y)


def ppo():
    model = ActorCritic(4, (8,), (8,))

    def error(params, obs):
        outputs, value = model.apply(params, obs)
        samples = Samples(obs, TARGET[:, :2], TARGET[:, 2] - 1, TARGET[:, 3], TARGET[:, 0], np.ones(8))
        policy = distributions.TanhGaussian.from_outputs(outputs)
        return clipped_objective(Config(), policy, value, samples)[0]

    return error, jax.jit(model.init)(jax.random.key(0), normal(8, 5)), normal(8, 5)


PROGRAMS["ppo"] = ppo

OPTIMISERS = {
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "adam": optax.adam(0.01),
    "adamw": optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(optax.cosine_decay_schedule(0.01, 9))),
    "rmsprop": optax.rmsprop(0.01, centered=True),
    "lamb": optax.lamb(0.01),
}


def after_updates(optimiser):
    """The loss after two updates, as meta-learning differentiates it."""
    inner, params, batch = PROGRAMS["huber"]()

    def error(params, x):
        state = optimiser.init(params)
        for _ in range(2):
            updates, state = optimiser.update(jax.grad(inner)(params, x), state, params)
            params = optax.apply_updates(params, updates)
        return inner(params, x)

    return error, params, batch


PROGRAMS |= {name: functools.partial(after_updates, each) for name, each in OPTIMISERS.items()}
