"""`certify_log`: which episodes a fit to a log hangs on, and how far a fresh one would move it."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxstab.algorithms.lstd import LSTD
from jaxstab.algorithms.protocol import Algorithm
from jaxstab.certificates.certificate import Certificate
from jaxstab.certificates.confidence import Level
from jaxstab.certificates.statements import ONE_RUN, Scope, TwinPlan, build_certificate
from jaxstab.certificates.units import Units
from jaxstab.data.features import Features
from jaxstab.engine.rule import takes_steps
from jaxstab.log_io.listing import first_episode
from jaxstab.log_io.options import reads_log
from jaxstab.numerics import checks
from jaxstab.numerics.keys import HostStream
from jaxstab.numerics.overrides import behaves_as
from jaxstab.numerics.progress import progress_bar
from jaxstab.numerics.solution import Status
from jaxstab.ope.certificate import removals, second_fit
from jaxstab.ope.certificate.refits import Refitter, RuleRefitter
from jaxstab.ope.certificate.twins import LogTwins
from jaxstab.ope.estimators import fitting
from jaxstab.ope.estimators.blocks import BlockDesign
from jaxstab.ope.estimators.estimator import Design, Estimator, q_and_targets
from jaxstab.ope.inputs import LogInputs, LogLike, limit_to_task_length, read_inputs
from jaxstab.ope.policies.policy import PolicyLike
from jaxstab.ope.verdict import cautions, trust
from jaxstab.problems.fixed import episode_numbers


@reads_log
def certify_log(
    log: LogLike,
    *,
    discount: float,
    policy: PolicyLike,
    algorithm: Algorithm | None = None,
    features: Features | None = None,
    quantile: float | None = None,
    confidence: float = 0.95,
    num_removals: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
    **options: Any,
) -> Certificate:
    """`certify` for the fit that `evaluate` makes. Episodes are removed and held out whole.

    Each twin is what `evaluate` gives on the changed log, with the same `features`. Removals are
    from the whole log. The quantiles and the gaps on test rows are those of a second fit, which
    leaves out the spare episodes and a fifth to test on.

    Args:
        quantile: As in `certify`. By default 0.95, if the log has enough episodes for that.
        num_removals: The most episodes to refit without; by default fewer the larger the log.
            A tenth go to those that look most influential, and the rest at random.

    The other arguments are those of `evaluate` and `certify`.

    >>> log = {"s": 0 * np.arange(3), "a": [0, 0, 0], "r": [1, 2, 6], "done": [1, 1, 1]}
    >>> certify_log(log, discount=1, policy="logged").influential[0]["where"]
    'index 2'
    """
    algorithm = fitting.resolve_algorithm(algorithm, None)
    level = Level.checked(0.95 if quantile is None else quantile, confidence)
    seed = checks.integer("seed", seed, 0)
    if num_removals is not None:
        num_removals = checks.integer("num_removals", num_removals, 10)
    inputs = read_inputs(log, [policy], discount, features=features, **options)
    inputs = limit_to_task_length(inputs, can_count_steps=False)
    estimand, (decoded,) = inputs.estimand, inputs.policies
    kept, notes = inputs.kept(decoded)
    label = episode_numbers("episodes", estimand.unit, len(estimand.unit))
    split, shortage = second_fit.split_episodes(inputs, label, level, quantile is not None, seed)
    solver = algorithm if fitting.has_closed_form(algorithm) else LSTD()
    fitted = fitting.fit(estimand, kept, decoded, solver, features, seed, rivals=False)

    budget = num_removals or removals.get_default_count(fitted, algorithm)
    random, empty = HostStream.REMOVALS.generator(seed), split.spare[:0]
    resized = HostStream.RESIZED.generator(seed)
    plan = TwinPlan(removals.sample_removals(fitted, label, budget, random), empty, empty, resized)
    second_plan = second_fit.plan_twins(split, budget, random, resized)
    total = plan.num_twins + second_plan.num_twins * bool(len(split.test))
    with progress_bar(total, "twin", progress) as bar:

        def certify_rows(
            rows: np.ndarray, solved: Estimator | None, test: np.ndarray, plan: TwinPlan
        ) -> tuple[Certificate, float]:
            basis = _get_basis((solved or fitted.reference).design, features)
            kind = RuleRefitter if takes_steps(algorithm) else Refitter
            refitter = kind(estimand, decoded, algorithm, basis, rows, seed, solved)
            twins = LogTwins(refitter, Units(label, rows), test, bar.update)
            scope = _get_scope(twins, chosen=features is None)
            result = build_certificate(twins, plan, scope, level, estimand.unit_name)
            return result, refitter.base.value

        whole, value = certify_rows(np.arange(len(label)), fitted.estimator, empty, plan)
        solved = None
        if len(split.test) and not np.isnan(whole.parameter_gap.expected):
            chosen = np.isin(label, split.fitted)
            try:
                if features is None and isinstance(fitted.reference.design, BlockDesign):
                    # The held-out episodes must have no say in the second fit's features.
                    solved = fitting.fit_default_basis(fitted, chosen)
                second = certify_rows(np.flatnonzero(chosen), solved, split.test, second_plan)[0]
            except ValueError as error:
                second = second_fit.build_failed_certificate(whole, split, str(error))
            whole = second_fit.merge_certificates(whole, second)
    rule_doubts = [] if solver is algorithm else list(cautions.about_a_stable_run(fitted, value))
    notes = [*notes, *shortage, *_generate_notes(whole, fitted, features, solved)]
    return _add_log_details(whole, inputs, fitted, label, rule_doubts, notes)


def _get_basis(design: Design, features: Features | None) -> Features | None:
    """The user's features, or the polynomial that was chosen; None for a table."""
    if not isinstance(design, BlockDesign):
        return None
    return design.basis if features is None else features


def _get_scope(twins: LogTwins, chosen: bool) -> Scope:
    """What the bounds cover. `chosen` says that the features were chosen from the log."""
    refitter, design = twins.refitter, twins.base.design
    scope = Scope(no_bounds=ONE_RUN if refitter.estimand.is_one_run else None)
    if isinstance(design, BlockDesign) and design.basis is not None:
        if chosen:
            scope = scope.exclude_replacements("leads evaluate to another degree")
        scope = scope.exclude_replacements("(for parameter_gap) changes the range of the states")
    if behaves_as(refitter.algorithm, LSTD):
        return scope
    return scope.restrict_to_ordered_fit(twins.units, twins.lengths, given_order=False)


def _generate_notes(
    result: Certificate,
    fitted: fitting.PolicyFit,
    features: Features | None,
    second: Estimator | None,
) -> Iterator[str]:
    """Yield notes on the episodes that were not removed, and on the features that twins keep."""
    setup, design = result.setup, fitted.reference.design
    if setup["removed"] < setup["units"] and result.influential:
        yield (
            f"Only {setup['removed']:,} of the {setup['units']:,} {setup['unit']}s were removed: "
            "those that looked most influential, and a random sample for the bound in "
            "expectation. Raise num_removals (--num-removals) for more."
        )
    if isinstance(design, BlockDesign) and features is None:
        other = getattr((second or fitted.reference).design, "name", design.name)
        suffix = f", and those of the second fit {other}" * (other != design.name)
        rivals = "".join(f" With {x} the value is {y:.4g}." for x, y in fitted.rival_values.items())
        yield (
            f"The twins keep {design.name}{suffix}, as if you had passed it as features=. Without "
            "that, evaluate may choose another degree for a changed log, and then move further. "
            f"The value is {fitted.value:.4g}.{rivals}"
        )


def _add_log_details(
    result: Certificate,
    inputs: LogInputs,
    fitted: fitting.PolicyFit,
    label: np.ndarray,
    rule_doubts: list[str],
    notes: list[str],
) -> Certificate:
    """Add the log's episode names, doubts, notes and setup to the certificate."""
    reference, errors = fitted.reference, np.zeros(len(label))
    errors[reference.design.kept] = np.subtract(*q_and_targets(reference.design, reference.whole))
    setup = {
        "log": inputs.reading.source.name,
        "policy": fitted.policy.name,
        "discount": inputs.estimand.discount,
        "first_episode": first_episode(inputs.reading.log, inputs.reading.source),
    }
    concerns = [*cautions.about_the_question(fitted), *rule_doubts]
    if fitted.estimator.whole.status is Status.OK:
        support = trust.support(fitted, HostStream.REMOVALS.generator(0))
        concerns += cautions.about_the_coverage(fitted, support, np.inf)
    doubts = [x for x in concerns if not isinstance(x, cautions.Note)]
    return dataclasses.replace(
        result,
        influential=[
            _describe_episode(x, inputs, label == x["index"], errors) for x in result.influential
        ],
        warnings=[*doubts, *result.warnings, *inputs.reading.notes, *notes],
        doubts=doubts,
        setup=result.setup | setup,
    )


def _describe_episode(
    entry: dict[str, Any], inputs: LogInputs, members: np.ndarray, errors: np.ndarray
) -> dict[str, Any]:
    """Describe an influential episode as the file has it, with its row of largest TD error."""
    source, rows = inputs.reading.source, inputs.estimand.log.row[members]
    row = int(rows[np.nan_to_num(np.abs(errors[members])).argmax()])
    (cells,), named = source.rows([row]), {}
    if inputs.estimand.unit_name == "episode":
        column = inputs.reading.roles.get("episode", [None])[0]
        label = cells.get(column, entry["index"]) if column else entry["index"]
        named = {"episode": label, "from": source.locate_row(int(rows.min())), "rows": len(rows)}
    sizes = {name: x for name, x in entry.items() if name != "index"}
    return named | sizes | {"where": source.locate_row(row), "row": cells}
