// JS / (w (1 - w)) and its gradients in logits. Mirrors ../../measures/jensen_shannon.py.
#pragma once

#include "gradients.h"

namespace divax {
namespace {

// log(1 + x) / x - 1 for -1/2 <= x <= 1.
INLINE Floats Log1pExcess(Floats x) {
  const Floats s = x / (2.f + x), square = s * s;
  return (1.f - s) * square * Horner(square, 1.f / 3, 1.f / 5, 1.f / 7, 1.f / 9, 1.f / 11, 0.1f) - s;
}

// A class's term, and each side's probability times the term's slope in it.
struct JsClass {
  Floats term, difference, p_moment, q_moment;
};

INLINE JsClass JsOf(Floats raw, Floats direction, Floats p, Floats q, Floats weight) {
  const Floats larger = direction >= 0.f ? p : q;
  const Floats own_weight = direction >= 0.f ? weight : 1.f - weight;
  const Floats other_weight = direction >= 0.f ? 1.f - weight : weight;
  const Floats gap = Abs(raw) < 80.f ? Abs(raw) : Splat(80.f);
  const Floats ratio = Exp(-gap);
  const Floats loss = gap < kKlSeriesRadius ? gap - KlCurve(gap) : 1.f - ratio;
  const Floats down = -other_weight * loss, up = own_weight * loss / ratio;
  Floats own = Log1pExcess(down), other = Log1pExcess(up), share = 1.f + other;
  if (Any((down <= -0.5f) | (up >= 1.f) | (raw != raw))) {
    const Floats mixture = own_weight + other_weight * ratio;
    const Floats whole_gap = raw == raw ? Abs(raw) : Floats{};
    const Floats log_mixture = own_weight == 0.f ? -whole_gap : LogRatio(mixture, Splat(1.f));
    own = down > -0.5f ? own : log_mixture / down - 1.f;
    share = raw != raw ? Floats{} : up < 1.f ? share : (gap + log_mixture) / up;
    other = raw != raw ? Splat(-1.f) : up < 1.f ? other : share - 1.f;
  }
  const Floats difference = larger * loss;
  const Floats more = difference * (1.f + own), less = -difference * share;
  return {difference * (own - other), direction >= 0.f ? difference : -difference,
          direction >= 0.f ? more : less, direction >= 0.f ? less : more};
}

// For a gradient, leaves each side's moments in its `lo`, which nothing reads afterwards.
template <typename Ratios, typename Tile>
void SumJs(const Tile& tile, Pair& pair) {
  const Side p = pair.p, q = pair.q;
  const Ratios ratios{p, q};
  const Floats weight = tile.PerRow(tile.task.parameter, Floats{});
  const bool gradient = tile.task.cotangent.data;
  Prefetcher p_ahead = p.ahead, q_ahead = q.ahead;
  const auto make = [&](int64_t j) __attribute__((always_inline)) {
    const Floats raw = ratios.template At<true>(j);
    const Floats direction = raw == raw ? raw : p.hi[j] - q.hi[j];
    return JsOf(raw, direction, p.Probability(j), q.Probability(j), weight);
  };
  // At an end point this is KL, which is infinite where the other side lacks a class.
  const Floats sign = weight == 0.f ? Splat(1.f) : weight == 1.f ? Splat(-1.f) : Floats{};
  Floats widest{}, sums[2];
  tile.Sum(sums, make, [&](int64_t j, JsClass made, auto& sum) {
    p_ahead.Advance();
    q_ahead.Advance();
    widest = Max(sign * (p.hi[j] - q.hi[j]), widest);
    sum[0] += made.term;
    sum[1] += made.difference;
    if (gradient) {
      p.lo[j] = made.p_moment;
      q.lo[j] = made.q_moment;
    }
  });
  pair.unsupported = tile.RowAny(widest == kInfinity);
  pair.scaled_js = Max(Floats{}, sums[0] - 0.5f * sums[1] * sums[1]);
}

template <typename Tile>
void WriteJsGradients(const GradientWriter<Tile>& writer, const Pair& pair) {
  for (int index = 0; index < 2; ++index) {
    if (!writer.tile.task.gradients[index]) continue;
    const Side side = index == 0 ? pair.p : pair.q;
    const Floats dominant = side.DominantWeight(), others = side.rest * side.inverse_sum;
    Floats sums[2];
    writer.tile.Sum(sums, [&](int64_t j) { return side.lo[j]; }, [&](int64_t j, Floats moment, auto& sum) {
      sum[0] += moment;
      sum[1] += side.weight[j] == dominant ? Floats{} : moment;
    });
    const Floats mean = sums[0], tail = sums[1];
    writer.Write(index, side, [&](int64_t j) {
      return side.weight[j] == dominant ? side.lo[j] * others - side.Probability(j) * tail
                                        : side.lo[j] - side.Probability(j) * mean;
    });
  }
}

}  // namespace
}  // namespace divax
