"""Objects with exactly the attributes and signatures of NVIDIA's real bindings, which answer from a script.

The bindings' own objects need TensorRT's libraries and a GPU. Their classes need neither.
"""

import re
from functools import lru_cache

_PLAIN = {
    "int": int,
    "SupportsInt": int,
    "SupportsIndex": int,
    "str": (str, bytes),
    "bool": bool,
    "tuple": tuple,
    "list": list,
}


def overloads(function):
    """From pybind11's docstring: each one's parameters as (name, type, whether optional), and its result's type."""
    for parameters, result in re.findall(r"^(?:\d\. )?\w*\((.*)\) -> (.*)$", function.__doc__, re.MULTILINE):
        while re.search(r"[\[<][^\[\]<>]*[\]>]", parameters):
            parameters = re.sub(r"[\[<][^\[\]<>]*[\]>]", "", parameters)
        found = re.findall(r"(\w+): ([^,=]+)(=?)", parameters)
        yield (
            [(name, kind.split()[0].rpartition(".")[2], bool(rest)) for name, kind, rest in found],
            result.rpartition(".")[2],
        )


class Bindings:
    """Stands for the module."""

    def __init__(self, real, answers, given):
        """`answers` has results by name, as values or functions. `given` sees every argument."""
        self.__name__, self.real, self.answers, self.given, self.touched = real.__name__, real, answers, given, set()

    def __getattr__(self, name):
        value = getattr(self.real, name)
        self.touched.add(name)
        if name in ("Builder", "Runtime", "OnnxParser", "Refitter"):
            return lambda *arguments: (
                self.call(name, value.__init__, (self.new(name), *arguments), {}) or self.new(name)
            )
        if type(value).__name__ == "builtin_function_or_method":
            return lambda *arguments: self.call(name, value, arguments, {})
        return value

    def new(self, title, **own):
        shadow = self._class(title)()
        shadow.own = own
        return shadow

    @lru_cache(maxsize=None)  # noqa: B019
    def _class(self, title):
        real = getattr(self.real, title)
        members = {"__slots__": ("own", "__weakref__"), "real": real, "__bytes__": lambda shadow: self.answers["bytes"]}
        for name in (name for name in dir(real) if not name.startswith("_")):
            member = getattr(real, name)
            if isinstance(member, property):
                members[name] = property(
                    self._method(name, member.fget), member.fset and self._method(name, member.fset)
                )
            elif callable(member) and not isinstance(member, type):
                members[name] = self._method(name, member)
        return type(title, (), members)

    def _method(self, name, function):
        return lambda *arguments, **named: self.call(name, function, arguments, named)

    def call(self, name, function, arguments, named):
        self.touched.add(name)
        results = [result for parameters, result in overloads(function) if self._fits(parameters, arguments, named)]
        if not results:
            raise TypeError(f"{name}{arguments[1:]} fits no signature of:\n{function.__doc__}")
        for argument in arguments:
            self.given(argument)
        if results[0] == "None":
            return None
        answer = {**self.answers, **getattr(arguments[0] if arguments else None, "own", {})}.get(name, self)
        if answer is not self:
            return answer(*arguments[1:]) if callable(answer) else answer
        return (
            self.new(results[0])
            if isinstance(getattr(self.real, results[0], None), type)
            else {"bool": True, "int": 1, "str": ""}.get(results[0], True)
        )

    def _fits(self, parameters, arguments, named):
        given = {**dict(zip((name for name, _, _ in parameters), arguments)), **named}
        if len(given) != len(arguments) + len(named) or not set(given) <= {name for name, _, _ in parameters}:
            return False
        return all(self._is_a(given[name], kind) if name in given else optional for name, kind, optional in parameters)

    def _is_a(self, value, kind):
        if kind == "Dims":
            return all(isinstance(size, int) for size in value)
        if isinstance(getattr(self.real, kind, None), type):
            return issubclass(
                getattr(value, "real", None) if hasattr(value, "own") else type(value), getattr(self.real, kind)
            )
        return isinstance(value, _PLAIN.get(kind, object))
