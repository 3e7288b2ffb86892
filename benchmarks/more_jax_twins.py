"""The programs of more_workloads.py, written as a JAX user would write them."""

import jax
import jax.numpy as jnp
from jax import lax
from jax_twins import tanh_net


def gru(xs, wx, wh, bias):
    def cell(h, x):
        xr, xz, xn = jnp.split(x @ wx.T + bias, 3, 1)
        hr, hz, hn = jnp.split(h @ wh.T, 3, 1)
        update = jax.nn.sigmoid(xz + hz)
        h = (1 - update) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + update * h
        return h, h

    _, states = lax.scan(cell, jnp.zeros((xs.shape[0], wh.shape[1])), xs.swapaxes(0, 1))
    return jnp.square(states).mean()


def lorenz(state, constants, steps):
    def slope(s):
        x, y, z = s.T
        sigma, rho, beta = constants
        return jnp.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], -1)

    def step(state, _):
        dt = 0.01
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        k4 = slope(state + dt * k3)
        return state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4), None

    return jnp.square(lax.scan(step, state, length=steps)[0]).mean()


def neural_ode(y, ws, bs, steps):
    def step(y, _):
        first = tanh_net(y, ws, bs)
        return y + 0.025 * (first + tanh_net(y + 0.05 * first, ws, bs)), None

    return jnp.square(lax.scan(step, y, length=steps)[0]).mean()


def hmm(scores, transitions):
    moves = jax.nn.log_softmax(transitions, 1)

    def step(alpha, score):
        return jax.nn.logsumexp(alpha[:, :, None] + moves, 1) + score, None

    return -jax.nn.logsumexp(lax.scan(step, scores[0], scores[1:])[0], 1).mean()


def penalty(x, ws, bs):
    def critic(h):
        for w, b in zip(ws[:-1], bs[:-1]):
            h = jax.nn.softplus(h @ w + b)
        return h @ ws[-1] + bs[-1]

    score, pull = jax.vjp(critic, x)
    (slope,) = pull(jnp.ones_like(score))
    return score.mean() + 10 * jnp.square(jnp.linalg.norm(slope, axis=1) - 1).mean()


def helmholtz(points, ws, bs):
    def field(h):
        for w, b in zip(ws[:-1], bs[:-1]):
            h = jnp.sin(h @ w + b)
        return (h @ ws[-1] + bs[-1])[:, 0]

    slopes = jax.grad(lambda p: field(p).sum())
    laplacian = sum(jax.grad(lambda p, d=d: slopes(p)[:, d].sum())(points)[:, d] for d in (0, 1))
    return jnp.square(laplacian + 4 * field(points) - jnp.sin(points).prod(1)).mean()
