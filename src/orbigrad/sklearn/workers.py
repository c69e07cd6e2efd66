"""The division of the caller's memory budget among the threads that train an ensemble."""

import os
from typing import NamedTuple

from orbigrad.core.budget import MIN_BUDGET_BYTES, get_budget, memory_budget
from orbigrad.core.params import partition_params
from orbigrad.problems.problem import Problem
from orbigrad.sklearn.network import Network
from orbigrad.training.plan import plan_run

_DEFAULT_DIVISOR = 6


class WorkerPlan(NamedTuple):
    thread_count: int
    memory: int  # for each `fit` call: a worker thread does not inherit `memory_budget`
    batch_size: int | None


def plan_workers(
    problem: Problem, params: Network, batch_size: int | None, network_count: int
) -> WorkerPlan:
    """Train all networks concurrently if their steps fit the budget together, else one at a time.

    The number of CPUs affects neither `memory` nor `batch_size`, and so does not affect results.
    """
    point = partition_params(params)
    problem = problem.stage(point.to_tree())
    sample_count = problem.terms[0].count
    counts = None if batch_size is None else (min(batch_size, sample_count),)
    # The budget is part of the compilation cache key, so usual ensemble sizes share one divisor.
    for divisor in (max(network_count, _DEFAULT_DIVISOR), network_count, 1):
        memory = max(get_budget() // divisor, MIN_BUDGET_BYTES)
        with memory_budget(memory):
            plan = plan_run(problem, point, batch_counts=counts)
        if plan.batch_counts == counts and plan.step_bytes <= memory:
            thread_count = min(divisor, network_count, os.process_cpu_count() or 1)
            return WorkerPlan(thread_count, memory, batch_size)
    # `fit` raises MemoryError if even the planner's minibatch exceeds the budget.
    planned_batch = plan_run(problem, point).batch_counts
    return WorkerPlan(1, get_budget(), batch_size if planned_batch is None else planned_batch[0])
