"""Renaming tensors by rules such as `{"module.*": "*"}`, and finding the rule that two sets of names call for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from typing import TypeAlias

from tensorio.adapter.parsed import Parsed
from tensorio.errors import Error, Note
from tensorio.tensor import Tensor

Rules: TypeAlias = Mapping[str, str]

# Only plain prefixes are suggested, since they become part of a command.
_PREFIX = re.compile(r"(?:\w+\.){0,3}")
_WRAPPED = re.compile(r"((?:\w+\.)*?)((?:module\.|_orig_mod\.)+)")
"""DataParallel and `torch.compile` hold a model under these names, perhaps in a branch of the checkpoint."""


def new_names(names: Iterable[str], rules: Rules | None, every_rule: bool = True) -> dict[str, str]:
    """What each name that a rule matches becomes. The first rule that matches wins; `every_rule` must win once."""
    if not isinstance(rules, Mapping | None):
        raise Error(f"`rename=` maps old names to new ones, as in {{'module.*': '*'}}; got {rules!r:.60}")
    names, found = list(names) if rules else [], dict[str, str]()
    for old, new in (rules or {}).items():
        if not (isinstance(old, str) and isinstance(new, str) and new) or new.count("*") > old.count("*"):
            raise Error(f"cannot rename {old!r} to {new!r}: a new name is needed, with no more `*` than the old")
        pattern = re.compile("(.*?)".join(map(re.escape, old.split("*"))), re.DOTALL)
        template = new.replace("{", "{{").replace("}", "}}").replace("*", "{}")
        matches = [match for name in names if name not in found and (match := pattern.fullmatch(name))]
        if every_rule and not matches:
            left = [name for name in names if name not in found]
            known = f"the names are like {left[0]!r}" if left else "no name is left for it"
            raise Error(f"the rule to rename {old!r} matches no tensor; {known}")
        found |= {match.string: template.format(*match.groups()) for match in matches}
    return found


def renamed(tensors: list[Tensor], names: Mapping[str, str]) -> list[Tensor]:
    """`names` is what `new_names` gave."""
    if not names:
        return tensors
    taken: dict[str, Tensor] = {}
    for tensor in tensors:
        name = names.get(tensor.name, tensor.name)
        if name in taken:
            raise Error(f"{taken[name].name!r} and {tensor.name!r} would both be renamed to {name!r}")
        taken[name] = tensor
    return [tensor if name == tensor.name else tensor.renamed(name) for name, tensor in taken.items()]


def prefix_rule(ours: Collection[str], theirs: Collection[str]) -> tuple[str, str] | None:
    """The rule that turns nearly all of our names into theirs, if it is a prefix that keeps them apart."""
    wanted, enough = set(theirs), max(0.8 * min(len(ours), len(theirs)), 1)

    def shared(prefixes: tuple[str, str]) -> int:
        old, new = prefixes
        return len(wanted.intersection(new + name[len(old) :] if name.startswith(old) else name for name in ours))

    if shared(("", "")) >= enough:
        return None
    best = max(product(_usual_prefixes(ours), _usual_prefixes(theirs)), key=shared)
    return (f"{best[0]}*", f"{best[1]}*") if shared(best) >= enough else None


def _usual_prefixes(names: Iterable[str]) -> list[str]:
    """The empty one comes first, and each before those that extend it."""
    counts = Counter([""])
    for name in names:
        steps = _PREFIX.findall(name)[0].split(".")
        counts.update("".join(f"{step}." for step in steps[:depth]) for depth in range(len(steps)))
    return [prefix for prefix, _ in counts.most_common(5)]


def suggestion(old: str, new: str) -> str:
    return f"names differ only by a prefix: give `rename={{{old!r}: {new!r}}}` (`--rename '{old}={new}'`)"


def fault_in(parsed: Parsed, rules: Rules) -> str | None:
    """Why the model cannot be saved in its own format with these names, if so."""
    return parsed.renaming_fault(lambda name: new_names([name], rules, every_rule=False).get(name, name))


def wrapper_notes(parsed: Parsed, file: str) -> Iterator[Note]:
    """For `check`: the prefixes that keep `load_state_dict` from taking a checkpoint."""
    names = parsed.named
    wrapped = {match[1]: match[2] for name in names if (match := _WRAPPED.match(name))}
    for branch, wrapper in list(wrapped.items())[:4]:  # a checkpoint holds few models
        prefix = branch + wrapper
        if all(name.startswith(prefix) for name in names if name.startswith(branch)):
            where = f" under {branch[:-1]!r}" if branch else ""
            is_renamable = not fault_in(parsed, {f"{prefix}*": f"{branch}*"})
            flag = f"--rename '{prefix}*={branch}*'" if is_renamable else f"--select {prefix[:-1]}"
            yield Note(
                "wrapper-prefix",
                f"every name{where} starts with {wrapper!r}, which DataParallel or torch.compile adds and a bare model "
                f"refuses. `tensorio convert IN OUT {flag}` drops it",
                file,
            )
