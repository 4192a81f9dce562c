#!/usr/bin/env python3
"""Checks that the source depends one way. Run it from the project's root, or give it the `src` directory.

It fails if a part of the library imports one that comes after it in PARTS, or if files import each other,
directly or round a longer circle. A module and its own children may do so. A name that is re-exported counts as
an import of the file that defines it.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A part may use only those before it. Within a part that is split here, the same holds for its sections.
PARTS = [
    "offset", "error", "strategy", "topic", "message", "format", "sync", "io", "clock", "position", "options", "mapped",
    "log", "state", "store", "admin", "rocketmq", "certificates", "replication", "server/net", "server/shared",
    "server/handlers", "server/router", "fuzzing",
]  # fmt: skip

Names = tuple[str, ...]

COMMENT_OR_TEXT = re.compile(r"""//[^\n]*|r#".*?"#|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'""", re.DOTALL)
INLINE_TESTS = re.compile(r"#\[cfg\(test\)\]\s*mod tests \{.*", re.DOTALL)
USE = re.compile(r"\buse\s+([\w{][^;]*);")
PATH = re.compile(r"(?<![\w:])(?:\w+::)+\w+")


def expand(tree: str) -> Iterator[tuple[Names, str]]:
    """Each path in a `use` tree, with the name that it binds."""
    prefixes: list[Names] = [()]
    path: Names = ()
    tokens = iter(re.findall(r"\w+|[{},*]", tree + ","))
    alias = ""
    for token in tokens:
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = ()
        elif token in ",}":
            if path:
                whole = prefixes[-1] + (() if path == ("self",) else path)
                yield whole, alias or whole[-1]
            if token == "}":
                prefixes.pop()
            path = ()
            alias = ""
        elif token == "as":
            alias = next(tokens)
        else:
            path += (token,)


class Crate:
    def __init__(self, root: Path, files: list[Path]) -> None:
        self.files: dict[Names, Path] = {}
        self.bound: dict[Names, dict[str, Names]] = {}
        self.paths: dict[Names, list[Names]] = {}
        for file in files:
            module = file.relative_to(root).with_suffix("").parts
            if module[-1] == "mod" or module in [("lib",), ("main",)]:
                module = module[:-1]
            code = INLINE_TESTS.sub("", COMMENT_OR_TEXT.sub("", file.read_text()))
            uses = [use for tree in USE.findall(code) for use in expand(tree)]
            inline = [tuple(path.split("::")) for path in PATH.findall(USE.sub("", code))]
            self.files[module] = file
            self.bound[module] = {name: path for path, name in uses}
            self.paths[module] = [path for path, _ in uses] + inline

    def define(self, module: Names, path: Names) -> Names | None:
        """The module that defines what `path` names, as seen from `module`. None if it is another crate's."""
        for at, name in enumerate(path):
            if name == "crate":
                module = ()
            elif name == "super":
                module = module[:-1]
            elif module + (name,) in self.files and (at < len(path) - 1 or name not in self.bound[module]):
                module += (name,)
            elif name in self.bound[module]:
                target = self.bound[module][name]
                if target[0] == name:
                    # A name such as `verify::verify`, from a child or from another crate of the same name.
                    return module + (name,) if module + (name,) in self.files else None
                return self.define(module, target + path[at + 1 :])
            elif name != "self":
                return module if at > 0 else None
        return module

    def imports(self, module: Names) -> set[Names]:
        """The modules that it uses, apart from its own ancestors and descendants."""
        found = {self.define(module, path) for path in self.paths[module]}
        return {
            other
            for other in found
            if other is not None and other != module[: len(other)] and module != other[: len(module)]
        }


def ranks(module: Names) -> list[int]:
    """The places in PARTS that a module belongs to. One in no section of a split part belongs to them all."""
    exact = [rank for rank, part in enumerate(PARTS) if tuple(part.split("/")) == module[: part.count("/") + 1]]
    return exact or [rank for rank, part in enumerate(PARTS) if part.split("/")[0] == module[0]]


def layer_problems(library: Crate) -> Iterator[str]:
    for module, file in library.files.items():
        if module and not ranks(module):
            yield f"{file} is in no part; add it to PARTS"
        elif module:
            for other in sorted(library.imports(module)):
                if min(ranks(other), default=0) > max(ranks(module)):
                    yield f"{file} imports {library.files[other]}, which is in a later part"


def circles(crate: Crate) -> Iterator[str]:
    graph = {module: crate.imports(module) for module in crate.files}
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            circle: list[Names] = error.args[1]
            yield "these import each other: " + " <- ".join(str(crate.files[module]) for module in circle)
            graph[circle[1]].remove(circle[0])


def main() -> None:
    source = Path(sys.argv[1] if len(sys.argv) > 1 else "src")
    command = source / "bin" / "uringlog"
    everything = sorted(source.rglob("*.rs"))
    files = [file for file in everything if "tests" not in file.relative_to(source).with_suffix("").parts]
    library = Crate(source, [file for file in files if command not in file.parents])
    binary = Crate(command, [file for file in files if command in file.parents])
    problems = [*layer_problems(library), *circles(library), *circles(binary)]
    if problems or not files:
        sys.exit("\n".join(problems) or f"there is no Rust source in {source}")
    print(f"{len(files)} files depend one way")


if __name__ == "__main__":
    main()
