"""The backward pass, against SciPy."""

import numpy as np
import torch
from scipy.linalg import solve_discrete_are
from scipy.optimize import lsq_linear

from pyro_chaos.control.riccati import backward


def passed(*parts, steps):
    rows = (torch.tensor(x).expand(2, steps, *x.shape) for x in parts)
    return (x.numpy() for x in backward(*rows))


def test_the_gain_of_a_long_problem_is_the_stationary_one():
    rng = np.random.default_rng(0)
    a, b, root = rng.normal(size=(3, 3)), rng.normal(size=(3, 2)), rng.normal(size=(5, 7))
    hessian, wide = root @ root.T, np.full(2, np.inf)
    _, gain = passed(np.hstack([a, b]), np.zeros(5), hessian, -wide, wide, steps=200)
    value = solve_discrete_are(a, b, hessian[:3, :3], hessian[3:, 3:], s=hessian[:3, 3:])
    expected = -np.linalg.solve(
        hessian[3:, 3:] + b.T @ value @ b, hessian[3:, :3] + b.T @ value @ a
    )
    np.testing.assert_allclose(gain[:, 0], [expected] * 2, rtol=1e-8)
    # Each problem of a batch ends by itself.
    np.testing.assert_array_equal(gain[0], gain[1])


def test_a_free_input_makes_up_for_one_at_its_bound():
    root, wanted = np.array([[1.0, 0.5], [0.0, 1.0]]), np.array([3.0, 0.2])
    hessian, gradient, bound = np.eye(5), np.zeros(5), np.array([1.0, 5.0])
    hessian[3:, 3:], gradient[3:] = root.T @ root, -root.T @ wanted
    hessian[0, 3:] = hessian[3:, 0] = 0.1
    change, gain = passed(np.zeros((3, 5)), gradient, hessian, -bound, bound, steps=1)
    np.testing.assert_allclose(change[0, 0], lsq_linear(root, wanted, (-bound, bound), "bvls").x)
    np.testing.assert_allclose(gain[0, 0, :, 0], [0, -0.1 / 1.25], atol=1e-12)
