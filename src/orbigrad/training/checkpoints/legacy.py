"""Migration of runs from checkpoint versions 1 and 2 whose loss has since been redefined.

The releases that wrote them ignored `noise` in the loss, and let integer data overflow.
"""

import dataclasses

from orbigrad.core.trees import box
from orbigrad.problems.integers import remove_integer_guard
from orbigrad.problems.output_losses import Objective, Squares, StandardizedSquares
from orbigrad.problems.problem import Problem
from orbigrad.problems.term import Term
from orbigrad.training.run import BestStep, Run, RunState


def to_legacy_problem(problem: Problem) -> Problem:
    return Problem(tuple(map(_to_legacy_term, problem.terms)), problem.decay)


def _to_legacy_term(term: Term) -> Term:
    output_loss = (
        Squares() if isinstance(term.output_loss, StandardizedSquares) else term.output_loss
    )
    if isinstance(output_loss, Objective):
        output_loss = Objective(
            box(remove_integer_guard(output_loss.user_loss.value)), output_loss.user_metric
        )
    return dataclasses.replace(
        term, fn=box(remove_integer_guard(term.fn.value)), output_loss=output_loss
    )


def restart_with_current_loss(run: Run) -> None:
    """Keep the resumed run's params and history, and reset all that depends on the loss."""
    stored, best = run.state.strategy_state, run.state.best
    params = stored.params if run.validation is None else best.params
    state = run.strategy.reset(stored, params)
    state = dataclasses.replace(state, loss=run.strategy.recompute_loss(state))
    if run.validation is not None:
        best = BestStep(params, run.step_count, state.loss, run.compute_validation_loss(params))
    run.restore(RunState(state, run.state.records, best))
