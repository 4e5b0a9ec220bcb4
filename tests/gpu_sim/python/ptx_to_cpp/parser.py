"""Reads PTX into functions, variables and instructions, without giving them any meaning."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field


class TranslationError(Exception):
    """The PTX uses something that the simulator does not model."""


@dataclass
class Variable:
    space: str
    name: str
    type: str
    count: int
    alignment: int
    initial: list[int]

    @property
    def bytes(self) -> int:
        return self.count * size_of(self.type)


@dataclass
class Registers:
    type: str
    names: list[str]


@dataclass
class Label:
    name: str


@dataclass
class Brace:
    text: str


@dataclass
class Instruction:
    text: str
    guard: str | None
    opcode: str
    # With vectors, `d|p` pairs and a call's lists flattened.
    operands: list[str]


Statement = Variable | Registers | Label | Brace | Instruction


@dataclass
class Function:
    name: str
    is_kernel: bool
    # A function's results come first, as they do in a call.
    parameters: list[Variable]
    most_threads: int
    fewest_blocks: int
    body: list[Statement]


@dataclass
class Module:
    variables: list[Variable] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)


# Comments, and the directives that end with their line instead of a semicolon.
_IGNORED = re.compile(r"//.*|/\*(?s:.*?)\*/|^\s*\.(?:version|target|address_size|file|loc)\b.*", re.MULTILINE)
_FUNCTION = r"(?:\.\w+\s+)*\.(?:entry|func)\b[^{;]*[{;]"
_TOKEN = re.compile(rf"{_FUNCTION}|[{{}}]|[\w$]+:|[^;\s][^;]*;")
_HEADER = re.compile(r"\.(entry|func)\s*(?:\((.*?)\))?\s*([\w$]+)\s*(?:\((.*?)\))?(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"(?:\.(?:visible|weak)\s+)?\.(shared|local|param|const|global)\s+(?:\.align\s+(\d+)\s+)?"
    r"\.([busf]\d+)\s+([\w$]+)(?:\[(\d+)\])?(?:\s*=\s*\{?([-\d\s,]*)\}?)?"
)


def size_of(ptx_type: str) -> int:
    return int(ptx_type[1:]) // 8


def parse(ptx: str) -> Module:
    module = Module()
    tokens = (match[0] for match in _TOKEN.finditer(_IGNORED.sub("", ptx)))
    for token in tokens:
        if not re.fullmatch(_FUNCTION, token):
            module.variables.append(_variable(token))
        elif token.endswith("{"):
            module.functions.append(_function(token, list(_body(tokens))))
    return module


def _function(header: str, body: list[Statement]) -> Function:
    match = _HEADER.search(header)
    if not match:
        raise TranslationError(f"unknown form of function `{header}`")
    kind, results, name, arguments, directives = match.groups("")
    threads = re.search(r"\.(?:max|req)ntid([\d\s,]+)", directives)
    blocks = re.search(r"\.minnctapersm\s+(\d+)", directives)
    return Function(
        name,
        is_kernel=kind == "entry",
        parameters=[_variable(text) for text in f"{results},{arguments}".split(",") if text.strip()],
        most_threads=math.prod(map(int, threads[1].split(","))) if threads else 1024,
        fewest_blocks=int(blocks[1]) if blocks else 0,
        body=body,
    )


def _body(tokens: Iterator[str]) -> Iterator[Statement]:
    depth = 1
    for token in tokens:
        if token in ("{", "}"):
            depth += 1 if token == "{" else -1
            if depth == 0:
                return
            yield Brace(token)
        elif token.endswith(":"):
            yield Label(token[:-1])
        elif token.startswith(".reg"):
            yield _registers(token)
        elif not token.startswith("."):
            yield _instruction(token)
        elif not token.startswith(".pragma"):
            yield _variable(token)


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip().removesuffix(";"))
    if not match:
        raise TranslationError(f"unknown form of declaration `{text.strip()}`")
    space, alignment, ptx_type, name, count, initial = match.groups("")
    values = [int(value) for value in initial.split(",") if value.strip()]
    return Variable(space, name, ptx_type, int(count or 1), int(alignment or size_of(ptx_type)), values)


def _registers(text: str) -> Registers:
    match = re.fullmatch(r"\.reg\s*\.(pred|[bus](?:8|16|32|64)|f32|f64)\s+([^;]+);", text)
    if not match:
        raise TranslationError(f"unknown type of register in `{text}`")
    names = []
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", match[2]):
        names += [f"{name}{index}" for index in range(int(count))] if count else [name]
    return Registers(match[1], names)


def _instruction(text: str) -> Instruction:
    text = " ".join(text.removesuffix(";").split())
    guard, rest = text[1:].split(" ", 1) if text.startswith("@") else (None, text)
    opcode, _, operands = rest.partition(" ")
    return Instruction(text, guard, opcode, re.findall(r"\[[^]]*\]|[^\s,{}()|]+", operands))
