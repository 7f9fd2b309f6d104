"""What a node does, apart from the tensors that it stands between."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from onnx import AttributeProto, NodeProto, helper

T = TypeVar("T")
_MOST_RESULTS = 4096
_LONGEST_KEY = 1024  # bytes; attributes that hold more, such as a tensor, are not kept
_results: dict[Hashable, Any] = {}


class Form:
    """An operator with its attributes. It never changes, so a node and its copies share one."""

    __slots__ = ("_signature", "attributes", "domain", "op", "op_type")

    def __init__(self, proto: NodeProto) -> None:
        self.domain: str = proto.domain
        self.op_type: str = proto.op_type
        self.attributes: dict[str, AttributeProto] = {}
        self._signature: Hashable = None
        standard = self.domain in ("", "ai.onnx")
        for attribute in proto.attribute[:]:
            self.attributes[attribute.name] = attribute
            if attribute.ref_attr_name:
                standard = False
        self.op = self.op_type if standard else f"{self.domain}::{self.op_type}"

    def signature(self) -> Hashable:
        """Equal for forms with the same operator and attributes."""
        if self._signature is None:
            self._signature = (self.op, *[attribute.SerializeToString() for attribute in self.attributes.values()])
        return self._signature

    def remembered(self, key: Hashable, compute: Callable[..., T], *arguments: Any) -> T:
        """The result of `compute`, which is kept for a while for all forms with the same signature and key."""
        key = self._signature or self.signature(), key
        try:
            result: T = _results[key]
        except KeyError:
            if len(_results) >= _MOST_RESULTS:
                _results.clear()
            result = _results[key] = compute(*arguments)
        return result

    def altered(self, op_type: str, values: Mapping[str, Any]) -> Form:
        """With another operator, unless that is empty, and with `values` for some attributes. None removes one."""
        try:
            key = pickle.dumps((op_type, self.domain, values))  # unlike equality, this tells 1 from 1.0
        except (pickle.PicklingError, AttributeError, TypeError):
            return self._altered(op_type, values)
        if len(key) > _LONGEST_KEY:
            return self._altered(op_type, values)
        return self.remembered(key, self._altered, op_type, values)

    def _altered(self, op_type: str, values: Mapping[str, Any]) -> Form:
        kept = [each for name, each in self.attributes.items() if name not in values]
        proto = NodeProto(op_type=op_type or self.op_type, domain=self.domain, attribute=kept)
        for name, value in values.items():
            _add_attribute(proto, name, value)
        return Form(proto)


def _add_attribute(proto: NodeProto, name: str, value: Any) -> None:
    """None adds nothing. Integers, the usual case, skip the slow search for a type in `make_attribute`."""
    if type(value) is int:
        proto.attribute.add(name=name, type=AttributeProto.INT, i=value)
    elif type(value) is list and set(map(type, value)) == {int}:
        proto.attribute.add(name=name, type=AttributeProto.INTS, ints=value)
    elif value is not None:
        proto.attribute.append(helper.make_attribute(name, value))
