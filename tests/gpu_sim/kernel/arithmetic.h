// PTX's integer instructions, named after their opcodes and defined as in the PTX ISA. Registers are
// unsigned; passing one as a T gives it the instruction's type.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernel/thread.h"

namespace gpu_sim::ptx {

using pred = bool;
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;
using b8 = u8;
using b16 = u16;
using b32 = u32;
using b64 = u64;
// Floats are only moved about, as their bits.
using f32 = u32;
using f64 = u64;

template <typename T>
inline constexpr u32 kBits = 8 * sizeof(T);

// Holds the whole product of two T.
template <typename T>
using Wide =
    std::conditional_t<sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128, __uint128_t>,
                       std::conditional_t<std::is_signed_v<T>, s64, u64>>;

template <typename T>
GPU_SIM_INLINE T mul_hi(T a, T b) {
  return Wide<T>{a} * b >> kBits<T>;
}

template <typename T>
GPU_SIM_INLINE Wide<T> mul_wide(T a, T b) {
  return Wide<T>{a} * b;
}

template <typename T>
GPU_SIM_INLINE Wide<T> mul24(T a, T b) {
  return mul_wide<T>(T(u32(a) << 8) >> 8, T(u32(b) << 8) >> 8);
}

// Dividing by zero gives an unspecified value on a GPU, and does not trap.
template <typename T>
GPU_SIM_INLINE T div(T a, T b) {
  if (std::is_signed_v<T> && b == T(-1)) return -u64(a);
  return b == 0 ? T(-1) : a / b;
}

template <typename T>
GPU_SIM_INLINE T rem(T a, T b) {
  if (std::is_signed_v<T> && b == T(-1)) return 0;
  return b == 0 ? T(-1) : a % b;
}

template <typename T>
GPU_SIM_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
GPU_SIM_INLINE T max(T a, T b) {
  return a > b ? a : b;
}

template <typename T>
GPU_SIM_INLINE T abs(T a) {
  return a < 0 ? -u64(a) : a;
}

template <typename T>
GPU_SIM_INLINE T sad(T a, T b, T c) {
  return u64(c) + u64(max(a, b)) - u64(min(a, b));
}

template <typename To>
To saturate(__int128 value) {
  return std::clamp<__int128>(value, std::numeric_limits<To>::min(), std::numeric_limits<To>::max());
}

// add.cc and addc, or with `sign` -1, sub.cc and subc. `carry` is null unless the instruction writes it.
template <typename T>
T add_with_carry(T a, T b, int sign, bool carry_in, bool* carry) {
  using Unsigned = std::make_unsigned_t<T>;
  const __int128 sum = __int128{Unsigned(a)} + sign * (__int128{Unsigned(b)} + carry_in);
  if (carry != nullptr) *carry = (sum >> kBits<T>) != 0;
  return sum;
}

template <typename T>
GPU_SIM_INLINE T shl(T a, u32 count) {
  return count < kBits<T> ? a << count : 0;
}

template <typename T>
GPU_SIM_INLINE T shr(T a, u32 count) {
  if constexpr (std::is_signed_v<T>) return a >> min(count, kBits<T> - 1);
  return count < kBits<T> ? a >> count : 0;
}

GPU_SIM_INLINE u32 count_wrap(u32 count) {
  return count & 31;
}

GPU_SIM_INLINE u32 count_clamp(u32 count) {
  return min(count, 32u);
}

GPU_SIM_INLINE u32 shf_l(u32 low, u32 high, u32 count) {
  return (u64{high} << 32 | low) << count >> 32;
}

GPU_SIM_INLINE u32 shf_r(u32 low, u32 high, u32 count) {
  return (u64{high} << 32 | low) >> count;
}

template <typename T>
GPU_SIM_INLINE u32 popc(T a) {
  return __builtin_popcountll(a);
}

template <typename T>
GPU_SIM_INLINE u32 clz(T a) {
  return std::countl_zero(a);
}

template <typename T>
T brev(T a) {
  u64 bits = __builtin_bswap64(a);
  bits = (bits & 0x0F0F0F0F0F0F0F0F) << 4 | (bits >> 4 & 0x0F0F0F0F0F0F0F0F);
  bits = (bits & 0x3333333333333333) << 2 | (bits >> 2 & 0x3333333333333333);
  bits = (bits & 0x5555555555555555) << 1 | (bits >> 1 & 0x5555555555555555);
  return bits >> (64 - kBits<T>);
}

// The position of the highest bit that is not a sign bit, or all ones.
template <typename T>
GPU_SIM_INLINE u32 bfind(T a) {
  return std::bit_width(std::make_unsigned_t<T>(a < 0 ? ~a : a)) - 1;
}

template <typename T>
GPU_SIM_INLINE u32 bfind_shiftamt(T a) {
  const u32 position = bfind(a);
  return position == ~0u ? position : kBits<T> - 1 - position;
}

GPU_SIM_INLINE u64 low_bits(u32 count) {
  return shl<u64>(1, count) - 1;
}

template <typename T>
GPU_SIM_INLINE T bfe(T a, u8 position, u8 length) {
  const u64 field = u64(shr(a, position)) & low_bits(length);
  const bool negative = std::is_signed_v<T> && length != 0 && (shr(a, position + length - 1) & 1) != 0;
  return negative ? field | ~low_bits(length) : field;
}

template <typename T>
GPU_SIM_INLINE T bfi(T field, T into, u8 position, u8 length) {
  const u64 mask = shl(low_bits(length), position);
  return (into & ~mask) | (shl<u64>(field, position) & mask);
}

GPU_SIM_INLINE u32 permuted_byte(u64 bytes, u32 selector) {
  const u8 byte = bytes >> 8 * (selector & 7);
  return (selector & 8) != 0 ? u8(s8(byte) >> 7) : byte;
}

GPU_SIM_INLINE u32 prmt(u32 low, u32 high, u32 selectors) {
  const u64 bytes = u64{high} << 32 | low;
  return permuted_byte(bytes, selectors) | permuted_byte(bytes, selectors >> 4) << 8 |
         permuted_byte(bytes, selectors >> 8) << 16 | permuted_byte(bytes, selectors >> 12) << 24;
}

// Bit 4a + 2b + c of the table is the result for the bits a, b and c.
inline u32 lop3(u32 a, u32 b, u32 c, u8 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

template <typename A, typename B>
u32 dp4a(A a, B b, u32 sum) {
  for (int i = 0; i < 4; ++i) sum += u32(bfe(a, 8 * i, 8)) * u32(bfe(b, 8 * i, 8));
  return sum;
}

template <typename A, typename B>
u32 dp2a_lo(A a, B b, u32 sum) {
  for (int i = 0; i < 2; ++i) sum += u32(bfe(a, 16 * i, 16)) * u32(bfe(b, 8 * i, 8));
  return sum;
}

template <typename A, typename B>
u32 dp2a_hi(A a, B b, u32 sum) {
  return dp2a_lo<A, B>(a, b >> 16, sum);
}

}  // namespace gpu_sim::ptx
