"""Schema to example value: one rule per construct class. Fields are drawn in file order, as a parser reads them."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import construct

from tensorio import walk
from tensorio.compiler import top_context
from tensorio.errors import Error
from tensorio.fuzz.solver import Fields, Items, Lazy, Pending, Solver, constants, force, settled
from tensorio.schemas import fields

if TYPE_CHECKING:
    from tensorio.fuzz.choices import Drawing

_TRIES = 24
_MOST_DEPTH = 12
_SIZE_LIMITS = (64, 4096, 1 << 20)


class Unsatisfied(Error):
    """No valid value was found for a field."""

    def __init__(self, path: str, cause: str) -> None:
        super().__init__(path, cause)

    def __str__(self) -> str:
        return f"cannot generate {f'the field {self.args[0]!r}' if self.args[0] else 'a value'}: {self.args[1]}"


class Site(NamedTuple):
    """Where a field stands, and what the fields around it ask of it."""

    context: Any
    path: str = ""
    before: tuple[Any, ...] = ()
    """The fields written before this one, as nested `(earlier, field, value, context)`."""
    room: int = 1 << 20
    encoding: str = ""
    banned: bytes = b""
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def after(self, field: Any, value: Any) -> Site:
        return self._replace(before=(self.before, field, value, self.context))

    def inside(self, field: Any) -> Site:
        context = Fields(fields.enter(self.context, None, vars(field).get("_subcons")))
        dict.update(context, _root=dict.get(self.context, "_root", context))
        return Site(context, self.path, self.before, self.room)


Rule = Callable[["Generation", Any, Site], Any]
_RULES: dict[type, Rule] = {}


def _rule(*classes: type) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(classes, function))
        return function

    return register


def generate(draw: Drawing, schema: Any, overrides: Mapping[str, Any], params: dict[str, Any]) -> Any:
    for path in overrides:
        if unknown := set(path.replace("[]", "").split(".")) - _names(schema):
            raise Error(f"cannot override {path!r}: the schema has no field {min(unknown)!r}")
    return settled(Generation(draw, schema, overrides).named(schema, Site(top_context(params, parsing=True)), ""))


@lru_cache(maxsize=64)
def _names(schema: Any) -> set[str]:
    return {"", *(field.name for field in walk.descendants(schema))}


class Generation(Solver):
    def __init__(self, draw: Drawing, schema: Any, overrides: Mapping[str, Any]) -> None:
        super().__init__(draw)
        self.overrides = overrides
        self.constants = constants(schema)
        self.unused_offset = 0
        """Where the next `Pointer` may put its data."""

    def value(self, field: Any, site: Site) -> Any:
        return (walk.rule_for(_RULES, field) or _by_trial)(self, field, site)

    def named(self, field: Any, site: Site, path: str) -> Any:
        """The value of a member or an item, which the caller may have overridden."""
        if path not in self.overrides:
            return self.value(field, site._replace(path=path.removesuffix("[]")))
        override = self.overrides[path]
        return override(site.context) if callable(override) else override

    def integer(self, low: int, high: int, site: Site, among: Sequence[int] | None = None) -> Pending:
        low, high = int(max(low, site.bounds[0])), int(min(high, site.bounds[1]))

        def candidates(hints: Iterable[int]) -> list[int]:
            mentioned = [n + step for n in self.constants if isinstance(n, int) for step in (0, 1, -1)]
            bits = [n for place in range(high.bit_length()) for n in (1 << place, (2 << place) - 1)]
            start = max(low, 0)
            pool = [*range(start, start + (256 if high < 256 else 65)), *hints, *mentioned, *bits, -1, low, high]
            return [n for n in dict.fromkeys(among or pool) if low <= n <= high]

        return Pending(self, candidates, lambda: self.draw.choice(among) if among else self.draw.integer(low, high))

    def octets(self, site: Site, size: int | None) -> Pending:
        """Bytes, or text if the site has an encoding: `size` of them, or as many as there is room for."""

        def encoded(text: str) -> bytes:
            return text.encode(site.encoding, "ignore")

        @cache
        def free() -> bytes:
            room = site.room if size is None else size
            if not site.encoding:
                raw = self.draw.binary(self.draw.count(min(room, 16)) if size is None else size)
                return bytes(b if b not in site.banned else min(set(range(1, 256)) - set(site.banned)) for b in raw)
            text = self.draw.text().replace(site.banned.decode(site.encoding, "ignore"), "")
            while text and len(encoded(text)) > room:
                text = text[:-1]
            while size and len(encoded(text)) < size:
                text += "a"
            return encoded(text)

        def candidates(hints: Iterable[int]) -> list[bytes]:
            kind = str if site.encoding else bytes
            mentioned = [encoded(c) if isinstance(c, str) else c for c in self.constants if isinstance(c, kind)]
            fitting = [raw for raw in mentioned if (len(raw) <= site.room if size is None else len(raw) == size)]
            return [free(), bytes(size or 0), *fitting]

        return Pending(self, candidates, free)

    def size(self, expression: Any, site: Site, few: int = 9) -> Any:
        """The value of a count or size, with the fields that it reads chosen to keep it small."""
        if not callable(expression):
            return expression
        for most in _SIZE_LIMITS:

            def fits(most: int = most) -> bool:
                return not isinstance(size := expression(site.context), int) or 0 <= size <= most

            if self.satisfy(fits, 1 if self.draw.exhausted else few):
                return expression(site.context)
        raise Unsatisfied(site.path, "its size is negative, huge or cannot be worked out")

    def branch(self, options: list[tuple[Callable[[], Any], Any]], site: Site) -> Any:
        """One of the constructs whose test can be made to hold."""
        options = [option for option in options if walk.unnamed(option[1]) is not construct.Error]
        first = self.draw.pick(len(options))
        options = options[first:] + options[:first]
        if self.draw.exhausted:
            options.sort(key=lambda option: _recurses(option[1]))
        for test, subcon in options:
            if self.satisfy(test):
                return subcon
        raise Unsatisfied(site.path, "none of its branches can be selected")

    def built(self, field: Any, value: Any, context: Any) -> bytes:
        stream = io.BytesIO()
        self.freely(lambda: field._build(settled(value), stream, context, ""))
        return stream.getvalue()

    def members(self, field: Any, site: Site) -> list[tuple[Any, Any]]:
        site, members = site.inside(field), []
        for subcon in field.subcons:
            try:
                if name := walk.member_name(field, subcon):
                    value = self.named(subcon, site, f"{site.path}.{name}".removeprefix("."))
                else:
                    value = self.value(subcon, site)
            except construct.StopFieldError:
                break
            if subcon.name:
                site.context[subcon.name] = value
            members.append((subcon.name, value))
            site = site.after(subcon, value)
        return members

    def item(self, field: Any, site: Site, items: Items) -> Site:
        """Add an item to a list. Returns the site of the next."""
        site.context["_index"] = len(items)
        items.append(value := self.named(field, site, f"{site.path}[]"))
        return site.after(field, value)

    def items(self, field: Any, site: Site, count: int, exactly: bool = True) -> Items:
        items, sites = Items(), [site]

        def add() -> None:
            sites.append(self.item(field, sites[-1], items))

        if exactly:
            for _ in range(count):
                add()
        else:
            self.draw.listed(add, count)
        return items

    def retried(self, site: Site, attempt: Callable[[int], Any]) -> Any:
        """For what cannot be solved, only checked: the first of a few attempts that raises nothing."""
        for number in range(_TRIES):
            try:
                return attempt(number)
            except Unsatisfied:
                raise
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".replace("\n", " ")
        raise Unsatisfied(site.path, cause[:200])


@lru_cache(maxsize=1024)
def _recurses(field: Any) -> bool:
    return any("subconfunc" in vars(inner) for inner in walk.descendants(field))


def _at(expression: Any, site: Site) -> Any:
    return expression(site.context) if callable(expression) else expression


def _by_trial(g: Generation, field: Any, site: Site) -> Any:
    """A class that parses or builds its own way. It may take what its base class does, or parse drawn bytes."""
    inherited = next((_RULES[cls] for cls in type(field).__mro__ if cls in _RULES), None)

    def attempt(number: int) -> Any:
        if number % 3 == 0 and inherited:
            value = inherited(g, field, site)
        elif number % 3 == 1:
            value = g.draw.choice([None, 0, 1, b"", "", "a", [], {}])
        else:
            raw = bytes(byte >> number // 3 for byte in g.draw.binary(64))
            value = field._parsereport(io.BytesIO(raw), site.context, "")
        field._parsereport(io.BytesIO(g.built(field, value, site.context)), site.context, "")
        return value

    return g.retried(site, attempt)


# Leaves


def _range(bits: int, signed: bool) -> tuple[int, int]:
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)


@_rule(construct.FormatField)
def _number(g: Generation, field: Any, site: Site) -> Any:
    code = field.fmtstr[1]
    if code == "?":
        return _flag(g, field, site)
    if code not in "efd":
        return g.integer(*_range(8 * field.length, code.islower()), site)

    def free() -> Any:
        value = g.draw.real()
        if g.draw.boolean() or (code == "e" and 65504 < abs(value) < math.inf):
            return struct.unpack(field.fmtstr, g.draw.binary(field.length))[0]
        return struct.unpack(field.fmtstr, struct.pack(field.fmtstr, value))[0]

    return Pending(g, lambda hints: [0.0, 1.0, -1.0, 0.5, 2.0, 100.0], free)


@_rule(construct.BytesInteger, construct.BitsInteger)
def _wide_integer(g: Generation, field: Any, site: Site) -> Any:
    if not g.satisfy(lambda: _at(field.length, site) > 0, 8):
        raise Unsatisfied(site.path, "its width is not positive")
    bits = g.size(field.length, site) * (8 if isinstance(field, construct.BytesInteger) else 1)
    return g.integer(*_range(bits, field.signed), site)


@_rule(type(construct.VarInt), type(construct.ZigZag))
def _varint(g: Generation, field: Any, site: Site) -> Any:
    return g.integer(*_range(64, field is construct.ZigZag), site)


@_rule(type(construct.Flag))
def _flag(g: Generation, field: Any, site: Site) -> Any:
    return Pending(g, lambda hints: [False, True], g.draw.boolean)


@_rule(construct.Bytes)
def _bytes(g: Generation, field: Any, site: Site) -> Any:
    return g.octets(site, g.size(field.length, site))


@_rule(type(construct.GreedyBytes))
def _greedy_bytes(g: Generation, field: Any, site: Site) -> Any:
    return g.octets(site, None)


@_rule(fields.Field)
def _field(g: Generation, field: Any, site: Site) -> Any:
    if type(field).draw is fields.Token.draw:
        return Pending(g, lambda hints: list(field.examples), lambda: field.draw(g.draw))
    return field.draw(g.draw, *[g.size(arg, site) for arg in field.args])


@_rule(type(construct.Pickled), type(construct.Numpy))
def _serialised(g: Generation, field: Any, site: Site) -> Any:
    return g.draw.array("int32", g.draw.shape()) if field is construct.Numpy else g.draw.text()


# Fields without a value of their own


@_rule(type(construct.Pass), type(construct.Terminated), construct.Checksum, construct.RestreamData)
def _nothing(g: Generation, field: Any, site: Site) -> Any:
    return None


@_rule(construct.Const)
def _const(g: Generation, field: Any, site: Site) -> Any:
    return field.value


@_rule(construct.Computed)
def _computed(g: Generation, field: Any, site: Site) -> Any:
    return Lazy(lambda: _at(field.func, site)) if g.satisfy(lambda: [_at(field.func, site)]) else None


@_rule(construct.Rebuild)
def _rebuild(g: Generation, field: Any, site: Site) -> Any:
    if g.possible(lambda: [_at(field.func, site)]):
        return Lazy(lambda: _at(field.func, site))
    return g.value(field.subcon, site)  # it follows from later fields, which will be drawn to agree with it


@_rule(type(construct.Index))
def _index(g: Generation, field: Any, site: Site) -> Any:
    return site.context.get("_index")


@_rule(type(construct.Tell))
def _tell(g: Generation, field: Any, site: Site) -> Any:
    @cache
    def position() -> int:
        written, before = [], site.before
        while before:
            before, *entry = before
            written.append(entry)
        stream = io.BytesIO()
        for earlier, value, context in reversed(written):
            earlier._build(settled(value), stream, context, "")
        return stream.tell()

    return Lazy(lambda: g.freely(position))


@_rule(construct.Check, fields.Require)
def _check(g: Generation, field: Any, site: Site) -> Any:
    if not g.satisfy(lambda: _at(field.func, site)):
        raise Unsatisfied(site.path, "no values were found that pass its check")


@_rule(construct.StopIf)
def _stop_if(g: Generation, field: Any, site: Site) -> Any:
    if _either(g, field.condfunc, True, False, site):
        raise construct.StopFieldError


@_rule(type(construct.Error))
def _error(g: Generation, field: Any, site: Site) -> Any:
    raise Unsatisfied(site.path, "it is always an error")


# Wrappers


@_rule(
    *(construct.Subconstruct, construct.Renamed, construct.Default, construct.Peek, construct.Lazy, construct.Tunnel),
    *(construct.Transformed, construct.Restreamed, construct.ProcessXor, construct.ProcessRotateLeft),
    *(construct.OffsettedEnd, construct.Rebuffered),
)
def _transparent(g: Generation, field: Any, site: Site) -> Any:
    return g.value(field.subcon, site)


@_rule(fields.Bounded)
def _bounded(g: Generation, field: Any, site: Site) -> Any:
    return g.value(
        field.subcon, site._replace(bounds=(max(field.low, site.bounds[0]), min(field.high, site.bounds[1])))
    )


@_rule(fields.Marked)
def _marked(g: Generation, field: Any, site: Site) -> Any:
    small = field.mark in ("count", "length", "dimension", "offset")
    return g.value(field.subcon, site._replace(bounds=(0, 5)) if small else site)


@_rule(construct.NullTerminated, construct.NullStripped)
def _delimited(g: Generation, field: Any, site: Site) -> Any:
    return g.value(field.subcon, site._replace(banned=vars(field).get("term") or field.pad))


@_rule(construct.Prefixed)
def _prefixed(g: Generation, field: Any, site: Site) -> Any:
    return g.value(field.subcon, site.after(field.lengthfield, 0))


@_rule(construct.Aligned)
def _aligned(g: Generation, field: Any, site: Site) -> Any:
    g.satisfy(lambda: 2 <= _at(field.modulus, site) <= 4096, 8)
    return g.value(field.subcon, site)


@_rule(construct.FixedSized, construct.Padded)
def _sized(g: Generation, field: Any, site: Site) -> Any:
    inner = field.subcon.subcon if type(field.subcon) is construct.NullStripped else field.subcon
    if inner is construct.GreedyBytes or inner is construct.Pass:
        size = g.size(field.length, site)
        return (
            g.octets(site, size)
            if field.subcon is construct.GreedyBytes
            else g.value(field.subcon, site._replace(room=size))
        )

    def holds(least: int, most: int) -> Any:
        return least <= _at(field.length, site) <= most

    def attempt(number: int) -> Any:  # the content first, then a size to suit it
        value = g.value(field.subcon, site._replace(room=16 >> number // 4))
        size = len(g.built(field.subcon, value, site.context))
        hints = [*range(size, size + 65), size // 2, size // 4, size // 8, size * 8]
        for most in (size, _SIZE_LIMITS[-1]):
            if g.satisfy(partial(holds, size, most), 1, hints):
                return value
        raise ValueError(f"{size} bytes do not fit")

    return g.retried(site, attempt)


@_rule(construct.Pointer, construct.Seek)
def _elsewhere(g: Generation, field: Any, site: Site) -> Any:
    offset, start = vars(field).get("offset", vars(field).get("at")), g.unused_offset
    start = start or g.draw.choice([192, 1024, 8192])  # beyond the fields that follow, with luck
    hints = [start >> shift for shift in range(6)]
    if vars(field).get("whence") or not g.satisfy(lambda: start <= _at(offset, site) <= 16 * start, 1, hints):
        g.satisfy(lambda: abs(_at(offset, site)) <= _SIZE_LIMITS[-1], 8)
    if abs(_at(offset, site)) > 16 * _SIZE_LIMITS[-1]:
        raise Unsatisfied(site.path, "its offset is huge")
    g.unused_offset = max(start, _at(offset, site)) + 64
    value = g.value(vars(field).get("subcon", construct.Pass), site)
    if isinstance(field, construct.Pointer):
        g.unused_offset += len(g.built(field.subcon, value, site.context)) // 64 * 64
    return value


@_rule(construct.RawCopy)
def _raw_copy(g: Generation, field: Any, site: Site) -> Any:
    value = g.value(field.subcon, site)
    data = Lazy(cache(lambda: g.built(field.subcon, value, site.context)))
    return Fields(value=value, data=data, length=Lazy(lambda: len(force(data))))


@_rule(construct.LazyBound, fields.Recursive)
def _recursive(g: Generation, field: Any, site: Site) -> Any:
    if g.draw.depth > _MOST_DEPTH:
        raise Unsatisfied(site.path, "its recursion does not end")
    g.draw.depth += 1
    try:
        return g.value(field.subconfunc(), site)
    finally:
        g.draw.depth -= 1


@_rule(fields.Trailing)
def _trailing(g: Generation, field: Any, site: Site) -> Any:
    return g.value(field.subcon, site) if g.draw.boolean() else None


@_rule(construct.Adapter, fields.Mapped)
def _adapter(g: Generation, field: Any, site: Site) -> Any:
    if isinstance(field, fields.Mapped) and field.draw:
        return field.draw(g.draw)
    if isinstance(field, construct.Mapping):
        return Pending(g, lambda hints: list(field.encmapping), lambda: g.draw.choice(list(field.encmapping)))
    if isinstance(field, construct.Enum) and field.decmapping:
        codes = list(field.decmapping)
        unknown = [n for n in range(len(codes) + 1) if n not in codes and n.bit_length() <= max(codes).bit_length()]
        code = g.integer(min(codes), 1 << 64, site, codes + unknown[: g.draw.unusual])
        return Lazy(lambda: field._decode(force(code), site.context, ""))
    if isinstance(field, construct.StringEncoded):
        site = site._replace(encoding=field.encoding)
    return g.retried(site, lambda number: _decoded(g, field, g.value(field.subcon, site), site))


def _decoded(g: Generation, field: Any, raw: Any, site: Site) -> Any:
    def decode(raw: Any) -> Any:
        return field.decode(raw) if isinstance(field, fields.Mapped) else field._decode(raw, site.context, "")

    if isinstance(field, construct.StringEncoded | construct.FlagsEnum | construct.Hex | construct.HexDump):
        return Lazy(lambda: decode(force(raw)))
    if not isinstance(raw, Lazy):
        raw = settled(raw)
        return decode(construct.Container(raw, _io=None) if isinstance(raw, construct.Container) else raw)
    if isinstance(raw, Pending) and raw.narrowed is None and not isinstance(field, construct.Validator):
        raw.narrowed = [*raw.candidates(()), *(g.value(field.subcon, site).get() for _ in range(2))]
    if not g.satisfy(lambda: [decode(force(raw))]):
        decode(force(raw))
    return Lazy(lambda: decode(force(raw)))


# Structures


@_rule(construct.Struct, construct.LazyStruct)
def _struct(g: Generation, field: Any, site: Site) -> Any:
    return Fields((name, value) for name, value in g.members(field, site) if name)


@_rule(construct.Sequence)
def _sequence(g: Generation, field: Any, site: Site) -> Any:
    return Items(value for _, value in g.members(field, site))


@_rule(construct.FocusedSeq)
def _focused(g: Generation, field: Any, site: Site) -> Any:
    return dict(g.members(field, site))[_at(field.parsebuildfrom, site)]


@_rule(construct.Union)
def _union(g: Generation, field: Any, site: Site) -> Any:
    first = field.subcons[0]  # the one that builds; the others are readings of its bytes
    raw = g.built(first, g.value(first, site.inside(field)), site.inside(field).context)
    return g.retried(site, lambda number: field._parsereport(io.BytesIO(raw + bytes(64 * number)), site.context, ""))


def _either(g: Generation, condition: Any, then: Any, otherwise: Any, site: Site) -> Any:
    return g.branch([(lambda: not _at(condition, site), otherwise), (lambda: _at(condition, site), then)], site)


@_rule(construct.IfThenElse)
def _if(g: Generation, field: Any, site: Site) -> Any:
    return g.value(_either(g, field.condfunc, field.thensubcon, field.elsesubcon, site), site)


@_rule(construct.Switch)
def _switch(g: Generation, field: Any, site: Site) -> Any:
    def selects(subcon: Any) -> Callable[[], bool]:
        return lambda: field.cases.get(_at(field.keyfunc, site), field.default) is subcon

    subcons = {id(subcon): subcon for subcon in (*field.cases.values(), field.default)}
    return g.value(g.branch([(selects(subcon), subcon) for subcon in subcons.values()], site), site)


@_rule(construct.Select)
def _select(g: Generation, field: Any, site: Site) -> Any:
    return g.value(g.branch([(lambda: True, subcon) for subcon in field.subcons], site), site)


# Lists


@_rule(construct.Array, construct.LazyArray)
def _array(g: Generation, field: Any, site: Site) -> Any:
    return g.items(field.subcon, site, g.size(field.count, site, few=5))


@_rule(fields.Counted)
def _counted(g: Generation, field: Any, site: Site) -> Any:
    return g.items(field.subcon, site.after(field.countfield, 0), min(4, field.limit), exactly=False)


@_rule(construct.GreedyRange, fields.Repeat)
def _greedy_range(g: Generation, field: Any, site: Site) -> Any:
    return g.items(field.subcon, site, min(4, site.room), exactly=False)


@_rule(construct.RepeatUntil)
def _repeat_until(g: Generation, field: Any, site: Site) -> Any:
    items, wanted = Items(), g.draw.count(3)

    def is_last() -> Any:
        return field.predicate(items[-1], items, site.context) if callable(field.predicate) else field.predicate

    for _ in range(20 * _TRIES):
        following = g.item(field.subcon, site, items)
        if len(items) > wanted or not g.satisfy(lambda: not is_last()):
            if g.satisfy(is_last):
                return items
            if len(items) > wanted + _TRIES:  # this one cannot end the list, which is long enough
                items.pop()
                continue
        site = following
    raise Unsatisfied(site.path, "no item was found that ends the list")


@_rule(fields.Each)
def _each(g: Generation, field: Any, site: Site) -> Any:
    elements, items, site = field.elements(site.context), Items(), site.inside(field)
    for element in elements:
        site.context["item"] = element
        site = g.item(field.subcon, site, items)
    return items
