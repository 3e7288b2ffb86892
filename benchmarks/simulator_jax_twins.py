"""The programs of simulator_workloads.py, written as a JAX user would write them."""

import jax.numpy as jnp
from jax import lax


def garch(returns, model):
    floor, calm, panic, memory = model

    def step(carry, r):
        variance, total = carry
        total = total + jnp.log(variance) + r * r / variance
        return (floor + jnp.where(r < 0, panic, calm) * r * r + memory * variance, total), None

    return lax.scan(step, (jnp.ones(()), jnp.zeros(())), returns)[0][1] / len(returns)


def epidemic(rates, cases):
    def slope(state):
        s, e, i, _ = state
        infected, ill, recovered = rates[0] * s * i, rates[1] * e, rates[2] * i
        return jnp.stack([-infected, infected - ill, ill - recovered, recovered])

    def step(state, _):
        return state + 0.1 * slope(state + 0.05 * slope(state)), None

    def observe(state, seen):
        state = lax.scan(step, state, length=10)[0]
        return state, jnp.square(state[2] - seen)

    return lax.scan(observe, jnp.array([0.98, 0.01, 0.01, 0.0]), cases)[1].sum()


def nbody(position, velocity, mass, steps):
    def step(carry, _):
        position, velocity = carry
        apart = position[None] - position[:, None]
        pull = (jnp.square(apart).sum(-1) + 0.1) ** -1.5 * mass
        velocity = velocity + 0.001 * (pull[..., None] * apart).sum(1)
        return (position + 0.001 * velocity, velocity), None

    position, velocity = lax.scan(step, (position, velocity), length=steps)[0]
    return jnp.square(position).mean() + jnp.square(velocity).mean()


def burgers(u, viscosity, steps):
    def step(u, _):
        left, right = jnp.roll(u, 1), jnp.roll(u, -1)
        return u + 0.1 * (viscosity * (left + right - 2 * u) - 0.5 * u * (right - left)), None

    return jnp.square(lax.scan(step, u, length=steps)[0]).mean()


def gray_scott(u, v, rates, steps):
    def laplacian(x):
        return sum(jnp.roll(x, shift, axis) for axis in (0, 1) for shift in (1, -1)) - 4 * x

    feed, kill = 0.1 * rates

    def step(carry, _):
        u, v = carry
        reaction = u * v * v
        u = u + 0.16 * laplacian(u) - reaction + feed * (1 - u)
        return (u, v + 0.08 * laplacian(v) + reaction - (feed + kill) * v), None

    u, v = lax.scan(step, (u, v), length=steps)[0]
    return jnp.square(u - v).mean()


def heat(u, conductivity, steps):
    def step(u, _):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        inside = u[1:-1, 1:-1] + 0.2 * conductivity * (around - 4 * u[1:-1, 1:-1])
        return u.at[1:-1, 1:-1].set(inside), None

    return jnp.square(lax.scan(step, u, length=steps)[0]).mean()


def cartpole(state, gains, steps):
    def step(state, _):
        _, speed, angle, spin = state.T
        force = jnp.tanh(state @ gains)
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (force + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        state = state + 0.01 * jnp.stack([speed, push - 0.05 * turn * cos / 1.1, spin, turn], 1)
        return state, jnp.square(state).mean()

    return lax.scan(step, state, length=steps)[1].sum()
