// Vector types and elementary functions, at the width that this file is compiled for.
// Everything has internal linkage, so the linker cannot mix up the instruction sets.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace divax {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Naturals __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));
typedef int64_t Longs __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kNan = __builtin_nanf("");
constexpr float kLowest = -__FLT_MAX__;
using LaneSequence = std::make_integer_sequence<int, kLanes>;

INLINE Floats Splat(float x) { return x - Floats{}; }
INLINE Floats Abs(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }
INLINE Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }

// Gives `b` if either is NaN.
INLINE Floats Max(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE bool Any(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

template <int... i>
INLINE Ints LaneNumbers(std::integer_sequence<int, i...>) { return Ints{i...}; }

// Interleaves pieces of `kPiece` lanes from the first (kHalf = 0) or second halves of each group of
// `kGroup` lanes in `a` and `b`.
template <int kHalf, int kPiece, int kGroup, int... i>
INLINE Floats Zip(Floats a, Floats b, std::integer_sequence<int, i...>) {
  constexpr auto source = [](int lane) {
    const int piece = lane % kGroup / kPiece, start = lane - lane % kGroup + kHalf * kGroup / 2;
    return start + piece / 2 * kPiece + lane % kPiece + piece % 2 * kLanes;
  };
#if defined(__clang__)
  return __builtin_shufflevector(a, b, source(i)...);
#else
  return __builtin_shuffle(a, b, Ints{source(i)...});
#endif
}

// Transposes each kGroup x kGroup square of `block`, with kPiece x kPiece pieces kept whole.
template <int kPiece, int kGroup>
INLINE void TransposePieces(Floats (&block)[kLanes]) {
#pragma GCC unroll 2
  for (int stage = kPiece; stage < kGroup; stage *= 2) {
    Floats next[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const int piece = i % kGroup / kPiece, from = i - i % kGroup + piece / 2 * kPiece + i % kPiece;
      const Floats a = block[from], b = block[from + kGroup / 2];
      next[i] = piece % 2 ? Zip<1, kPiece, kGroup>(a, b, LaneSequence{})
                          : Zip<0, kPiece, kGroup>(a, b, LaneSequence{});
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) block[i] = next[i];
  }
}

// Shuffles are cheap within 128 bits or of whole 128 bits, and slow otherwise.
INLINE void Transpose(Floats (&block)[kLanes]) {
  TransposePieces<1, 4>(block);
  TransposePieces<4, kLanes>(block);
}

// Combines all lanes, and leaves the result in each.
template <int kGroup = kLanes, typename Combine>
INLINE Floats Fold(Floats x, Combine combine) {
  x = combine(Zip<0, kGroup / 2, kGroup>(x, x, LaneSequence{}),
              Zip<1, kGroup / 2, kGroup>(x, x, LaneSequence{}));
  if constexpr (kGroup > 2) return Fold<kGroup / 2>(x, combine);
  return x;
}

// A vector of floats in double precision, as two registers.
struct Wide {
  Doubles half[2];
};

INLINE Wide Widen(Floats x) {
#if defined(__AVX512F__)
  return {_mm512_cvtps_pd(_mm512_castps512_ps256(x)), _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1))};
#elif defined(__AVX2__)
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(x)), _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1))};
#else
  return {Doubles{x[0], x[1]}, Doubles{x[2], x[3]}};
#endif
}

INLINE Floats Narrow(Wide x) {
#if defined(__AVX512F__)
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(x.half[0])),
                            _mm512_cvtpd_ps(x.half[1]), 1);
#elif defined(__AVX2__)
  return _mm256_set_m128(_mm256_cvtpd_ps(x.half[1]), _mm256_cvtpd_ps(x.half[0]));
#else
  return Floats{float(x.half[0][0]), float(x.half[0][1]), float(x.half[1][0]), float(x.half[1][1])};
#endif
}

template <typename Function, typename... Arguments>
INLINE Wide Map(Function function, Arguments... arguments) {
  return {function(arguments.half[0]...), function(arguments.half[1]...)};
}

// The number hi + lo.
struct DoubleWord {
  Floats hi, lo;
};

INLINE DoubleWord Split(Wide x) {
  // Rounds in the bits: GCC 12 drops a vector conversion to float and back.
  const Wide hi = Map([](Doubles a) { return (Doubles)(((Longs)a + (1 << 28)) & -(1 << 29)); }, x);
  return {Narrow(hi), Narrow(Map([](Doubles a, Doubles b) { return a - b; }, x, hi))};
}

// a - b, exactly. Never build this with -ffast-math, which would delete the error term.
INLINE DoubleWord TwoDifference(Floats a, Floats b) {
  const Floats hi = a - b;
  const Floats b_part = a - hi;
  return {hi, (a - (hi + b_part)) + (b_part - b)};
}

template <typename Vector, typename Scalar>
INLINE Vector Horner(Vector, Scalar last) { return last - Vector{}; }

// The polynomial with these coefficients, lowest power first.
template <typename Vector, typename Scalar, typename... Rest>
INLINE Vector Horner(Vector x, Scalar first, Rest... rest) { return Horner(x, rest...) * x + first; }

// exp(x) for x <= 88: exactly 1 at 0, 0 below the normal range, NaN for NaN.
INLINE Floats Exp(Floats x) {
#if defined(__AVX512F__)
  constexpr float kRound = 786432.f;  // Adding 1.5 * 2^19 rounds to a sixteenth.
  const Floats kPowers = {1.00000000f, 1.04427378f, 1.09050773f, 1.13878863f,
                          1.18920712f, 1.24185781f, 1.29683955f, 1.35425555f,
                          1.41421356f, 1.47682615f, 1.54221083f, 1.61049033f,
                          1.68179283f, 1.75625216f, 1.83400809f, 1.91520656f};  // 2^(i/16)
  const Floats rounded = x * 1.44269504f + kRound;
  const Floats n = rounded - kRound;
  const Floats r = _mm512_fnmadd_ps(n, Splat(0.693147181f), x);
  const Floats y = _mm512_permutexvar_ps((__m512i)rounded, kPowers) *
                   Horner(r, 1.f, 1.f, 0.500016f, 0.166667f);
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, Splat(-87.f), _CMP_NLT_UQ), y, n);
#else
  constexpr float kRound = 12582912.f;  // Adding 1.5 * 2^23 rounds to an integer.
  const Floats rounded = x * 1.44269504f + kRound;
  const Floats n = rounded - kRound;
  const Floats r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
  // A minimax fit on |r| <= ln(2)/2.
  const Floats y = Horner(r, 1.f, 1.f, 0.49999997f, 0.166665062f, 0.0416671373f, 0.0083690742f,
                          0.00138888729f);
  return x < -87.f ? Floats{} : y * (Floats)(((Naturals)rounded + 127) << 23);
#endif
}

// Adds `x` to `below` in the lanes where it is under `limit` or NaN, and to `reached` elsewhere.
INLINE void AddApart(Floats x, float limit, Floats& below, Floats& reached) {
#if defined(__AVX512F__)
  const __mmask16 under = _mm512_cmp_ps_mask(x, Splat(limit), _CMP_NGE_UQ);
  below = _mm512_mask_add_ps(below, under, below, x);
  reached = _mm512_mask_add_ps(reached, _knot_mask16(under), reached, x);
#else
  const Floats whole = x >= limit ? x : Floats{};
  below += x - whole;
  reached += whole;
#endif
}

// octaves * log(2) + log((1 + s) / (1 - s)), for |s| < 0.22.
INLINE Floats LogSeries(Ints octaves, Floats s) {
  return ToFloats(octaves) * 0.693147181f + s * Horner(s * s, 2.f, 2.f / 3, 2.f / 5, 2.f / 7, 2.f / 9);
}

// log(1 + x) for x > -1, with full relative precision near 0.
INLINE Floats Log1p(Floats x) {
  const Floats sum = 1.f + x;
  const Ints octaves = ((Ints)sum - 0x3f3504f3) >> 23;  // The bits of sqrt(1/2).
  const Floats f = octaves == 0 ? x : (Floats)((Ints)sum - octaves * (1 << 23)) - 1.f;
  return LogSeries(octaves, f / (2.f + f)) + (x - x);  // The last term passes NaN on.
}

// log(x / y) for normal x and y, with full relative precision near x = y.
INLINE Floats LogRatio(Floats x, Floats y) {
  const Ints octaves = ((Ints)x - (Ints)y + (1 << 22)) >> 23;
  // Bring y to [1, 2), and x to within half an octave of it.
  const Ints to_unit = ((Ints)y & 0x7f800000) - 0x3f800000;
  const Floats a = (Floats)((Ints)x - octaves * (1 << 23) - to_unit), b = (Floats)((Ints)y - to_unit);
  return LogSeries(octaves, (a - b) / (a + b));
}

// log(x) for normal x > 0, to 1e-14.
INLINE Doubles Log(Doubles x) {
  const Longs octaves = ((Longs)x - 0x3fe6a09e667f3bcd) >> 52;  // The bits of sqrt(1/2).
  const Doubles m = (Doubles)((Longs)x - octaves * (int64_t{1} << 52));
  const Doubles s = (m - 1.) / (m + 1.);
  const Doubles series = s * Horner(s * s, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13,
                                    2. / 15);
  // Integer to double by way of 1.5 * 2^52, since AVX2 has no such conversion.
  const Doubles count = (Doubles)(octaves + 0x4338000000000000) - 6755399441055744.;
  return count * 0.6931471805599453 + series;
}

}  // namespace
}  // namespace divax
