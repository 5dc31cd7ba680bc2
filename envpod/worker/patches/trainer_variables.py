"""Gives the env's modules the values that the trainer has set in them."""

import ast
import pickle
import random
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from envpod.worker.patches import imports
from envshard.fingerprint import objects, sources
from envshard.local_shards.variables import Variables

_OF_A_PROCESS = re.compile(r"tempfile|mk[ds]temp|getpid|get_ident|socket|free_port")
_CHANGED_IN_PLACE = re.compile(r"(?<!self\.)\b(\w+)(?:\.(?:append|extend|add|update)\(|\[.*\] = )")
_MISSING = object()

_lists: list[tuple[list[Any], int]] = []  # The lists that were set, with their lengths.


def install(by_module: dict[str, Variables]) -> None:
    """Call once the env's module is imported, since most trainers set variables after that."""
    for name, variables in by_module.items():
        imports.after_import(name, partial(_apply, name, variables))


def _apply(name: str, variables: Variables) -> None:
    module, own = sys.modules[name], None
    unsent = {variable for (_, variable), pickled in variables.items() if not pickled}
    # The trainer's lists already have the entries that this module's import added.
    for members, length in _lists:
        del members[length:]
    for (owner, variable), pickled in variables.items():
        with suppress(Exception):  # The value may be of a class that only the trainer has.
            space = vars(module)[owner] if owner else module
            here = vars(space).get(variable, _MISSING)
            if not pickled or _is_pickled_as(here, pickled):
                continue
            theirs = pickle.loads(pickled)
            if here is _MISSING or objects.of(here) != objects.of(theirs):
                own = _of_this_process(module, unsent) if own is None else own
                if variable not in own:
                    setattr(space, variable, _merged(here, theirs))


def _is_pickled_as(value: Any, pickled: bytes) -> bool:
    with suppress(Exception):
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL) == pickled
    return False


def _merged(here: Any, theirs: Any) -> Any:
    """Updates `here` in place if it can, since other modules and default arguments may hold it."""
    kind = type(here)
    if kind is not type(theirs):
        return theirs
    if objects.of(here) == objects.of(theirs):
        return here
    if isinstance(here, dict):
        merged = {key: _merged(here.get(key, _MISSING), each) for key, each in theirs.items()}
        here.clear()
        here.update(merged)
    elif kind is list:
        here[:] = theirs
        _lists.append((here, len(here)))
    elif kind is set:
        here.clear()
        here.update(theirs)
    elif kind.__dictoffset__ and not (callable(here) or isinstance(here, Enum | random.Random)):
        _merged(vars(here), vars(theirs))
    else:
        return theirs
    return here


def _of_this_process(module: Any, unsent: set[str]) -> set[str]:
    """The variables that describe this process, or what the module has set up in it."""
    tree, found = ast.parse(sources.read(Path(module.__file__))), set[str]()
    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef)]
    inside = {id(node) for function in functions for node in ast.walk(function)}
    outside = (node for node in ast.walk(tree) if id(node) not in inside)
    for name, text in (each for node in outside for each in _assignments(node)):
        if _OF_A_PROCESS.search(text) or found & {*re.findall(r"\w+", text)}:
            found.add(name)
    for function in functions:
        nodes, written = [*ast.walk(function)], _written_by(function)
        # A function's variables belong together, as a cache and its key do.
        if written.keys() & unsent:
            found |= written.keys()
        has_calls = any(isinstance(node, ast.Call) for node in nodes)
        for name, text in written.items():
            if _OF_A_PROCESS.search(text) or (has_calls and text == "True"):
                found.add(name)
    return found


def _written_by(function: ast.AST) -> dict[str, str]:
    """The variables of modules and classes that the function changes, with what it assigns."""
    nodes = [*ast.walk(function)]
    declared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    written = dict.fromkeys(_CHANGED_IN_PLACE.findall(ast.unparse(function)), "")
    for target, text in (each for node in nodes for each in _assignments(node)):
        holder, _, name = target.rpartition(".")
        is_shared = holder != "self" if holder else name in declared
        if is_shared:
            written[name] = text
    return written


def _assignments(node: ast.AST) -> Iterator[tuple[str, str]]:
    """The source of each target and of its value."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and (value := node.value):
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            pairs: Any = [(target, value)]
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                pairs = zip(target.elts, value.elts, strict=False)
            yield from ((ast.unparse(left), ast.unparse(right)) for left, right in pairs)
