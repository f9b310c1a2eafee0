// Sums over two distributions. Mirrors `Pair` in ../views.py.
#pragma once

#include "side.h"

namespace divax {
namespace {

struct Pair {
  Side p, q;
  Floats* log_ratio;  // Before the drift is taken off; NaN where either side lacks the class.
  Ints unsupported, identical;
  Floats mean_q_log_weight, tail_q_log_weight, drift, finite_kl, tail_log_ratio;
};

// p * KlCurve(log(p/q)) is p log(p/q) - p + q, which would cancel for a small log-ratio.
constexpr float kKlSeriesRadius = 1.5f;

// A minimax fit of exp(-x) - 1 + x within that radius.
INLINE Floats KlCurve(Floats x) {
  return x * x * Horner(x, 0.49999994f, -0.166666761f, 0.0416674241f, -0.00833306927f,
                        0.00138715445f, -0.000198554582f, 2.60521283e-05f, -2.79255323e-06f);
}

template <typename Tile>
void SumCrossEntropy(const Tile& tile, Pair& pair) {
  const Side p = pair.p, q = pair.q;
  const Floats dominant = p.DominantWeight();
  Prefetcher p_ahead = p.ahead, q_ahead = q.ahead;
  Floats widest{}, sums[2];
  const auto make = [&](int64_t j) { return p.Probability(j) * q.LogWeight(j); };
  tile.Sum(sums, make, [&](int64_t j, Floats term, auto& sum) {
    p_ahead.Advance();
    q_ahead.Advance();
    widest = Max(p.hi[j] - q.hi[j], widest);  // +inf just where Q lacks a class that P has.
    sum[0] += term;
    sum[1] = p.weight[j] == dominant ? sum[1] : sum[1] + term;
  });
  pair.p.ahead = p_ahead;
  pair.q.ahead = q_ahead;
  pair.unsupported = tile.RowAny(widest == kInfinity);
  pair.mean_q_log_weight = sums[0];
  pair.tail_q_log_weight = sums[1];
}

// With kInDetail, also keeps what gradients and other divergences need.
template <bool kLowP, bool kLowQ, bool kInDetail, typename Tile>
void SumKlAs(const Tile& tile, Pair& pair) {
  const Side p = pair.p, q = pair.q;
  Floats* const log_ratio = pair.log_ratio;
  const Floats dominant = p.DominantWeight();
  const DoubleWord origin = TwoDifference(p.origin, q.origin);
  const DoubleWord shift = TwoDifference(origin.hi, q.log_sum - p.log_sum);
  const Floats shift_lo = shift.lo + origin.lo;
  Prefetcher p_ahead = p.ahead, q_ahead = q.ahead;

  struct Ratio {
    Floats gap, raw, curve;
  };
  const auto make = [&](int64_t j) {
    const DoubleWord gap = TwoDifference(p.hi[j], q.hi[j]);
    // Rounding shift_lo only adds to the drift, but a reported drift must be ../views.py's.
    Floats low = kInDetail ? (gap.lo - origin.lo) - shift.lo : gap.lo - shift_lo;
    if constexpr (kLowP) low += p.lo[j];
    if constexpr (kLowQ) low -= q.lo[j];
    const Floats raw = (gap.hi - shift.hi) + low;
    return Ratio{gap.hi, raw, KlCurve(raw)};
  };
  Floats widest{}, largest{}, sums[kInDetail ? 3 : 2];
  tile.Sum(sums, make, [&](int64_t j, Ratio made, auto& sum) {
    p_ahead.Advance();
    q_ahead.Advance();
    const auto [gap, raw, curve] = made;
    const Floats ratio = raw == raw ? raw : Floats{};
    widest = Max(gap, widest);  // +inf just where Q lacks a class that P has.
    const Floats prob = p.Probability(j);
    const Floats far_difference = prob - q.Probability(j);
    const Floats moment = prob * ratio, near_term = prob * curve;
    sum[0] += Abs(raw) < kKlSeriesRadius ? near_term : moment - far_difference;
    if constexpr (!kInDetail) {
      sum[1] += moment;
    } else {
      sum[1] += Abs(raw) < kKlSeriesRadius ? moment - near_term : far_difference;
      log_ratio[j] = raw;
      sum[2] = p.weight[j] == dominant ? sum[2] : sum[2] + moment;
      largest = Max(Abs(gap), Max(Abs(ratio), largest));
    }
  });
  pair.p.ahead = p_ahead;
  pair.q.ahead = q_ahead;
  pair.unsupported = tile.RowAny(widest == kInfinity);
  // The value alone takes a cheaper drift, whose error grows with KL: it matters only near 0.
  pair.drift = kInDetail ? sums[1] : sums[0] < 1.f ? sums[1] - sums[0] : Floats{};
  pair.finite_kl = Max(Floats{}, sums[0] - 0.5f * pair.drift * pair.drift);
  if constexpr (kInDetail) {
    pair.tail_log_ratio = sums[2];
    pair.identical = ~tile.RowAny(largest != 0.f);
  }
}

template <bool kInDetail, typename Tile>
INLINE void SumKl(const Tile& tile, Pair& pair) {
  if (pair.p.has_lo && pair.q.has_lo) return SumKlAs<true, true, kInDetail>(tile, pair);
  if (pair.p.has_lo) return SumKlAs<true, false, kInDetail>(tile, pair);
  if (pair.q.has_lo) return SumKlAs<false, true, kInDetail>(tile, pair);
  SumKlAs<false, false, kInDetail>(tile, pair);
}

}  // namespace
}  // namespace divax
