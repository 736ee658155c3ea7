"""`jaxstab sweep`."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import optax

import jaxstab as js
from jaxstab.cli.algorithms import ALGORITHMS, CONTROL, RuleName
from jaxstab.cli.common import (
    PROBLEMS,
    SIMULATORS,
    Flags,
    StudyCommand,
    build_parts,
    parse_basis,
)
from jaxstab.cli.log_flags import DirectionFlags, PolicyFlags
from jaxstab.metrics.registry import get_metric_names
from jaxstab.problems.acting import get_box
from jaxstab.problems.fixed import count_usable_rows
from jaxstab.problems.host import make_environment
from jaxstab.sweeps.grid import Parts, field_names

if TYPE_CHECKING:
    import xarray as xr

_CONTROLS: Flags = {"changed": ("data", "order", "rounding")}
_MAX_SAMPLES = 1000
_ALGORITHMS = ALGORITHMS | CONTROL
ProblemName: Any = Literal[*PROBLEMS, *SIMULATORS]
SimulatorName: Any = Literal[*SIMULATORS] | str
# The default metrics of a control rule. An output directory's identity depends on this order.
_CONTROL_METRICS = "policy_gap", "return", "return_gap"
# The defaults of other flags when the rule has a network.
NETWORK_DEFAULTS = {"step_size": 1e-3, "batch_size": 32, "target_period": 100}
_LOG_FLAGS = "held_out", "scale", "simulator", "check_simulator", "legal", "action_bounds"


@dataclasses.dataclass(frozen=True)
class Sweep(StudyCommand, DirectionFlags, PolicyFlags):
    """Run the twin-dataset stability experiment. Flags with several values form a grid.

    Example: jaxstab sweep --algorithm td tdrc --step-size 0.01 0.05 --seeds 100

    Example: jaxstab sweep --problem random-walk --algorithm td --trace 0 0.9 --sampling trajectory
    --order sequential --changed episode

    Example: jaxstab sweep --log log.csv --discount 0.99 --policy logged --network 32 32

    Example: jaxstab sweep --log log.csv --discount 0.99 --simulator cart-pole --algorithm dqn cql

    Example: jaxstab sweep --log log.npz --discount 0.99 --simulator pendulum --algorithm td3bc iql
    """

    problem: ProblemName | None = None  # type: ignore[assignment]
    """Where the data come from; by default boyan, or the --log."""
    algorithm: tuple[RuleName, ...] | None = None  # type: ignore[assignment]
    """What to fit with; by default sarsa, or td with --network. Several are run side by side, on
    the same draws. dqn, double-dqn, cql, iql, td3bc and bc learn a policy: they default to
    --network 32 32, and measure the policy's gap and return. Continuous actions need td3bc, iql or
    bc."""
    network: tuple[int, ...] | None = None
    """The widths of a network's hidden layers, for td and the rules that learn a policy. With it,
    other flags default to --optimizer adam --step-size 0.001 --target-period 100 and
    --batch-size 32, or a batch size of 1 with a trace. Continuous actions, and bc alone, keep the
    rules' own defaults, and iql then has td3bc's but for --target-period."""
    optimizer: Literal["sgd", "adam"] | None = None
    """The optimizer for sarsa, td or a rule that learns a policy."""
    log: Path | None = None
    """Draw the datasets from this log, which needs --discount, and --policy unless every rule
    learns a policy. Unless --num-samples says otherwise, each dataset has up to 1,000 rows, or
    for continuous actions all of them."""
    held_out: float = 0.2
    """The share of the log's episodes that is held out: scored on, and never trained on."""
    scale: bool = True
    """Standardize the log's numeric states."""
    simulator: SimulatorName | None = None
    """The environment that the log came from, in which a policy's return is measured: one of
    these, or the id of a Gymnasium environment, such as Hopper-v5."""
    check_simulator: bool = True
    """Refuse a simulator that does not step as the log does."""
    legal: tuple[str, ...] = ()
    """The log's columns that say which actions are legal in each row. For states that are ids,
    --legal logged allows only the actions that the log takes in each state."""
    action_bounds: tuple[float, ...] = ()
    """The lowest and the highest continuous action: two numbers, or each dimension's low and then
    each one's high. By default the simulator's, or else the range of the log's actions."""

    study: ClassVar[type] = js.Stability
    suggestion: ClassVar[str] = (
        "set rules side by side: jaxstab sweep --algorithm td tdrc --target-period 1"
    )
    grid: ClassVar[Flags] = {
        "target_period": (1, 10, 100, 1000),
        "undersampling": (1.0, 0.3, 0.1, 0.03),
    }

    offered: ClassVar[Mapping[str, Any]] = _ALGORITHMS | PROBLEMS | SIMULATORS

    def plan(self) -> tuple[Parts, Flags, str]:
        """Apply the defaults that a network, a log or a rule that learns a policy implies.

        Unless it samples trajectories, a sweep of a log or a network also runs the two controls
        (another order, and a change in the last bit), without which its gap says little.
        """
        default = "sarsa" if self.network is None else "td"
        names = (default,) if self.algorithm is None else self.algorithm
        grid, flags = dict(self.grid), dict(self.settings)
        control = [name in CONTROL for name in names]
        problem: Any = self.problem or "boyan"
        if self.log is None:
            self._refuse_log_flags()
        else:
            problem = self._rows(self.log, flags, all(control))
        continuous = self.problem == "pendulum" or get_box(problem) is not None
        widths = js.MLP().hidden if self.network is None and any(control) else self.network
        if widths is not None:
            if "td" not in names and not any(control):
                raise ValueError(f"--network needs --algorithm td, or one of {', '.join(CONTROL)}.")
            if not continuous and names != ("bc",):
                single = {"batch_size": 1} if any(flags.get("trace", ())) else {}
                flags = {name: (x,) for name, x in (NETWORK_DEFAULTS | single).items()} | flags
            fields = {field for name in names for field in field_names(_ALGORITHMS[name])}
            flags |= {name: (js.MLP(widths),) for name in js.IQL.networks if name in fields}
        if self.optimizer and not any("optimizer" in field_names(_ALGORITHMS[x]) for x in names):
            raise ValueError(f"--optimizer does not apply to --algorithm {' '.join(names)}.")
        if self.optimizer == "adam" or (self.optimizer is None and widths is not None):
            flags["optimizer"] = (optax.adam,)
        elif self.optimizer and (continuous or "bc" in names):
            flags["optimizer"] = (optax.sgd,)
        if any(control) or self.simulator:
            has_returns = self.simulator or not self.log
            flags.setdefault("metrics", _CONTROL_METRICS[: 3 if has_returns else 1])
            updates = js.BC.num_updates if continuous or names == ("bc",) else js.TD.num_updates
            flags.setdefault(
                "record_every", (max(1, max(flags.get("num_updates", [updates])) // 10),)
            )
        if "trajectory" in flags.get("sampling", ()):
            grid = {}
        elif widths is not None:
            grid = dict(_CONTROLS)
        elif self.log is not None:
            grid = {**_CONTROLS, **grid}
        if self.problem in SIMULATORS:
            flags.setdefault("num_samples", (_MAX_SAMPLES,))

        if self.log is not None:
            by_episode = "episode" in flags.get("changed", ())
            most = count_usable_rows(problem, by_episode, max(flags.get("changed_fraction", [0])))
            flags.setdefault(
                "num_samples", (max(1, most if continuous else min(_MAX_SAMPLES, most)),)
            )
            sizes = " or ".join(f"{x:,}" for x in flags["num_samples"])
            print(f"Each seed draws {sizes} rows (--num-samples).", end="\n\n")
        parts, over = build_parts(self.study, names, problem, grid, flags)
        return parts, over, "-".join(["log" if self.log else problem, *names])

    def next_step(self) -> str:
        if self._has_control():
            return "see what more data do: add --num-samples 250 1000 4000 --changed data"
        if self.log is not None:
            return "find the rows that matter most: jaxstab certify LOG --discount G --policy P"
        if len(self.algorithm or ()) > 1:
            return "set the measured gap beside its bounds: jaxstab bounds"
        return self.suggestion

    def draw(self, runs: "xr.Dataset") -> Any:
        has_policy = not set(get_metric_names("policy")).isdisjoint(runs)
        return js.plot(runs, band="interval" if has_policy else "standard_error")

    def _has_control(self) -> bool:
        return any(name in CONTROL for name in self.algorithm or ())

    def _refuse_log_flags(self) -> None:
        for name in [*field_names(PolicyFlags), *field_names(DirectionFlags), *_LOG_FLAGS]:
            if getattr(self, name) != getattr(Sweep, name):
                raise ValueError(f"--{name.replace('_', '-')} applies only with --log.")

    def _rows(self, log: Path, flags: dict[str, Any], control: bool) -> Any:
        """Read the log as a problem, and remove from `flags` those that this consumes.

        `control` says that every rule learns a policy, so that --policy is optional.
        """
        if self.problem is not None:
            raise ValueError("Give either --log or --problem.")
        log_path = log.expanduser().resolve()
        if self.out is not None and self.out.expanduser().resolve().is_relative_to(log_path):
            raise ValueError("--out is in the log's directory, so its files would join the log.")
        discount, features = flags.pop("discount", ()), flags.pop("features", (None,))
        if len(discount) != 1 or len(features) != 1:
            raise ValueError(
                "--log needs one --discount, such as 0.99, and at most one --features."
            )
        unset, simulator = self.policy is None and not self.policy_columns, None
        if unset and not control:
            raise ValueError(
                "Give either --policy (uniform, logged or a CSV file) or --policy-columns, or an "
                "--algorithm that learns a policy, such as td3bc, iql or bc."
            )
        if self.simulator is not None:
            if self.legal:
                raise ValueError(
                    "--simulator does not say which actions are legal: drop it or --legal."
                )
            if len(limits := flags.pop("time_limit", ())) > 1:
                raise ValueError("--simulator takes one --time-limit.")
            if (kind := SIMULATORS.get(self.simulator)) is None:
                if self.simulator.islower() and not re.search(r"-v\d+$", self.simulator):
                    raise ValueError(
                        f"--simulator must be {', '.join(SIMULATORS)} or a Gymnasium id such as "
                        f"Hopper-v5, got {self.simulator!r}."
                    )
                settings = dict(zip(["max_episode_steps"], limits, strict=False))
                simulator = make_environment(self.simulator, "--simulator with an id", **settings)
            else:
                simulator = kind(**dict(zip(["time_limit"], limits, strict=False)))
        if (count := len(bounds := self.action_bounds)) % 2:
            raise ValueError(f"--action-bounds needs as many highs as lows, got {count} numbers.")
        problem = js.FixedData.from_log(
            log,
            discount=discount[0],
            policy=None if unset else self.chosen_policy(),
            held_out=self.held_out,
            features=features[0] and parse_basis(features[0]),
            scale=self.scale,
            simulator=simulator,
            check_simulator=self.check_simulator,
            legal=self.legal or None,
            action_bounds=(bounds[: count // 2], bounds[count // 2 :]) if bounds else None,
            minimize=self.get_minimize(),
            **self.reading_options(),
        )
        print(str(problem).replace("FixedData", log.name, 1))
        return problem

    def report(self, runs: "xr.Dataset") -> None:
        from jaxstab.cli.sweep_report import print_report

        model_free = bool(self.log or self.network is not None or self.problem in SIMULATORS)
        model_free |= self._has_control()
        parts = self.problem or "boyan", self.algorithm or ("sarsa",)
        as_published = not (self.settings or self.optimizer) and parts == ("boyan", ("sarsa",))
        print_report(runs, self.settings, model_free, as_published)
