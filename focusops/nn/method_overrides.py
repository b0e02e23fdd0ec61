"""Binds fused methods to a module, and keeps them bound in its copies.

The methods are instance attributes, so the module's class, children and tensors stay as they are.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache, wraps
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import nn

from focusops._torch_compat import (
    REPLICATE_METHOD_NAME,
    copy_child_registry,
    get_children,
    has_hooks,
)
from focusops.nn.conv_chain import forward_conv, is_epilogue_layer, run_layers
from focusops.nn.method_rewriting import ChildNames, rewrite_method

Methods = dict[str, Callable[..., Any]]
_RECORD_ATTRIBUTE = "_focusops_overrides"
_SEQUENTIAL_FORWARD = nn.Sequential.forward


class _OverrideRecord(NamedTuple):
    """The functions that are bound to a module, and the child names that they were built for."""

    child_names: ChildNames
    methods: Methods


def override_methods(module: nn.Module, is_root: bool) -> None:
    """Bind a fused version of each method of `module` that runs a convolution."""
    module_class: type = type(module)
    children = get_children(module).items()
    child_names = ChildNames(
        frozenset(name for name, child in children if type(child) is nn.Conv2d),
        frozenset(name for name, child in children if is_epilogue_layer(child)),
    )
    # The root needs `_prepare_scriptable` in any case, or scripting would replace its children.
    if is_root or _build_fused_methods(module_class, child_names):
        _remove_overrides(module)
        _bind_overrides(module, child_names)


def is_intercepted(module: nn.Module) -> bool:
    """Return whether a call of `module` runs a hook, or an instance `forward` not from `fuse`."""
    attributes = vars(module)
    is_patched = "forward" in attributes and not _is_override(attributes, "forward")
    return is_patched or has_hooks(module)


def _is_override(attributes: dict[str, Any], name: str) -> bool:
    record = attributes.get(_RECORD_ATTRIBUTE)
    function = getattr(attributes.get(name), "__func__", None)
    return record is not None and function is not None and function is record.methods.get(name)


@lru_cache(maxsize=1024)
def _build_fused_methods(module_class: type, child_names: ChildNames) -> Methods:
    if module_class is nn.Conv2d:
        return {"forward": forward_conv}
    if not (child_names.convs and child_names.epilogues):
        return {}
    methods: Methods = {}
    for name in dir(module_class):
        method = inspect.getattr_static(module_class, name, None)
        if name.startswith("__") or not isinstance(method, FunctionType):
            continue
        is_sequential = method is _SEQUENTIAL_FORWARD
        if fused := _forward_sequential if is_sequential else rewrite_method(method, child_names):
            methods[name] = _guard_method(name, method, fused)
    return methods


def _forward_sequential(self: nn.Sequential, input: Any) -> Any:
    return run_layers(input, *self)


def _guard_method(
    name: str, original: FunctionType, fused: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a method that runs `fused` for as long as the class's method is `original`."""

    @wraps(original)
    def call_method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current = getattr(type(self), name)
        return (fused if current is original else current)(self, *args, **kwargs)

    # torch.compile counts recompilations for each code object, so models must not share one.
    call_method.__code__ = call_method.__code__.replace(co_name=name)  # type: ignore[attr-defined]
    return call_method


def _bind_overrides(module: nn.Module, child_names: ChildNames) -> nn.Module:
    module_class: type = type(module)
    methods: Methods = {
        **_build_fused_methods(module_class, child_names),
        "__reduce_ex__": _reduce_module,
        "__prepare_scriptable__": _prepare_scriptable,
        REPLICATE_METHOD_NAME: _replicate_module,
    }
    attributes = vars(module)
    attributes[_RECORD_ATTRIBUTE] = _OverrideRecord(child_names, methods)
    for name, function in methods.items():
        # The user's own instance attribute has priority.
        attributes.setdefault(name, MethodType(function, module))
    return module


def _remove_overrides(module: nn.Module) -> nn.Module:
    attributes = vars(module)
    if record := attributes.get(_RECORD_ATTRIBUTE):
        for name in record.methods:
            if _is_override(attributes, name):
                del attributes[name]
        del attributes[_RECORD_ATTRIBUTE]
    return module


def _copy_without_overrides(module: nn.Module) -> nn.Module:
    result = object.__new__(type(module))
    vars(result).update(vars(module))
    return _remove_overrides(result)


def _get_child_names(module: nn.Module) -> ChildNames:
    return vars(module)[_RECORD_ATTRIBUTE].child_names


def _reduce_module(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """Make `copy` and `pickle` bind new methods to the new module, instead of copying these."""
    reduced: Any = _copy_without_overrides(module).__reduce_ex__(protocol)
    constructor, arguments, *state = reduced
    convs, epilogues = map(sorted, _get_child_names(module))
    return restore_module, (constructor, arguments, convs, epilogues), *state


def restore_module(
    constructor: Callable[..., nn.Module],
    arguments: tuple[Any, ...],
    convs: list[str],
    epilogues: list[str],
) -> nn.Module:
    """Construct a module for unpickling. Pickled fused models refer to this function by name."""
    child_names = ChildNames(frozenset(convs), frozenset(epilogues))
    return _bind_overrides(constructor(*arguments), child_names)


def _replicate_module(module: nn.Module) -> nn.Module:
    """Bind the methods of a `DataParallel` replica to the replica, which has its own tensors."""
    replica = getattr(_copy_without_overrides(module), REPLICATE_METHOD_NAME)()
    return _bind_overrides(replica, _get_child_names(module))


def _prepare_scriptable(module: nn.Module) -> nn.Module:
    """Give TorchScript, which compiles source code, the original methods."""
    result = _copy_without_overrides(module)
    copy_child_registry(result)
    return result.__prepare_scriptable__() if hasattr(result, "__prepare_scriptable__") else result  # type: ignore[operator]
