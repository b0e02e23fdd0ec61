"""Reversible attribute replacement, and its propagation to child processes."""

import functools
import multiprocessing
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.process import BaseProcess
from typing import Any, Self
from weakref import WeakValueDictionary

_MISSING = object()


class _AttributeStack:
    """The original value of one attribute and its replacements, of which the last is in effect."""

    def __init__(self, owner: object, name: str) -> None:
        self.owner, self.name = owner, name
        self.original = vars(owner).get(name, _MISSING)
        self.replacements: dict[object, object] = {}

    def push(self, key: object, value: object) -> None:
        setattr(self.owner, self.name, value)
        self.replacements[key] = value

    def remove(self, key: object) -> None:
        del self.replacements[key]
        value = next(reversed(self.replacements.values()), self.original)
        if value is _MISSING:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, value)
        if not self.replacements:
            del _attribute_stacks[id(self.owner), self.name]


# Only patches hold strong references to the stacks, so that a patched model can be freed.
_attribute_stacks: WeakValueDictionary[tuple[int, str], _AttributeStack] = WeakValueDictionary()


class DeferredCall:
    """Calls `function(*arguments)` in the process that unpickles it."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


# The active process-wide patches, oldest first, each with the call that recreates it. This also
# keeps a patch and its attribute stacks alive when the caller discards it.
_enable_calls: dict[ExitStack, DeferredCall] = {}


class Patch(ExitStack):
    """The changes that `enable` made to a framework. Also a context manager that removes them.

    Patches can be removed in any order. The most recent one that remains is in effect.
    """

    def replace(self, owner: object, name: str, value: object) -> Self:
        """Set the attribute `name` of `owner` to `value` until this patch is removed."""
        stack = _attribute_stacks.setdefault((id(owner), name), _AttributeStack(owner, name))
        key = object()
        stack.push(key, value)
        self.callback(stack.remove, key)
        return self

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> Self:
        """Replace a function or method with `wrapper`, whose first argument is the original.

        The original is never another patch's wrapper, which could be removed before this one.
        """
        stack = _attribute_stacks.get((id(owner), name))
        original: Any = getattr(owner, name) if stack is None else stack.original

        @functools.wraps(original)
        def call_wrapper(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        return self.replace(owner, name, call_wrapper)

    def propagate_to_children(
        self, enable_call: DeferredCall, log_warning: Callable[[str], object]
    ) -> Self:
        """Repeat `enable_call` in each `multiprocessing` child that starts under this patch."""
        if children := multiprocessing.active_children():
            log_warning(
                f"focusops: the patch does not apply to the {len(children)} child process(es) "
                "that are already running. Call enable() before starting a worker that detects."
            )
        _enable_calls[self] = enable_call
        self.callback(_enable_calls.pop, self)
        return self.wrap(BaseProcess, "start", _start_process)

    def remove(self) -> None:
        """Undo the changes. Further calls have no effect."""
        self.close()


def _start_process(original_start: Callable[[BaseProcess], None], process: BaseProcess) -> None:
    # The spawn and forkserver methods pickle `process` with its attributes. A forked child
    # inherits the patched modules instead.
    vars(process)["_focusops_enable_calls"] = list(_enable_calls.values())
    original_start(process)
