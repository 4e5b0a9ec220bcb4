"""Writes a parsed module as C++: lays out its variables, names its operands and counts its instructions."""

import re
from collections import ChainMap
from collections.abc import Iterator

from ptx_to_cpp.instructions import statement
from ptx_to_cpp.parser import (
    Brace,
    Function,
    Instruction,
    Label,
    Registers,
    Statement,
    TranslationError,
    Variable,
    parse,
    size_of,
)

_EXTENTS = {"tid": "index", "ntid": "block_size", "ctaid": "block_index", "nctaid": "grid_size"}
_BUILT_IN = {
    **{f"%{name}.{axis}": f"thread.{field}.{axis}" for name, field in _EXTENTS.items() for axis in "xyz"},
    "%laneid": "thread.lane",
    "%warpid": "thread.warp",
    "%lanemask_eq": "(1u << thread.lane)",
    "%lanemask_lt": "((1u << thread.lane) - 1)",
    "%lanemask_le": "((2u << thread.lane) - 1)",
    "%lanemask_gt": "(~1u << thread.lane)",
    "%lanemask_ge": "(~0u << thread.lane)",
    "WARP_SZ": "kWarpSize",
    "_": "discarded",
}
_SIGNATURE = "void {}(Thread& thread, std::byte* const* parameters)"
# After these, the next instruction may run later or not at all.
_ENDS_A_RUN = re.compile(r"bra|ret|call|bar|shfl|vote|match|redux")

_FILE = """\
// Made by ptx_to_cpp.
#include "kernel/accesses.h"
#include "kernel/collectives.h"
#include "kernel/module.h"

namespace gpu_sim::ptx {{
namespace {{

alignas(16) const uint8_t kConstants[] = {{{constants}}};
{code}
const Kernel kKernels[] = {{{kernels}}};
const char kText[] = R"ptx({ptx})ptx";
const Module kModule{{{{kText, sizeof kText - 1}}, kKernels}};
const bool kRegistered = register_module(kModule);

}}
}}
"""


def translate(ptx: str) -> str:
    """Returns a C++ file that registers the module with the simulator as it is loaded."""
    module = parse(ptx)
    names = ChainMap(_BUILT_IN | {function.name: _identifier(function.name) for function in module.functions})
    constants = _lay_out_constants(module.variables, names)
    # What more than one kernel could reach has the same address in all of them.
    common = [*module.variables, *(s for f in module.functions if not f.is_kernel for s in f.body)]
    common_bytes = _lay_out_shared(common, 0, names)

    code = [_SIGNATURE.format(names[function.name]) + ";" for function in module.functions]
    kernels = []
    for function in module.functions:
        scope = names.new_child()
        if function.is_kernel:
            shared_bytes = _lay_out_shared(function.body, common_bytes, scope)
            name, sizes = names[function.name], [parameter.bytes for parameter in function.parameters]
            code.append(f"const uint32_t sizes_of_{name}[] = {{{', '.join(map(str, [*sizes, 0]))}}};")
            kernels.append(
                f'{{"{function.name}", {name}, {{sizes_of_{name}, {len(sizes)}}}, {shared_bytes}, '
                f"{function.most_threads}, {function.fewest_blocks}, {{kConstants, {len(constants)}}}}}"
            )
        code += _function(function, scope)
    # C++ has no empty arrays, hence the extra zeros.
    values = ", ".join(map(str, [*constants, 0]))
    return _FILE.format(constants=values, code="\n".join(code), kernels=",\n".join(kernels), ptx=ptx)


def _identifier(name: str) -> str:
    return name.replace("%", "r_") if name.startswith("%") else "v_" + name.replace("$", "_")


def _lay_out_constants(variables: list[Variable], names: ChainMap[str, str]) -> bytearray:
    constants = bytearray()
    for variable in variables:
        if variable.space in ("const", "global"):
            constants += bytes(-len(constants) % variable.alignment)
            names[variable.name] = f"(kConstantWindow + {len(constants)})"
            size = size_of(variable.type)
            initial = b"".join((value % 256**size).to_bytes(size, "little") for value in variable.initial)
            constants += initial.ljust(variable.bytes, b"\0")
    return constants


def _lay_out_shared(statements: list[Statement], offset: int, names: ChainMap[str, str]) -> int:
    for variable in statements:
        if isinstance(variable, Variable) and variable.space == "shared":
            offset += -offset % variable.alignment
            names[variable.name] = f"(kFirstSharedAddress + {offset})"
            offset += variable.bytes
    return offset


def _function(function: Function, names: ChainMap[str, str]) -> Iterator[str]:
    yield _SIGNATURE.format(names[function.name]) + " {"
    yield "u64 discarded;"
    names.update({label.name: _identifier(label.name) for label in function.body if isinstance(label, Label)})
    names.update({parameter.name: f"parameters[{i}]" for i, parameter in enumerate(function.parameters)})
    uncounted = 0
    for item in function.body:
        # A call is left out of the count, since its cost is in the moves around it.
        uncounted += isinstance(item, Instruction) and not item.opcode.startswith("call")
        ends_run = isinstance(item, Label) or (
            isinstance(item, Instruction) and _ENDS_A_RUN.match(item.opcode)
        )
        if ends_run and uncounted:
            yield f"thread.instructions += {uncounted};"
            uncounted = 0
        match item:
            case Brace(text):
                names = names.new_child() if text == "{" else names.parents
                yield text
            case Label(name):
                yield f"{names[name]}:;"
            case Registers(ptx_type, registers):
                names.update({register: _identifier(register) for register in registers})
                yield f"{ptx_type.replace('s', 'u')} {', '.join(map(_identifier, registers))};"
            case Variable():
                yield _declaration(item, names)
            case Instruction():
                try:
                    yield _instruction(item, function, names)
                except TranslationError as error:
                    raise TranslationError(f"`{item.text}` in {function.name}: {error}") from None
    yield "}"


def _declaration(variable: Variable, names: ChainMap[str, str]) -> str:
    name = _identifier(variable.name)
    match variable.space:
        case "shared":
            return ""
        case "param":
            names[variable.name] = name
            return f"alignas(16) std::byte {name}[{variable.bytes}];"
        case "local":
            names[variable.name] = f"{name}.address()"
            return f"const LocalArray {name}(thread, {variable.bytes}, {variable.alignment});"
    raise TranslationError(f"{variable.name} is a .{variable.space} variable inside a function")


def _instruction(instruction: Instruction, function: Function, names: ChainMap[str, str]) -> str:
    operands = [_operand(text, names) for text in instruction.operands]
    if instruction.opcode in ("call", "call.uni"):
        # With a result, the function comes second.
        callee = operands.pop(1 if instruction.text.split(instruction.opcode, 1)[1].strip()[0] == "(" else 0)
        code = (
            f"std::byte* const passed[] = {{{', '.join([*operands, 'nullptr'])}}}; {callee}(thread, passed);"
        )
    elif instruction.opcode == "exit" and function.is_kernel:
        code = "return;"
    elif ".param" not in instruction.opcode and any("parameters[" in operand for operand in operands):
        raise TranslationError("a parameter has no address here")
    else:
        code = statement(instruction.opcode, operands, packs=instruction.text.endswith("}"))
    guard = f"if ({_operand(instruction.guard, names)}) " if instruction.guard else ""
    return f"{guard}{{ {code} }}"


def _operand(text: str, names: ChainMap[str, str]) -> str:
    if text in names:
        return names[text]
    if text.startswith("!"):
        return f"(!{_operand(text[1:], names)})"
    if text.startswith("[") or "+" in text:
        return f"({' + '.join(_operand(term.strip(), names) for term in text.strip('[]').split('+'))})"
    if re.fullmatch(r"0[fd][0-9A-F]+", text, re.IGNORECASE):
        return f"0x{text[2:]}ULL"
    if re.fullmatch(r"-?(?:0x[0-9A-F]+|0b[01]+|\d+)U?", text, re.IGNORECASE):
        return f"({text.removesuffix('U')}ULL)"
    raise TranslationError(f"unknown operand {text}")
