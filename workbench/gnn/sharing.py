"""A copy of a model that shares its parameters and buffers, and has a structure of its own.

Pruning, parametrizing or hooking one of the two must leave the other working, so each module has its own
table of parameters. A tensor that is assigned in one table is passed on to the other.
"""

import random
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from copy import deepcopy
from functools import cache, partial
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

_sharers = WeakIdKeyDictionary()  # for a module, the weak set of itself and its copies


def shared_copy(model: nn.Module, class_of: Callable[[nn.Module], type]) -> nn.Module:
    """Each module's copy is an instance of `class_of(module)`."""
    _pass_on_assignments()
    originals = [module for module in model.modules() if not _cannot_be_copied(module)]
    copies: dict[int, Any] = {id(module): _blank(module, class_of(module)) for module in originals}
    for module in originals:
        copy = copies[id(module)]
        vars(copy).update({name: _redirected(value, copies) for name, value in vars(module).items()})
        vars(copy).pop("_compiled_call_impl", None)
        # `.to()` swaps buffers unseen, and would leave the other half moved. A mask comes and goes.
        if any(name.removesuffix("_mask") + "_orig" not in module._parameters for name in module._buffers):
            vars(copy)["_buffers"] = module._buffers
        _sharers[copy] = _sharers.setdefault(module, weakref.WeakSet([module]))
        _sharers[copy].add(copy)
    return copies.get(id(model), model)


def scratch_copy(model: nn.Module, class_of: Callable[[nn.Module], type]) -> nn.Module:
    """A copy to try calls on. It shares no tensor, so nothing that a call does to it reaches the model."""
    originals = list(model.modules())
    copies: dict[int, Any] = {id(module): _blank(module, class_of(module)) for module in originals}
    states = [{name: value for name, value in vars(each).items() if name != "_engine"} for each in originals]
    _copy_what_changes(states, copies)
    for module, state in zip(originals, states, strict=True):
        vars(copies[id(module)]).update(_redirected(state, copies))
    return copies[id(model)]


def _copy_what_changes(held: Any, copies: dict[int, Any]) -> None:
    if id(held) in copies:
        return
    if isinstance(held, Tensor):
        clone = held.detach().clone()
        copies[id(held)] = (
            nn.Parameter(clone, held.requires_grad) if isinstance(held, nn.Parameter) else clone
        )
    elif isinstance(held, torch.Generator):
        copies[id(held)] = torch.Generator(held.device).set_state(held.get_state())
    elif isinstance(held, np.ndarray | np.random.Generator | np.random.RandomState | random.Random):
        copies[id(held)] = deepcopy(held)
    elif isinstance(held, dict | list | tuple | deque):
        for item in held.values() if isinstance(held, dict) else held:
            _copy_what_changes(item, copies)
        if isinstance(held, defaultdict | Counter | deque):  # `_redirected` knows the others
            copies[id(held)] = deepcopy(held, dict(copies))


@cache
def _pass_on_assignments() -> None:
    """Such as `layer.weight = ...` and `load_state_dict(assign=True)`; torch offers only global hooks."""

    def pass_on(table: str, module: nn.Module, name: str, tensor: Tensor | None) -> None:
        tables = [vars(sharer)[table] for sharer in _sharers.get(module, ())]
        if tables and (old := vars(module)[table].get(name)) is not None:
            for held in tables:
                if held.get(name) is old:
                    held[name] = tensor

    torch_module.register_module_parameter_registration_hook(partial(pass_on, "_parameters"))
    torch_module.register_module_buffer_registration_hook(partial(pass_on, "_buffers"))


def _cannot_be_copied(module: nn.Module) -> bool:
    """Compiled modules cannot, and a lazy one removes its own hook, which must happen once."""
    is_lazy = any(map(nn.parameter.is_lazy, module.parameters(recurse=False)))
    return is_lazy or isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules


def _blank(module: nn.Module, cls: type) -> Any:
    if parametrize.is_parametrized(module):  # torch edits the class that it made for this one module
        cls = type(cls.__name__, cls.__bases__, dict(vars(cls)))
    return object.__new__(cls)


def _redirected(value: Any, copies: dict[int, Any]) -> Any:
    """An attribute for a copy: its containers are its own, and the modules it mentions are their copies."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, MethodType) and id(value.__self__) in copies:
        return MethodType(value.__func__, copies[id(value.__self__)])
    if isinstance(value, torch_module._WrappedHook):
        module = _redirected(value.module(), copies) if value.with_module else None
        return torch_module._WrappedHook(_redirected(value.hook, copies), module)
    if type(value) is partial:
        return partial(*_redirected((value.func, *value.args), copies), **_redirected(value.keywords, copies))
    if type(value) in (list, tuple, set):
        return type(value)(_redirected(item, copies) for item in value)
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _redirected(item, copies)) for key, item in value.items())
    return value
