"""Lists a crate's public API from rustdoc's JSON. Each line stands alone, so an API that grows loses none."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from signatures import Json, Signatures

# The compiler implements these beside a derive, and no program can name them.
_INTERNAL_TRAITS = ("StructuralPartialEq", "TrivialClone")


def _inner(item: Json) -> tuple[str, Json]:
    [(kind, inner)] = item["inner"].items()
    return kind, inner


def _is_hidden(item: Json) -> bool:
    return {"other": "#[doc(hidden)]"} in item["attrs"]


def _is_public(item: Json) -> bool:
    """Variants and the members of traits have the visibility `default`, which is their parent's."""
    return item["visibility"] in ("public", "default") and not _is_hidden(item)


class Api:
    def __init__(self, crate: Json, preferred: Collection[str] = ()) -> None:
        """An item with several paths goes by a `preferred` one, and else by the shortest."""
        self._index = {int(key): item for key, item in crate["index"].items()}
        self._paths: dict[int, list[str]] = defaultdict(list)
        self._walk(crate["root"], "")
        for paths in self._paths.values():
            paths.sort(key=lambda path: (path not in preferred, path.count("::"), path))
        self.names = {item: paths[0] for item, paths in self._paths.items() if item in self._index}
        self._rust = Signatures(crate, self.names)

    def lines(self) -> list[str]:
        """Sorted by item, with each item's members and traits after it."""
        groups: dict[str, list[str]] = defaultdict(list)
        parents = {"", *self.names.values()}
        for item, paths in self._paths.items():
            if item in self.names:
                head, *members = self._describe(self._index[item], paths[0])
                groups[paths[0]] += [head, *sorted(members)]
            for path in paths[1:] if item in self.names else paths:
                # A module's second name stands for all that is in it.
                if path.rpartition("::")[0] in parents:
                    groups[path].append(f"use {self._rust.name(item)} as {path}")
        blocks = [_inner(item)[1] for item in self._index.values() if "impl" in item["inner"] and not _is_hidden(item)]
        for owner, line in sorted(line for block in blocks for line in self._implementation(block)):
            groups[owner].append(line)
        return [line for name in sorted(groups) for line in groups[name]]

    def _members(self, items: list[int]) -> list[Json]:
        return [self._index[item] for item in items if item in self._index and _is_public(self._index[item])]

    def _walk(self, parent: int, prefix: str) -> None:
        """Finds every path below a module, or below an enum whose variants are exported by `*`."""
        inner = _inner(self._index[parent])[1]
        for item in self._members(inner.get("items") or inner.get("variants", [])):
            kind, it = _inner(item)
            if kind == "use" and it["is_glob"]:
                self._walk(it["id"], prefix)
            elif kind != "impl":
                target, name = (it["id"], it["name"]) if kind == "use" else (item["id"], item["name"])
                self._paths[target].append(prefix + name)
                if target in self._index and "module" in self._index[target]["inner"]:
                    self._walk(target, f"{prefix}{name}::")

    def _describe(self, item: Json, name: str) -> Iterator[str]:
        rust, (kind, it) = self._rust, _inner(item)
        parameters, where = rust.generics(it["generics"]) if kind != "macro" and "generics" in it else ("", "")
        note = " (non-exhaustive)" * ("non_exhaustive" in item["attrs"])
        match kind:
            case "module" | "macro":
                yield f"{kind} {name}"
            case "function":
                qualifiers = "".join(f"{word} " for word in ("async", "unsafe") if it["header"][f"is_{word}"])
                yield f"{qualifiers}fn {name}{parameters}{rust.call(it['sig'])}{where}"
            case "constant" | "assoc_const" | "static":
                yield f"{'static' if kind == 'static' else 'const'} {name}: {rust.type(it['type'])}"
            case "type_alias" | "assoc_type":
                bounds = f": {rust.bounds(it['bounds'])}" if it.get("bounds") else ""
                value = f" = {rust.type(it['type'])}" if it["type"] else ""
                yield f"type {name}{parameters}{bounds}{value}{where}"
            case "struct_field":
                yield f"field {name}: {rust.type(it)}"
            case "struct" | "variant":
                yield f"{kind} {name}{parameters}{where}{note}"
                shape = it["kind"] if isinstance(it["kind"], dict) else {}
                fields = shape.get("tuple") or (shape.get("plain") or shape.get("struct") or {}).get("fields", [])
                yield from self._describe_all(fields, name)
            case "enum":
                yield f"enum {name}{parameters}{where}{note}"
                yield from self._describe_all(it["variants"], name)
            case "trait":
                yield f"trait {name}{parameters}{': ' * bool(it['bounds'])}{rust.bounds(it['bounds'])}{where}"
                yield from self._describe_all(it["items"], name)
            case _:
                raise ValueError(f"{name} is an unknown kind of item: {kind}")

    def _describe_all(self, members: list[int], parent: str) -> Iterator[str]:
        for member in self._members(members):
            yield from self._describe(member, f"{parent}::{member['name']}")

    def _is_seal(self, item: int) -> bool:
        """Programs cannot name a public trait in a private module, but it decides which types they can pass."""
        return item in self._index and "trait" in self._index[item]["inner"] and _is_public(self._index[item])

    def _implementation(self, block: Json) -> list[tuple[str, str]]:
        """The lines of an `impl`, each with the name of the item that it is listed under."""
        # Auto traits are left to cargo-semver-checks, and other crates' blanket impls follow from what is listed.
        if block["is_synthetic"] or block["blanket_impl"]:
            return []
        rust = self._rust
        rust.unnamed.clear()
        target, trait = rust.type(block["for"]), block["trait"] and rust.path(block["trait"])
        if not all(map(self._is_seal, rust.unnamed)) or trait in _INTERNAL_TRAITS:
            return []
        parameters, where = rust.generics(block["generics"])
        owner = self.names.get(block["for"].get("resolved_path", {}).get("id")) or trait.partition("<")[0]
        rust.self_type = target
        if trait:
            types = [item for item in block["items"] if "assoc_type" in self._index[item]["inner"]]
            lines = [f"impl{parameters} {trait} for {target}{where}"]
            lines += self._describe_all(types, f"<{target} as {trait}>")
        else:
            lines = [line + where for line in self._describe_all(block["items"], target)]
        rust.self_type = ""
        return [(owner, line) for line in lines]
