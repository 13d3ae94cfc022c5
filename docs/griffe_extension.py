"""Adapts the source for mkdocstrings, which reads it without running it."""

import dataclasses
import pkgutil

import griffe


class SgdjaxExtension(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Fences the example that ends a docstring."""
        if obj.docstring and ">>>" in obj.docstring.value:
            prose, prompt, example = obj.docstring.value.partition(">>>")
            obj.docstring.value = f"{prose}```pycon\n{prompt}{example}\n```"

    def on_class_instance(self, *, cls, **_):
        """Marks the classes that `value` turns into dataclasses, so that their fields form a signature."""
        if cls.parent.is_module and dataclasses.is_dataclass(pkgutil.resolve_name(f"{cls.module.path}:{cls.name}")):
            cls.decorators.append(griffe.Decorator(griffe.ExprName("dataclasses.dataclass"), lineno=0, endlineno=0))
