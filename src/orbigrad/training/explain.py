"""What a step will do, and what it will cost, determined without running it."""

import math
from dataclasses import dataclass

from orbigrad.core.budget import Memory, format_bytes, get_budget, memory_budget
from orbigrad.core.trees import PyTree
from orbigrad.inverses.arguments import prepare_arguments
from orbigrad.inverses.base import Inverse
from orbigrad.inverses.kinds import MoorePenrose
from orbigrad.inverses.natural import plan_solve
from orbigrad.jacobian.memory import is_cached
from orbigrad.jacobian.plan import Plan, plan_jacobian
from orbigrad.problems.packing import merge_terms
from orbigrad.problems.problem import Problem
from orbigrad.training.plan import RunPlan, plan_run


@dataclass(frozen=True, repr=False)
class Explanation:
    """The plan for one natural gradient.

    Attributes:
        paths: "factored", "dense" or "unused", for each trained leaf by name.
        reasons: Why, for each of them.
        rows: N, the number of rows of J.
        columns: P, the number of trained entries.
        held: Whether J's factors are kept, or else computed again for each use.
        devices: How many share the samples.
        route: How `natural_gradient` solves the system.
        bytes: What that allocates on each device at its peak, estimated.
        fit_route: Which steps `fit` takes.
        fit_bytes: The same estimate for the largest of them.
        budget: The most bytes that either may take.
        dense_bytes: The size of J written out.
    """

    paths: dict[str, str]
    reasons: dict[str, str]
    rows: int
    columns: int
    held: bool
    devices: int
    route: str
    bytes: int
    fit_route: str
    fit_bytes: int
    budget: int
    dense_bytes: int

    def __repr__(self) -> str:
        width, kept = max(map(len, self.paths)), "held" if self.held else "computed in chunks"
        shared = f" on {self.devices} devices" * (self.devices > 1)
        lines = [f"J has {self.rows:,} rows and {self.columns:,} columns, and is {kept}{shared}."]
        lines += [f"  {n:{width}}  {path:8}  {self.reasons[n]}" for n, path in self.paths.items()]
        lines += [
            f"natural_gradient, {format_bytes(self.bytes)}: {self.route}.",
            f"fit, {format_bytes(self.fit_bytes)}: {self.fit_route}.",
            f"The budget is {format_bytes(self.budget)}. "
            f"J written out: {format_bytes(self.dense_bytes)}.",
        ]
        return "\n".join(lines)


def explain(
    problem: Problem,
    params: PyTree,
    inverse: Inverse = MoorePenrose(),  # noqa: B008
    *,
    trainable: PyTree = None,
    memory: Memory = None,
) -> Explanation:
    """Say which path each parameter takes and why, the solver's route, and the bytes.

    The arguments are those of `natural_gradient`.
    """
    problem, point = prepare_arguments(problem, params, inverse, trainable)
    with memory_budget(memory):
        plan, run_plan = plan_jacobian(problem, point), plan_run(problem, point)
        if run_plan.batch_counts is None:
            run_plan = plan_run(merge_terms(problem), point, allow_minibatches=False)
        paths = dict(zip(point.names, plan.paths, strict=True))
        return Explanation(
            paths={name: path.kind for name, path in paths.items()},
            reasons={name: path.reason for name, path in paths.items()},
            rows=plan.row_count,
            columns=plan.shape[1],
            held=is_cached(plan),
            devices=plan.device_count,
            route=_describe_route(plan, inverse),
            bytes=plan_solve(plan, inverse, inverse.has_positive_damping())[1],
            fit_route=_describe_fit_route(run_plan),
            fit_bytes=run_plan.step_bytes,
            budget=get_budget(),
            dense_bytes=math.prod(plan.shape) * point.dtype.itemsize,
        )


def _describe_route(plan: Plan, inverse: Inverse) -> str:
    if inverse.get_request(plan.layout.eps) is None:
        return f"{type(inverse).__name__}.solve"
    *preferred, fallback = plan_solve(plan, inverse, cholesky_only=False)[0].solvers
    size = min(plan.shape)
    matrix = f"{size:,}×{size:,} {'Gram' if plan.row_count == size else 'Fisher'} matrix"
    clauses = [
        f"{solver.description} of the {matrix} where that is accurate" for solver in preferred
    ]
    return ", else ".join([*clauses, fallback.description])


def _describe_fit_route(plan: RunPlan) -> str:
    count_rows = plan.schedule.count_rows
    if plan.batch_counts is not None:
        return f"minibatches of {count_rows(plan.batch_counts):,} rows, with momentum"
    sizes = (f"{count_rows(stage):,}" for stage in plan.schedule.stages)
    return f"exact steps on {', then '.join(sizes)} rows"
