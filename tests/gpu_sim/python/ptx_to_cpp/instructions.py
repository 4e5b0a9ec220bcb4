r"""The C++ for each PTX instruction, in terms of the headers in kernel/.

A rule is a pattern that must match the whole opcode, so an unknown modifier is never ignored, and a template.
In the template, `\1` is a group of the pattern, `{0}` an operand, and `{opcode}` a number for the opcode.
"""

import functools
import re
import zlib
from collections.abc import Iterator

from ptx_to_cpp.parser import TranslationError, size_of

_INT = r"([bus](?:8|16|32|64))"
_ANY = r"([bus](?:8|16|32|64)|f32|f64|pred)"
_WORD = r"([us]32)"
_SPACE = r"(?:\.(global|shared|local|const|param))?"
# Only one thread runs at a time, so orderings, scopes and cache hints change nothing.
_HINTS = (
    r"(?:\.(?:volatile|weak|relaxed|acquire|release|acq_rel|cta|gpu|sys|nc|ca|cg|cs|lu|cv|wb|wt|L[12]::\w+))*"
)
_BARRIER = r"(?:bar|barrier)(?:\.cta)?"

_OPERATORS = {"add": "+", "sub": "-", r"mul\.lo": "*", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {
    "eq": "==",
    "ne": "!=",
    "(?:lt|lo)": "<",
    "(?:le|ls)": "<=",
    "(?:gt|hi)": ">",
    "(?:ge|hs)": ">=",
}
# What atom, red and redux make of the value `old` and the operand `b`.
_COMBINATIONS = {
    "add": "u64(old) + u64(b)",
    "and": "old & b",
    "or": "old | b",
    "xor": "old ^ b",
    "min": "min(old, b)",
    "max": "max(old, b)",
    "inc": "old >= b ? 0 : old + 1",
    "dec": "old == 0 || old > b ? b : old - 1",
    "exch": "b",
    "cas": "old == b ? c : old",
}


def _arithmetic() -> Iterator[tuple[str, str]]:
    for name, operator in _OPERATORS.items():
        yield rf"{name}\.{_INT}", rf"{{0}} = \1(u64({{1}}) {operator} u64({{2}}));"
    for name, sign in (("add", 1), ("sub", -1)):
        yield rf"{name}\.sat\.s32", f"{{0}} = saturate<s32>(s32({{1}}) + {sign} * s64(s32({{2}})));"
        for suffix, carries in (
            (r"\.cc", "false, &thread.carry"),
            ("c", "thread.carry, nullptr"),
            (r"c\.cc", "thread.carry, &thread.carry"),
        ):
            yield rf"{name}{suffix}\.{_INT}", rf"{{0}} = add_with_carry<\1>({{1}}, {{2}}, {sign}, {carries});"
    yield rf"mul\.(hi|wide)\.{_INT}", r"{0} = mul_\1<\2>({1}, {2});"
    yield rf"mad\.lo\.{_INT}", r"{0} = \1(u64({1}) * u64({2}) + u64({3}));"
    yield rf"mad\.(hi|wide)\.{_INT}", r"{0} = u64(mul_\1<\2>({1}, {2})) + u64({3});"
    for half, shift in (("lo", 0), ("hi", 16)):
        yield rf"mul24\.{half}\.{_WORD}", rf"{{0}} = mul24<\1>({{1}}, {{2}}) >> {shift};"
        yield rf"mad24\.{half}\.{_WORD}", rf"{{0}} = (mul24<\1>({{1}}, {{2}}) >> {shift}) + {{3}};"
    yield rf"(div|rem|min|max|shl|shr)\.{_INT}", r"{0} = ptx::\1<\2>({1}, {2});"
    yield rf"(abs|popc|clz|brev|bfind)\.{_INT}", r"{0} = ptx::\1<\2>({1});"
    yield rf"neg\.{_INT}", r"{0} = \1(-u64({1}));"
    yield rf"dp4a\.{_WORD}\.{_WORD}", r"{0} = dp4a<\1, \2>({1}, {2}, {3});"
    yield rf"dp2a\.(lo|hi)\.{_WORD}\.{_WORD}", r"{0} = dp2a_\1<\2, \3>({1}, {2}, {3});"
    yield rf"(sad|bfe)\.{_INT}", r"{0} = \1<\2>({1}, {2}, {3});"


def _bits() -> Iterator[tuple[str, str]]:
    yield rf"not\.{_INT}", r"{0} = \1(~{1});"
    yield rf"cnot\.{_INT}", r"{0} = \1({1}) == 0;"
    yield rf"bfind\.shiftamt\.{_INT}", r"{0} = bfind_shiftamt<\1>({1});"
    yield rf"bfi\.{_INT}", r"{0} = bfi<\1>({1}, {2}, {3}, {4});"
    yield r"shf\.([lr])\.(wrap|clamp)\.b32", r"{0} = shf_\1({1}, {2}, count_\2({3}));"
    yield r"prmt\.b32", "{0} = prmt({1}, {2}, {3});"
    yield r"lop3\.b32", "{0} = lop3({1}, {2}, {3}, {4});"


def _predicates() -> Iterator[tuple[str, str]]:
    logic = {name: _OPERATORS[name] for name in ("and", "or", "xor")}
    for name, operator in logic.items():
        yield rf"{name}\.pred", f"{{0}} = pred({{1}}) {operator} pred({{2}});"
    yield r"not\.pred", "{0} = !{1};"
    yield rf"selp\.{_ANY}", r"{0} = {3} ? \1({1}) : \1({2});"
    yield rf"slct\.{_ANY}\.s32", r"{0} = s32({3}) >= 0 ? \1({1}) : \1({2});"
    for name, comparison in _COMPARISONS.items():
        single = rf"(\1({{1}}) {comparison} \1({{2}}))"
        paired = rf"const bool holds = \1({{2}}) {comparison} \1({{3}});"
        yield rf"set\.{name}\.[us]32\.{_INT}", f"{{0}} = -u32{single};"
        yield rf"setp\.{name}\.{_INT}", f"{{0}} = {single};"
        yield rf"setp\.{name}\.{_INT}", f"{paired} {{0}} = holds; {{1}} = !holds;"
        for combination, operator in logic.items():
            pattern = rf"setp\.{name}\.{combination}\.{_INT}"
            yield pattern, f"{{0}} = {single} {operator} {{3}};"
            both = f"{{0}} = holds {operator} other; {{1}} = !holds {operator} other;"
            yield pattern, f"{paired} const bool other = {{4}}; {both}"


def _moves() -> Iterator[tuple[str, str]]:
    yield rf"mov\.{_ANY}", r"{0} = \1({1});"
    yield rf"cvt\.{_INT}\.{_INT}", r"{0} = \1(\2({1}));"
    yield rf"cvt\.sat\.{_INT}\.{_INT}", r"{0} = saturate<\1>(\2({1}));"
    yield rf"cvt\.rn\.f32\.{_INT}", r"{0} = std::bit_cast<f32>(float(\1({1})));"
    yield rf"cvt\.rn\.f64\.{_INT}", r"{0} = std::bit_cast<f64>(double(\1({1})));"
    yield r"cvta\.(global|shared|local|const)\.u64", r"{0} = {1} + window_\1;"
    yield r"cvta\.to\.(global|shared|local|const)\.u64", r"{0} = {1} - window_\1;"
    yield r"prefetch(?:\.global|\.local)?\.L[12]", "(void){0};"


def _control() -> Iterator[tuple[str, str]]:
    yield r"bra(?:\.uni)?", "goto {0};"
    yield r"ret(?:\.uni)?", "return;"
    yield r"trap", 'fault("trap", 0);'
    yield r"membar\.(?:cta|gl|sys)|fence(?:\.sc|\.acq_rel)?\.(?:cta|gpu|sys)", ";"
    yield rf"{_BARRIER}\.sync(?:\.aligned)?", "meet_block({0}, false);"
    yield rf"{_BARRIER}\.red\.popc(?:\.aligned)?\.u32", "{0} = meet_block({1}, {2});"
    yield rf"{_BARRIER}\.red\.or(?:\.aligned)?\.pred", "{0} = meet_block({1}, {2}) != 0;"
    yield rf"{_BARRIER}\.red\.and(?:\.aligned)?\.pred", "{0} = meet_block({1}, !{2}) == 0;"


def _collectives() -> Iterator[tuple[str, str]]:
    yield r"bar\.warp\.sync", "meet_warp({opcode}, {0}, 0);"
    # Lanes are never promised to run together, and here they never do.
    yield r"activemask\.b32", "{0} = 1u << thread.lane;"
    yield r"vote\.sync\.(ballot|any|all|uni)\.(?:b32|pred)", r"{0} = vote_\1({opcode}, {1}, {2});"
    yield r"match\.any\.sync\.(b32|b64)", r"{0} = match_any({opcode}, \1({1}), {2});"
    shuffle = r"shfl\.sync\.(up|down|bfly|idx)\.b32"
    yield shuffle, r"{0} = shfl<shfl_\1>(thread, {opcode}, {1}, {2}, {3}, {4}).value;"
    both = "{0} = got.value; {1} = got.in_range;"
    yield shuffle, r"const Shuffled got = shfl<shfl_\1>(thread, {opcode}, {2}, {3}, {4}, {5}); " + both
    for name in ("add", "min", "max", "and", "or", "xor"):
        combine = r"[](\1 old, \1 b) {{ return " + _COMBINATIONS[name] + "; }}"
        yield rf"redux\.sync\.{name}\.{_INT}", rf"{{0}} = redux<\1>({{opcode}}, {{1}}, {{2}}, {combine});"


_RULES = [*_arithmetic(), *_bits(), *_predicates(), *_moves(), *_control(), *_collectives()]
_LOAD_OR_STORE = re.compile(rf"(ldu?|st){_HINTS}{_SPACE}{_HINTS}(?:\.v[24])?\.{_ANY}")
_ATOMIC = re.compile(rf"(atom|red){_HINTS}{_SPACE}{_HINTS}\.({'|'.join(_COMBINATIONS)}){_HINTS}\.{_INT}")


def statement(opcode: str, operands: list[str], packs: bool) -> str:
    """`operands` are C++ expressions. `packs` says that the last of them came in braces."""
    if match := _LOAD_OR_STORE.fullmatch(opcode):
        return _load_or_store(match[1] == "st", match[2], match[3], operands)
    if match := _ATOMIC.fullmatch(opcode):
        result = operands.pop(0) if match[1] == "atom" else None
        return _atomic(result, match[2], match[3], match[4], operands)
    if (match := re.fullmatch(r"mov\.b(16|32|64)", opcode)) and len(operands) > 2:
        return _vector_move(int(match[1]) // (len(operands) - 1), operands, packs)
    return _template(opcode, len(operands)).format(*operands, opcode=f"{zlib.crc32(opcode.encode())}u")


@functools.cache
def _template(opcode: str, operand_count: int) -> str:
    for pattern, template in _RULES:
        match = re.fullmatch(pattern, opcode)
        if match and len(set(re.findall(r"\{\d\}", template))) == operand_count:
            return match.expand(template)
    raise TranslationError("unknown instruction; add a rule to ptx_to_cpp/instructions.py")


def _pointer(space: str | None, ptx_type: str, count: int, address: str, stores: bool) -> str:
    if space != "param":
        access = "kStore" if stores else "kLoad"
        address = f"{space or 'generic'}_at(thread, {address}, {count * size_of(ptx_type)}, {access})"
    return f"auto* at = reinterpret_cast<{ptx_type}*>({address});"


def _load_or_store(stores: bool, space: str | None, ptx_type: str, operands: list[str]) -> str:
    address = operands.pop(0 if stores else -1)
    moves = [f"at[{i}] = {value};" if stores else f"{value} = at[{i}];" for i, value in enumerate(operands)]
    return " ".join([_pointer(space, ptx_type, len(operands), address, stores), *moves])


def _atomic(result: str | None, space: str | None, operation: str, ptx_type: str, operands: list[str]) -> str:
    address, *values = operands
    inputs = ", ".join(f"{name} = {value}" for name, value in zip("bc", values, strict=False))
    pointer = _pointer(space, ptx_type, 1, address, stores=True)
    update = f"{pointer} const {ptx_type} old = *at, {inputs}; *at = {_COMBINATIONS[operation]};"
    return f"{update} {result} = old;" if result else update


def _vector_move(bits: int, operands: list[str], packs: bool) -> str:
    if packs:
        whole, *parts = operands
        return (
            f"{whole} = {' | '.join(f'u64(u{bits}({part})) << {i * bits}' for i, part in enumerate(parts))};"
        )
    *parts, whole = operands
    return " ".join(f"{part} = u{bits}({whole} >> {i * bits});" for i, part in enumerate(parts))
