"""A study that compiles in no time and has known answers, for tests of the runner."""

import jax
import numpy as np

import jaxstab as js
from jaxstab.numerics.record import Record, static


class Toy(Record):
    scale: float = 1.0
    length: int = static(default=3)

    def coordinates(self, algorithm, problem):
        return {"value": {"step": np.arange(1, self.length + 1)}}

    def experiment(self, algorithm, problem):
        def run(key):
            draws = jax.random.uniform(key, (self.length,), "float32").astype(float)
            value = self.scale * draws + 10 * algorithm.ridge + 100 * problem.discount
            return {"value": value, "status": np.int8(0) * draws[0].astype("int8")}

        return run


OVER = {"scale": [1, 2, 3], "ridge": [0.0, 0.5], "discount": [0.1, 0.2]}


def sweep(study=None, **options):
    return js.sweep(study or Toy(), js.LSTD(), js.Baird(), **{"over": OVER} | options)


def expected(seeds, root_seed=0):
    keys = jax.random.split(jax.random.key(root_seed), seeds)
    draws = np.asarray(jax.vmap(lambda key: jax.random.uniform(key, (3,), "float32"))(keys), float)
    scale, ridge, discount = (x[..., None, None] for x in np.ix_(*OVER.values()))
    return scale * draws + 10 * ridge + 100 * discount
