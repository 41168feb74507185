"""Writes the types and signatures of rustdoc's JSON as Rust."""

from collections.abc import Iterable, Mapping
from typing import Any

Json = dict[str, Any]

_STANDARD = ("std", "core", "alloc")
# The standard library has several of each.
_AMBIGUOUS = ("Error", "Result", "Write", "Iter", "IntoIter", "Ordering")


def _angled(parts: Iterable[str]) -> str:
    text = ", ".join(parts)
    return f"<{text}>" if text else ""


class Signatures:
    """No private module shows in a name, so that moving code changes no text."""

    def __init__(self, crate: Json, public_names: Mapping[int, str]) -> None:
        self._paths, self._public_names = crate["paths"], public_names
        self.self_type = ""  # it is written as `Self`, however the source spells it
        self.unnamed: set[int] = set()  # the crate's own items that were met, and have no public name

    def type(self, node: Json) -> str:
        text = self._spelled_out(node)
        return "Self" if text == self.self_type else text

    def _spelled_out(self, node: Json) -> str:
        [(kind, it)] = node.items()
        match kind:
            case "primitive" | "generic":
                return str(it)
            case "resolved_path":
                return self.path(it)
            case "borrowed_ref":
                words = [it["lifetime"], it["is_mutable"] and "mut", self.type(it["type"])]
                return "&" + " ".join(filter(None, words))
            case "raw_pointer":
                return f"*{'mut' if it['is_mutable'] else 'const'} {self.type(it['type'])}"
            case "tuple":
                return f"({', '.join(map(self.type, it))}{',' * (len(it) == 1)})"
            case "slice":
                return f"[{self.type(it)}]"
            case "array":
                return f"[{self.type(it['type'])}; {it['len']}]"
            case "impl_trait":
                return f"impl {self.bounds(it)}"
            case "dyn_trait":
                traits = [self.path(bound["trait"]) for bound in it["traits"]]
                return "dyn " + " + ".join(filter(None, [*traits, it["lifetime"]]))
            case "function_pointer":
                return f"fn{self.call(it['sig'])}"
            case "qualified_path":
                return f"{self.type(it['self_type'])}::{it['name']}{self._arguments(it['args'])}"
        raise ValueError(f"unknown kind of type: {node}")

    def path(self, node: Json) -> str:
        return self.name(node["id"]) + self._arguments(node["args"])

    def name(self, item: int) -> str:
        if item in self._public_names:
            return self._public_names[item]
        summary = self._paths[str(item)]
        if summary["kind"] == "module":
            return "::".join(summary["path"])
        crate, *modules, name = summary["path"]
        if summary["crate_id"] == 0:
            self.unnamed.add(item)
            return str(name)
        if crate in _STANDARD:
            return f"{modules[0]}::{name}" if name in _AMBIGUOUS and modules[0] != "result" else str(name)
        return f"{crate}::{name}"

    def call(self, signature: Json) -> str:
        """Parameters have no names, since callers cannot depend on those."""
        inputs = [
            self.type(node).replace("Self", "self") if name == "self" else self.type(node)
            for name, node in signature["inputs"]
        ]
        return f"({', '.join(inputs)})" + (f" -> {self.type(signature['output'])}" if signature["output"] else "")

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(sorted(map(self._bound, bounds)))

    def generics(self, generics: Json) -> tuple[str, str]:
        """The parameters and the `where` clause. All bounds go to the clause, wherever the source has them."""
        parameters, clauses = [], []
        for parameter in generics["params"]:
            name, [(kind, it)] = parameter["name"], parameter["kind"].items()
            if kind == "const":
                parameters.append(f"const {name}: {self.type(it['type'])}")
            elif kind == "lifetime":
                parameters.append(name)
                clauses += [f"{name}: {other}" for other in it["outlives"]]
            elif not it["is_synthetic"]:  # those stand for an `impl Trait` among the inputs
                parameters.append(name + (f" = {self.type(it['default'])}" if it["default"] else ""))
                clauses += [f"{name}: {self._bound(bound)}" for bound in it["bounds"]]
        for predicate in generics["where_predicates"]:
            if it := predicate.get("lifetime_predicate"):
                clauses += [f"{it['lifetime']}: {other}" for other in it["outlives"]]
            else:
                it = predicate["bound_predicate"]
                clauses += [f"{self.type(it['type'])}: {self._bound(bound)}" for bound in it["bounds"]]
        return _angled(parameters), f" where {', '.join(sorted(clauses))}" if clauses else ""

    def _bound(self, bound: Json) -> str:
        if it := bound.get("trait_bound"):
            return ("?" if it["modifier"] == "maybe" else "") + self.path(it["trait"])
        if "use" in bound:
            return f"use<{', '.join(name for captured in bound['use'] for name in captured.values())}>"
        return str(bound["outlives"])

    def _arguments(self, node: Json | None) -> str:
        if not node:
            return ""
        if it := node.get("parenthesized"):
            return self.call({"inputs": [("", each) for each in it["inputs"]], "output": it["output"]})
        it = node["angle_bracketed"]
        return _angled([*map(self._argument, it["args"]), *map(self._constraint, it["constraints"])])

    def _argument(self, node: Json) -> str:
        return self.type(node["type"]) if "type" in node else str(node.get("lifetime") or node["const"]["expr"])

    def _constraint(self, node: Json) -> str:
        if term := node["binding"].get("equality"):
            return f"{node['name']} = {self._argument(term)}"
        return f"{node['name']}: {self.bounds(node['binding']['constraint'])}"
