"""How the engines are compiled, and how compiled code reaches their state.

Numba passes a tuple of arrays by value and counts references to each, which would cost more than a TLB
lookup. So the state is one table of words, passed by address: a setting is a word, and an array is the
word that holds its address. With NUMBA_DISABLE_JIT=1 the same code runs on NumPy, with bounds checks.
"""

import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import codegen, compiler
from numba.core.typing import templates

from workbench.core.compiling import cached_njit

Function = TypeVar("Function", bound=Callable[..., Any])
_OPTIONS = {"_nrt": False, "error_model": "numpy"}
_WORD = ir.IntType(64)

engine = cached_njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)  # an entry from Python


class _PartLibrary(codegen.JITCodeLibrary):
    """Holds a function that only engines call, as LLVM text.

    Numba would optimise it and make machine code, with all its callees, and do so again for each caller
    up the chain. Leaving both to the engine takes a fraction of the time.
    """

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, _name: str) -> int:
        return 0

    @property
    def codegen(self) -> Any:
        """Numba asks for this to tie machine code to its Python environment, and there is no such code."""
        return SimpleNamespace(set_env=lambda _name, _environment: None)


class _RareLibrary(_PartLibrary):
    def add_ir_module(self, ir_module: ir.Module) -> None:
        """Marked as text: once it is parsed, Numba 0.62's llvmlite would mark the result instead."""
        for function in ir_module.functions:
            if not function.is_declaration and function.name.startswith("_ZN9workbench"):
                function.attributes.add("noinline")
                function.attributes.add("cold")
        super().add_ir_module(ir_module)


class _PartCompiler(compiler.Compiler):
    library_class = _PartLibrary

    def __init__(self, typing_context: Any, target_context: Any, _library: Any, *others: Any) -> None:
        library = self.library_class(target_context.codegen(), "part")
        super().__init__(typing_context, target_context, library, *others)


def compiled(function: Function) -> Function:
    """Let an engine call `function`. It stays callable from Python."""
    return extending.register_jitable(pipeline_class=_PartCompiler, **_OPTIONS)(function)


class _RareCompiler(_PartCompiler):
    library_class = _RareLibrary


def rarely_called(function: Function) -> Function:
    """As `compiled`, but never inlined, so that it does not slow the loop that it branches from."""
    return extending.register_jitable(pipeline_class=_RareCompiler, **_OPTIONS)(function)


class _Column(types.Type):
    """An array that is known by its address alone."""

    def __init__(self, item: Any) -> None:
        self.item = item
        super().__init__(f"Column({item})")


class _StateType(types.Type):
    def __init__(self) -> None:
        super().__init__("TranslationState")


extending.register_model(_Column)(extending.models.OpaqueModel)
extending.register_model(_StateType)(extending.models.OpaqueModel)


@templates.infer_global(operator.getitem)
class _ReadItem(templates.AbstractTemplate):
    def generic(self, arguments: Any, _keywords: Any) -> Any:
        column = arguments[0]
        return column.item(column, types.int64) if isinstance(column, _Column) else None


@templates.infer_global(operator.setitem)
class _WriteItem(templates.AbstractTemplate):
    def generic(self, arguments: Any, _keywords: Any) -> Any:
        column = arguments[0]
        return types.none(column, types.int64, column.item) if isinstance(column, _Column) else None


def _item_address(context: Any, builder: Any, item: Any, column: Any, index: Any) -> Any:
    return builder.gep(
        builder.bitcast(column, context.get_data_type(item).as_pointer()), [index], inbounds=True
    )


@extending.lower_builtin(operator.getitem, _Column, types.int64)
def _read_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    item = signature.args[0].item
    return context.unpack_value(builder, item, _item_address(context, builder, item, *arguments))


@extending.lower_builtin(operator.setitem, _Column, types.int64, types.Any)
def _write_item(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    item = signature.args[0].item
    context.pack_value(builder, item, arguments[2], _item_address(context, builder, item, *arguments[:2]))
    return context.get_dummy_value()


def expose(
    state_class: type, settings: list[str], arrays: dict[str, np.dtype], singles: dict[str, np.dtype]
) -> None:
    """Let compiled code take a `state_class`, whose `address` is that of its words, in the order given."""
    names = [*settings, *arrays, *singles]
    type_of = {
        **dict.fromkeys(settings, types.int64),
        **{name: _Column(numba.from_dtype(dtype)) for name, dtype in arrays.items()},
        **{name: numba.from_dtype(dtype) for name, dtype in singles.items()},
    }
    state_type = _StateType()
    extending.typeof_impl.register(state_class)(lambda _value, _context: state_type)

    @extending.unbox(_StateType)
    def unbox(_type: Any, state: Any, call: Any) -> Any:
        number = call.pyapi.object_getattr_string(state, "address")
        address = call.pyapi.long_as_voidptr(number)
        call.pyapi.decref(number)
        return extending.NativeValue(address)

    @templates.infer_getattr
    class Fields(templates.AttributeTemplate):
        key = _StateType

        def generic_resolve(self, _type: Any, name: str) -> Any:
            return type_of.get(name)

    @extending.lower_getattr_generic(_StateType)
    def read_field(context: Any, builder: Any, _type: Any, state: Any, name: str) -> Any:
        field_type = context.get_value_type(type_of[name])
        address = builder.gep(builder.bitcast(state, _WORD.as_pointer()), [_WORD(names.index(name))])
        field = builder.load(builder.bitcast(address, field_type.as_pointer()))
        field.set_metadata("invariant.load", builder.module.add_metadata([]))  # only Python changes a word
        return field
