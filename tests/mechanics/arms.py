"""Two uniform arms, end to end, by Lagrange's equations."""

import numpy as np

from tests.mechanics import angles

LENGTHS, MASSES = np.array([0.9, 0.7]), np.array([1.3, 0.6])
SUMS = np.tril(np.ones((2, 2)))


def arms(viscous=0.0, rotor=(0.0, 0.0)):
    """In joint angles. The inputs are two torques, a force on the tip along x, and shaking."""
    (a, b), (m, n) = LENGTHS, MASSES
    inertia = np.array([[(m / 3 + n) * a**2, n * a * b / 2], [n * a * b / 2, n * b**2 / 3]])
    moment = np.array([(m / 2 + n) * a, n * b / 2])

    def equations(q, rate, u):
        angle, u = SUMS @ q, np.pad(u, (0, 5 - len(u)))
        between = angle[:, None] - angle
        torque = (u[2] * LENGTHS - u[3] * moment) * np.cos(angle)
        torque -= (9.81 + u[4]) * moment * np.sin(angle)
        torque -= (inertia * np.sin(between)) @ (SUMS @ rate) ** 2
        mass = SUMS.T @ (inertia * np.cos(between)) @ SUMS + np.diag(rotor)
        return mass, SUMS.T @ torque + u[:2] - np.multiply(viscous, rate)

    return equations


def points(q, rate):
    return angles.cartesian(LENGTHS, q @ SUMS.T, rate @ SUMS.T)
