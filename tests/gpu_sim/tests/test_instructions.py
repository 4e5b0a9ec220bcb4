"""Translated instructions give the values worked out from the PTX ISA."""

import re
import struct

import pytest

import driver_calls as cuda
from ptx_to_cpp import TranslationError, translate

pytestmark = pytest.mark.gpu

DECLARATIONS = """
.global .align 4 .b8 table[8] = {1, 0, 0, 0, 254, 255};
.func (.param .b32 result) twice(.param .b32 value) {
    .reg .b32 %r;
    ld.param.u32 %r, [value];
    add.s32 %r, %r, %r;
    st.param.b32 [result+0], %r;
    ret;
}"""

# The last instruction of each leaves the result in %r or %w. A list gives a value for each lane.
CASES = {
    "shr.s32 %r, 0x80000000, 40": 0xFFFFFFFF,
    "shr.u32 %r, 0x80000000, 32": 0,
    "shf.r.clamp.b32 %r, 1, 2, 40": 2,
    "shf.l.wrap.b32 %r, 0xF0000000, 1, 36": 0x1F,
    "bfe.s32 %r, 0x0A00, 8, 4": 0xFFFFFFFA,
    "bfe.s32 %r, 0x80000000, 30, 8": 0xFFFFFFFE,
    "bfe.u32 %r, 0x80000000, 30, 8": 2,
    "bfi.b32 %r, 0xFF, 0x01234567, 28, 8": 0xF1234567,
    "prmt.b32 %r, 0x33228100, 0x77665544, 0xC971": 0x00FF7781,
    "lop3.b32 %r, 0xFF00, 0x1234, 0x5678, 0xCA": 0x1278,
    "clz.b64 %r, 1": 63,
    "bfind.s32 %r, -5": 2,
    "bfind.u32 %r, 0": 0xFFFFFFFF,
    "bfind.shiftamt.u32 %r, 0x100": 23,
    "brev.b32 %r, 0x00000106": 0x60800000,
    "dp4a.u32.s32 %r, 0x010203FF, 0x010101FF, 1000": 751,
    "dp2a.hi.s32.u32 %r, 0xFFFF0002, 0x03FF0000, 0": 507,
    "mul.hi.s32 %r, -2, 0x40000001": 0xFFFFFFFF,
    "mul.hi.u64 %w, -1, 16": 15,
    "mul.wide.s16 %r, -3, 1000": 2**32 - 3000,
    "mad.wide.s32 %w, -1, 2, 0x100000000": 0xFFFFFFFE,
    "mul24.hi.u32 %r, 0xFF800000, 0x400": 0x20000,
    "div.s32 %r, -7, 2": 2**32 - 3,
    "rem.s64 %w, -7, 2": 2**64 - 1,
    "add.cc.u32 %a, -1, 1; addc.u32 %r, 5, 0": 6,
    "sub.cc.u32 %a, 0, 1; subc.u32 %r, 5, 0": 4,
    "cvt.s64.s8 %w, 0x180": 2**64 - 128,
    "cvt.sat.u8.s32 %r, 300": 255,
    "cvt.rn.f32.u32 %r, 0x1000003": 0x4B800002,
    "setp.lt.s32 %p, -1, 0; setp.lo.or.u32 %p|%q, -1, 0, !%p; selp.u32 %a, 2, 0, %p; selp.u32 %b, 1, 0, %q;"
    "or.b32 %r, %a, %b": 1,
    "mov.b64 %w, {1, 2}; mov.b64 {_, %r}, %w": 2,
    "st.shared.v2.u32 [scratch+8], {1, 0x8000}; ld.volatile.shared.s16 %r, [scratch+12]": 0xFFFF8000,
    "mov.u64 %w, table; ld.global.nc.v2.u32 {%a, %r}, [%w]": 0xFFFE,
    ".local .align 4 .b8 depot[8]; mov.u64 %w, depot; cvta.local.u64 %w, %w; st.u32 [%w+4], %t;"
    "ld.local.u32 %r, [depot+4]": list(range(32)),
    "{ .param .b32 in; .param .b32 out; st.param.b32 [in+0], 21; call.uni (out), twice, (in);"
    "ld.param.b32 %r, [out+0]; } add.s32 %r, %r, 0": 42,
    "st.shared.u32 [scratch], 0; bar.sync 0; sub.s32 %a, 3, %t; red.shared.min.s32 [scratch], %a; bar.sync 0;"
    "atom.shared.cas.b32 %r, [scratch], 0, 1": 2**32 - 28,
    "shfl.sync.up.b32 %r, %t, 2, 0x1800, -1": [t - 2 if t % 8 >= 2 else t for t in range(32)],
    "shfl.sync.down.b32 %a|%p, %t, 3, 0x101F, -1; selp.u32 %r, %a, 99, %p": [
        t + 3 if t % 16 < 13 else 99 for t in range(32)
    ],
    "shfl.sync.idx.b32 %r, %t, 5, 0x1C1F, -1": [t // 4 * 4 + 1 for t in range(32)],
    "shfl.sync.bfly.b32 %r, %t, 17, 31, -1": [t ^ 17 for t in range(32)],
    "setp.lt.u32 %p, %t, 16; selp.b32 %a, 0xFFFF, 0xFFFF0000, %p; setp.lt.u32 %q, %t, 20;"
    "vote.sync.ballot.b32 %r, %q, %a": [0xFFFF] * 16 + [0xF0000] * 16,
    "setp.lt.u32 %p, %t, 5; bar.red.popc.u32 %r, 0, %p": 5,
}


def storing(code):
    widen = "" if re.findall(r"%[rw]\b", code.rpartition(";")[2])[0] == "%w" else "cvt.u64.u32 %w, %r;"
    return f"{code}; {widen} st.global.u64 [%out], %w"


def test_instructions_give_the_values_of_the_isa(driver, tmp_path):
    ptx = cuda.module({f"case{i}": storing(code) for i, code in enumerate(CASES)}, DECLARATIONS)
    cuda.build(ptx, tmp_path)
    output = driver.make("cuMemAlloc_v2", 32 * 8)
    for i, (code, expected) in enumerate(CASES.items()):
        assert driver.launch(driver.function(ptx, f"case{i}"), output) == 0
        lanes = list(struct.unpack("32Q", driver.read(output, 32 * 8)))
        assert lanes == (expected if isinstance(expected, list) else [expected] * 32), code


@pytest.mark.parametrize(
    "code", ["sin.approx.f32 %r, %a", "prmt.b32.f4e %r, %a, %b, 1", "mov.u32 %r, %clock"]
)
def test_what_is_not_modelled_is_named_at_translation(code):
    with pytest.raises(TranslationError, match=re.escape(f"`{code}` in kernel: unknown")):
        translate(cuda.module({"kernel": code}))
