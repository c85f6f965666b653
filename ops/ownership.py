"""A mypy plugin: only the module that defines a class may change its fields. Others ask, with a verb."""

from collections.abc import Callable

from mypy.nodes import CallExpr, Context, Expression, IndexExpr, MemberExpr, NameExpr
from mypy.plugin import AttributeContext, MethodContext, Plugin
from mypy.types import Instance, Type, UnionType, get_proper_type

_CONTAINERS = ("builtins.", "collections.", "typing.Mutable")
_MUTATORS = {
    *("__setitem__", "__delitem__", "append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "difference_update", "clear", "sort"),
}


class Ownership(Plugin):
    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        return _assigned if fullname.startswith("lungfish.") else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        return _mutated if fullname.startswith(_CONTAINERS) and fullname.rpartition(".")[2] in _MUTATORS else None


def _assigned(context: AttributeContext) -> Type:
    if context.is_lvalue:
        _check(context, context.context)
    return context.default_attr_type


def _mutated(context: MethodContext) -> Type:
    target = context.context
    if isinstance(target, CallExpr):
        target = target.callee.expr if isinstance(target.callee, MemberExpr) else target.callee
    while isinstance(target, IndexExpr):
        target = target.base
    _check(context, target)
    return context.default_return_type


def _check(context: AttributeContext | MethodContext, field: Context) -> None:
    if not isinstance(field, MemberExpr) or _is_self(field.expr):
        return
    holder = get_proper_type(context.api.get_expression_type(field.expr))
    for option in map(get_proper_type, holder.items if isinstance(holder, UnionType) else [holder]):
        owner = option.type.get_containing_type_info(field.name) if isinstance(option, Instance) else None
        if owner and owner.fullname.startswith("lungfish.") and owner.module_name != context.api.tree.fullname:
            context.api.fail(f'Only {owner.module_name} may change "{owner.name}.{field.name}"', field)


def _is_self(expression: Expression) -> bool:
    return isinstance(expression, NameExpr) and expression.name == "self"


def plugin(_version: str) -> type[Plugin]:
    return Ownership
