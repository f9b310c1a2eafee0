// Sums over two distributions. Mirrors `Pair` in ../views.py.
#pragma once

#include "side.h"

namespace divax {
namespace {

struct Pair {
  Side p, q;
  Floats* log_ratio;  // Before the drift is taken off; NaN where either side lacks the class.
  Ints unsupported, identical;
  Floats mean_q_log_weight, tail_q_log_weight, drift, finite_kl, tail_log_ratio, scaled_js;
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

// Takes log(p/q) for each class, exact but for the drift. NaN where either side lacks the class.
template <bool kLowP, bool kLowQ>
struct LogRatios {
  const Side &p, &q;
  DoubleWord origin = TwoDifference(p.origin, q.origin);
  DoubleWord shift = TwoDifference(origin.hi, q.log_sum - p.log_sum);

  // Without kExactShift, a rounding of the shift adds to the drift. That saves a subtraction,
  // but a drift that is reported must be the one that ../views.py would find.
  template <bool kExactShift>
  INLINE Floats At(int64_t j) const {
    const DoubleWord gap = TwoDifference(p.hi[j], q.hi[j]);
    Floats low = kExactShift ? (gap.lo - origin.lo) - shift.lo : gap.lo - (shift.lo + origin.lo);
    if constexpr (kLowP) low += p.lo[j];
    if constexpr (kLowQ) low -= q.lo[j];
    return (gap.hi - shift.hi) + low;
  }
};

// With kInDetail, also keeps what gradients and other divergences need.
template <bool kInDetail, typename Ratios, typename Tile>
void SumKl(const Tile& tile, Pair& pair) {
  const Side p = pair.p, q = pair.q;  // Copies, which the loop's stores cannot alias.
  const Ratios ratios{p, q};
  Floats* const log_ratio = pair.log_ratio;
  const Floats dominant = p.DominantWeight();
  Prefetcher p_ahead = p.ahead, q_ahead = q.ahead;

  struct Ratio {
    Floats gap, raw, curve;
  };
  const auto make = [&](int64_t j) {
    const Floats raw = ratios.template At<kInDetail>(j);
    return Ratio{p.hi[j] - q.hi[j], raw, KlCurve(raw)};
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

}  // namespace
}  // namespace divax
