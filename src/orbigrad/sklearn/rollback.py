"""Rollback of a failed `fit`."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def restore_on_error(model: object) -> Iterator[None]:
    """Restore all attributes of `model` if the block raises, `KeyboardInterrupt` included.

    The block must assign attributes, and not mutate their values.
    """
    attributes = vars(model).copy()
    try:
        yield
    except BaseException:
        model.__dict__ = attributes
        raise
