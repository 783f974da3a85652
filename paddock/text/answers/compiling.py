"""Where llguidance's compiler runs: off the caller's thread, and without the GIL."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

from paddock.errors import one_line

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

KEPT_GRAMMARS = 32
# Several, so that a small grammar need not wait for a large one.
_THREADS = 4
# llguidance recurses along a grammar's references, and an overflow would end the process.
_STACK_BYTES = 512 << 20


class CompilerThreads(ThreadPoolExecutor):
    def __init__(self, initializer: Callable[[], object] | None = None) -> None:
        super().__init__(_THREADS, "grammars", initializer)

    def submit(
        self,
        task: Callable[_Arguments, _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> Future[_Result]:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            return super().submit(task, *args, **kwargs)
        finally:
            threading.stack_size(usual)


@functools.lru_cache(KEPT_GRAMMARS)
def find_fault(grammar: str) -> str | None:
    """What is wrong with a grammar, as far as that can be told without a vocabulary."""
    from llguidance import LLMatcher

    report = LLMatcher.validate_grammar(grammar)
    if not report:
        return None
    causes = [line for line in report.splitlines() if line.startswith("error: ")]
    return one_line(causes[0].removeprefix("error: ") if causes else report)[:300]
