"""Fails if the top-level modules of a crate import each other in a circle.

A name that is imported from the crate's root counts for the module that the root has it from.
"""

import graphlib
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ITEM = re.compile(r"^pub(?:\(\w+\))? (?:const )?(?:struct|enum|fn|const|static|type|trait) (\w+)", re.M)
PATH = r"(?:\w+::)*(?:\w+(?: as \w+)?|\*|\{[^;]*\})"


def code(file: Path) -> str:
    return re.sub(r"//.*", "", file.read_text())


def leaves(tree: str) -> Iterator[list[str]]:
    """The segments of each path in `a::{b, c::{d, e}}`."""
    prefixes: list[list[str]] = [[]]
    for path, mark in re.findall(r"([^{},]*)([{},]|$)", tree):
        segments = prefixes[-1] + [part.strip() for part in path.split("::") if part.strip()]
        if mark == "{":
            prefixes.append(segments)
        elif path.strip():
            yield segments
        if mark == "}":
            prefixes.pop()


def files(source: Path, module: list[str]) -> list[Path]:
    place = source.joinpath(*module)
    return [file for file in [place.with_suffix(".rs"), *place.rglob("*.rs")] if file.is_file()]


def homes(source: Path, modules: set[str]) -> dict[str, str]:
    """The top-level module of each name in the crate's root."""
    found = {module: module for module in modules}
    for tree in re.findall(rf"\buse (?:crate::|self::)?({PATH});", code(source / "lib.rs")):
        for *module, name in leaves(tree):
            if module and module[0] in modules:
                inside = (item for file in files(source, module) for item in ITEM.findall(code(file)))
                found |= dict.fromkeys(inside if name == "*" else [name.split()[-1]], module[0])
    return found


def imports(source: Path) -> dict[str, dict[str, str]]:
    """For each top-level module, the others that it names, each with a place where it does."""
    modules = {path.stem for path in source.iterdir()} - {"lib", "main"}
    home, edges = homes(source, modules), {module: dict[str, str]() for module in modules}
    for module in sorted(modules):
        for file in files(source, [module]):
            depth = len(file.relative_to(source).parts) - (file.name == "mod.rs")
            text = code(file).split("#[cfg(test)]\nmod tests {")[0]
            for tree in re.findall(rf"(?<![\w:])(?:crate::|(?:super::){{{depth}}})({PATH})", text):
                for first, *_ in leaves(tree):
                    # What the root defines by itself may use any module.
                    other = home.get(first.split()[0], "lib")
                    if other != module:
                        edges[module][other] = f"{file.relative_to(ROOT)} names `{first}`"
    named = set(re.findall(r"\w+", re.sub(r"(?m)^(pub )?(use|mod) [^;]*;", "", code(source / "lib.rs"))))
    return edges | {"lib": {home[name]: f"lib.rs names `{name}`" for name in named & home.keys()}}


def main() -> int:
    failed = False
    for root in sorted(ROOT.glob("*/src/lib.rs")):
        edges = imports(root.parent)
        try:
            print(f"{root.parent.parent.name}:", *graphlib.TopologicalSorter(edges).static_order())
        except graphlib.CycleError as error:
            failed, circle = True, error.args[1]
            print(f"{root.parent.parent.name} has a circle of imports:")
            for imported, importer in itertools.pairwise(circle):
                print(f"  {importer} -> {imported}: {edges[importer][imported]}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
