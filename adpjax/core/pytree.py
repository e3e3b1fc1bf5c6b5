"""The base class of models and results: an immutable record that JAX can trace."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax

_STATIC_ANNOTATIONS = (int, bool, str, "int", "bool", "str")


def static(default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as part of the structure: it is not traced, and a new value recompiles.

    Args:
        default: The field's default. Any value of the field must be hashable.

    Example:
        >>> class Shop(adp.Problem):
        ...     sizes: tuple = adp.static((1, 2))
        >>> jax.tree.leaves(Shop(discount=0.9))
        [0.9]
    """
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class Pytree:
    """Subclasses are frozen, keyword-only dataclasses and JAX pytrees.

    Fields annotated `int`, `bool` or `str`, or declared with `static()`, may set shapes and steer
    Python control flow. All other fields are traced. JAX rebuilds instances without calling
    `__init__`, so a subclass may write its own to check and convert arguments, ending in `_set`.
    """

    def __init_subclass__(cls) -> None:
        # A new default for an inherited field needs no annotation of its own.
        for name, field in getattr(cls, "__dataclass_fields__", {}).items():
            if not isinstance(vars(cls).get(name, property()), property):
                cls.__annotations__.setdefault(name, field.type)
        dataclasses.dataclass(
            cls,
            init="__init__" not in vars(cls) and bool(cls.__annotations__),
            repr=cls.__repr__ is object.__repr__ or hasattr(cls.__repr__, "__wrapped__"),
            frozen=True,
            eq=False,
            kw_only=True,
        )
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [f.name for f in fields if "static" in f.metadata or f.type in _STATIC_ANNOTATIONS]
        traced = [f.name for f in fields if f.name not in fixed]
        keys = [jax.tree_util.GetAttrKey(name) for name in traced]

        def flatten(record: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(record)
            return [values[name] for name in traced], tuple([values[name] for name in fixed])

        def flatten_with_keys(record: Pytree) -> tuple[list[Any], tuple[Any, ...]]:
            children, structure = flatten(record)
            return list(zip(keys, children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Any) -> Pytree:
            record = object.__new__(cls)
            vars(record).update(zip(traced + fixed, (*children, *structure), strict=True))
            return record

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed."""
        names = [field.name for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        if unknown := changes.keys() - names:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}; it has {names}.")
        copy = object.__new__(type(self))
        copy._set(**{name: vars(self)[name] for name in names} | changes)
        return copy
