"""The private APIs that are needed before a backend is loaded. tests/run exercises each.

Those of torch cannot come from `_torch/private.py`: its package imports Dynamo, which reads variables that the script
may yet set.
"""

import runpy
from collections.abc import Callable
from typing import Any


def patch_engine(torch: Any, wrapper: Callable[..., Any]) -> Callable[[], None]:
    """Wraps every backward pass, as `_torch.private.ENGINE` does. Returns the function that undoes it."""
    from gradwatch._core.patch import patch

    if not hasattr(torch.autograd, "_engine_run_backward"):  # the backend says so once it is loaded
        return lambda: None
    return patch(torch.autograd, "_engine_run_backward", wrapper, torch._disable_dynamo)


def run_module(name: str, alter_argv: bool = True) -> None:
    """What `python -m` calls. The public `run_module` takes its `__main__` away again."""
    runpy._run_module_as_main(name, alter_argv)  # type: ignore[attr-defined]
