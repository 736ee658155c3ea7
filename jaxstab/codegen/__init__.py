"""A rule's whole fit as one kernel, generated from the jaxpr of its update.

`primitives` turns that jaxpr into a `graph` of a few kinds of operation, and `stages` fuses those
into loops. The two targets, `cpu` and `cuda`, write the loops as C++, with `source` for what they
share, and `cpu_compiler` and `cuda_compiler` compile it. `call` makes the kernel a JAX primitive,
which engine/backends/kernel.py offers to the engine.
"""
