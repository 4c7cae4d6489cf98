"""Which statements of a submission an answer needs, so that it can be run without the rest."""

import ast
import importlib.util
import itertools
import json
import re
import symtable
from typing import NamedTuple

MAX_BYTES = 50_000_000
ALWAYS = "*"  # stands for a name that every answer needs


class Statement(NamedTuple):
    source: str
    binds: set[str]
    changes: set[str]  # as in `table[key] = 1` or `rows.append(1)`
    uses: set[str]


def load(name, lesson, submission):
    """The answer as it was at its last check: run the statements that define it and the names that it uses, and so on.

    A name that is not defined by then comes from further on. Failing that, it comes from the lesson, so that a file may
    hold the answers alone.
    """
    own = statements(submission, name)
    check = re.compile(rf"\.check\({name}\)")
    first = next((i for i, each in enumerate(own) if name in each.binds), len(own))
    end = max((i for i, each in enumerate(own) if i > first and check.search(each.source)), default=len(own))
    candidates = own[:end]
    for others in (own[end:], statements(lesson, name)):
        defined = set().union(*(each.binds for each in candidates))
        extra = [each for each in others if (each.binds | each.changes) - defined]
        # What is found elsewhere may be needed by a statement here, or need one, so it gets a turn before and after.
        candidates = extra + candidates + [each for each in extra if not (each.binds | each.changes) & defined]
    needed, size = {name, ALWAYS}, 0
    while size < len(needed):
        size = len(needed)
        needed = needed.union(*(each.uses for each in candidates if (each.binds | each.changes) & needed))
    namespace, fault = {"__name__": "submission"}, None
    for each in candidates:
        if (each.binds | each.changes) & needed:
            try:
                exec(each.source, namespace)
                fault = None if name in each.binds else fault
            except Exception as error:  # as in a notebook, the next cell may still work
                fault = error if name in each.binds else fault
    if fault:
        raise fault
    return namespace[name]


def statements(path, name):
    """Those at the top level of a script or notebook."""
    found, fault, effects = [], None, {}
    for part in (part for cell in cells(path) for part in parts(cell)):
        try:
            for node in ast.parse(part).body:
                binds, uses = names_in(source := ast.unparse(node))
                changes = changed_by(node, effects)
                if isinstance(node, ast.FunctionDef | ast.ClassDef):  # its body acts only when it is called
                    effects[node.name] = changes & uses
                    changes = set().union(*(effects.get(root(each), ()) for each in node.decorator_list))
                if source.endswith(("import *", "as_torch()")):
                    changes.add(ALWAYS)
                found.append(Statement(source, binds, changes, uses))
                fault = None if name in binds else fault
        except SyntaxError as error:
            if re.search(rf"(?m)^(def|class) {name}\b", part):
                fault = SyntaxError(f"{error.msg}: {(error.text or '').strip()}")
    if fault:
        raise fault
    return found


def cells(path):
    """In the order in which they ran, if their counts can be those of one kernel, and otherwise from top to bottom."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES // 10**6} MB")
    if path.suffix.lower() != ".ipynb":
        return re.split(r"(?m)^# %%.*", importlib.util.decode_source(path.read_bytes()))
    code = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    counts = [cell.get("execution_count") or 0 for cell in code]
    if len(set(counts) - {0}) == sum(map(bool, counts)):
        turns = list(itertools.accumulate(counts, lambda before, count: count or before))
        code = [code[i] for i in sorted(range(len(code)), key=turns.__getitem__)]
    return ["".join(cell["source"]) for cell in code]


def parts(cell):
    """The cell without a notebook's own commands. If it has a syntax error, it is cut so that the rest survives."""
    cell = re.sub(r"(?m)^[%!].*", "", cell)
    try:
        ast.parse(cell)
    except SyntaxError:
        return re.split(r"(?m)^(?=[A-Za-z_])", cell)
    return [cell]


def names_in(source):
    """The global names that a statement binds, and those that it uses."""
    tables = [symtable.symtable(source, "submission", "exec")]
    binds = {x.get_name() for x in tables[0].get_symbols() if x.is_assigned() or x.is_imported()}
    for table in tables:
        tables += table.get_children()
    symbols = [x for table in tables for x in table.get_symbols() if x.is_global()]
    return binds, {x.get_name() for x in symbols if x.is_referenced() or x.is_declared_global()}


def changed_by(statement, effects):
    """The names whose objects it may change. `effects` has those of each function that the file has defined."""
    found = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            found.add(root(node))
        elif isinstance(node, ast.Global):
            found.update(node.names)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if isinstance(call.func, ast.Name) and call.func.id in effects:
                found.update(effects[call.func.id], (x.id for x in call.args if isinstance(x, ast.Name)))
            elif isinstance(call.func, ast.Attribute) and (node is statement or root(call) != "minidl"):
                found.add(root(call))  # but a loop that trains is not needed just because it seeds minidl
    return found - {None}


def root(node):
    """`a` in a.b[c](d)."""
    while isinstance(node, ast.Subscript | ast.Attribute | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", None)
