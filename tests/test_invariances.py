"""What must not change a number: its type, a constant in every reward, JAX's settings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import toy

import jaxstab as js
from jaxstab.numerics.record import Record

TYPES = "uint8 int16 int32 uint32 int64 uint64 float16 float64 object".split()  # noqa: SIM905


@pytest.mark.parametrize("dtype", TYPES)
def test_the_same_numbers_in_any_type(dtype):
    random = np.random.default_rng(0)
    arrays = [random.integers(0, 4, shape) for shape in [(400, 2), 400, 400, (400, 2)]]
    arrays[2] = arrays[2] // 3
    expected = js.Transitions(*(x.astype(np.float32) for x in arrays))
    data = js.Transitions(*(x.astype(dtype) for x in arrays))
    np.testing.assert_allclose(*(js.fit(js.LSTD(), x).weights for x in (data, expected)), rtol=1e-5)
    if np.dtype(dtype).kind in "iu":
        order = random.integers(0, 256, (3, 20))
        plain = reference.algorithm_1(expected, order, 20, 0.01)
        found = js.sarsa_epochs(np.zeros(2), data, order.astype(dtype), step_size=0.01)
        np.testing.assert_allclose(found, plain, rtol=1e-4)
        rule = js.FittedSARSA(0.01, 20, 60)
        found = js.fit(rule, data, order=order.ravel().astype(dtype)).weights
        np.testing.assert_allclose(found, plain, rtol=1e-4)


@pytest.mark.slow
def test_integers_beyond_32_bits_keep_their_value():
    large = np.array([3_000_000_000])
    reward = js.Transitions([[1.0]], large, [0.0], [[1.0]])
    assert js.fit(js.LSTD(), reward).weights.item() == pytest.approx(3e9)
    times = np.array([[1_700_000_000_000], [1_800_000_000_000]])
    feature = js.Transitions(times, [17.0, 18.0], [0, 0], times)
    assert js.fit(js.LSTD(), feature).weights.item() == pytest.approx(1e-11, rel=1e-5, abs=0)

    class Constant(Record):
        reward: np.ndarray

        def sample(self, key, num_samples):
            ones = jnp.ones((num_samples, 1))
            return js.Transitions(ones, self.reward * ones[:, 0], 0 * ones[:, 0], ones)

    study = js.Stability(2, 2, keep_weights=True)
    runs = js.sweep(study, js.LSTD(), Constant(large), seeds=1)
    assert runs["weights"].item() == pytest.approx(3e9)

    class Shift(js.Iterative):
        by: np.ndarray
        num_updates = 1

        def step(self, w, row, count):
            return w + self.by

    for by in (large, large.item()):
        assert js.fit(Shift(by), reward, order=[0]).weights.item() == pytest.approx(3e9)
    over = {"scale": [1, 10**10]}
    assert js.sweep_arrays(toy.Toy(), js.LSTD(), js.Baird(), over=over)["value"].max() > 9e9


class Worst(js.Iterative):
    """Values that make policy iteration choose action 0 everywhere."""

    num_updates = 1

    def step(self, w, row, count):
        return 0 * w


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "discount", "ends"),
    [(1e6, 0.9, False), (100, 0.9999, False), (1e7 + 0.3, 0.9, True)],
)
def test_a_constant_in_every_reward_leaves_the_suboptimality(offset, discount, ends):
    p, r = (
        np.array([[[0.9, 0.1], [0.5, 0.5]], [[0.3, 0.7], [0.2, 0.8]]]),
        np.array([[1, 3], [0, 2]]),
    )
    loss = np.subtract(*(np.linalg.solve(np.eye(2) - discount * p[:, a], r[:, a]) for a in (1, 0)))
    mdp = js.FiniteMDP(p, r + offset, discount, action_values=True)
    if ends:
        # The same problem, with the discount as a chance of ending.
        p = np.pad(
            np.dstack([discount * p, np.full((2, 2), 1 - discount)]), [(0, 1), (0, 0), (0, 0)]
        )
        fields = {"terminal": [0, 0, 1], "start": [0.5, 0.5, 0], "action_values": True}
        mdp = js.FiniteMDP(p, np.pad(r + offset, [(0, 1), (0, 0)]), 1, **fields)
    parts, exact = (js.PolicyIteration(4, 1), Worst(), mdp), np.sqrt(np.mean(loss**2))
    assert js.sweep(*parts, seeds=1)["suboptimality"].item() == pytest.approx(exact, rel=1e-4)
    if not ends:
        found = js.sweep_arrays(*parts, seeds=1, mapping="vmap")["suboptimality"]
        assert found.item() == pytest.approx(exact, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"discount": 0.5}, {"action_values": True}])
def test_a_given_setting_reaches_every_constant(change):
    chain = js.ChainWalk(20, discount=0.99)
    expected = repr(js.bounds.Constants(dataclasses.replace(chain, **change)))
    assert repr(js.bounds.Constants(chain, **change)) == expected
    assert repr(js.bounds.Constants(js.bounds.Constants(chain), **change)) == expected


def test_a_stated_constant_is_not_taken_for_another_discount():
    class Mine:
        discount, c_pi, sample = 0.5, 2.0, print

    assert js.bounds.Constants(Mine(), discount=0.5).c_pi == 2
    with pytest.raises(ValueError, match="needs c_pi"):
        js.bounds.Constants(Mine(), discount=0.9).c_pi  # noqa: B018


@pytest.mark.slow
def test_a_users_mesh_leaves_a_sweep_as_it_is():
    mesh = jax.make_mesh((1,), ("x",))
    with jax.set_mesh(mesh):
        runs = toy.sweep(seeds=40)
        assert js.ChainWalk(4).optimal_value() == pytest.approx(8.6)
        assert jax.sharding.get_abstract_mesh().axis_names == ("x",)
    np.testing.assert_allclose(runs["value"], toy.expected(40), rtol=1e-6)


def test_exact_answers_need_no_cpu_back_end(monkeypatch):
    def local_devices(backend=None):
        raise RuntimeError(f"Unknown backend {backend}. Available backends are ['cuda']")

    monkeypatch.setattr(jax, "local_devices", local_devices)
    assert js.ChainWalk(4).optimal_value() == pytest.approx(8.6, rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_no_cpu_attribute_or_float64_lu_reaches_an_accelerator(platform, x64):
    parts = js.Stability(), js.FittedSARSA(), js.BoyanChain()
    whole = jax.jit(lambda k: js.sweep_arrays(*parts, over={"target_period": k}, mapping="map"))
    text = jax.export.export(whole, platforms=[platform])(jnp.array([1, 9])).mlir_module()
    assert "xla_cpu" not in text and "inlineable" not in text and "LuDecomposition" not in text
