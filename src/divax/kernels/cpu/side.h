// Brings one distribution, in any form, to weights and log-weights. Mirrors ../rows.py.
#pragma once

#include "tile.h"

namespace divax {
namespace {

// A class's weight is exp(hi - origin + lo); the largest is 1. Absent classes have hi = -inf.
struct Side {
  Floats *hi, *lo, *weight;
  Prefetcher ahead;
  bool has_lo = false;
  Floats top, origin, rest, log_sum, inverse_sum, mean_log_weight;
  Ints valid;

  INLINE Floats Probability(int64_t j) const { return weight[j] * inverse_sum; }
  INLINE Floats LogWeight(int64_t j) const { return hi[j] == -kInfinity ? Floats{} : hi[j] - origin; }
  // The weight of the dominant class, or a value that no weight takes if there is none.
  INLINE Floats DominantWeight() const { return log_sum < 0.25f ? Splat(1.f) : Splat(2.f); }
};

// What a call needs of a side's logarithms. Logits have them anyway; weights pay for them.
enum class Logs { kNone, kSingle, kDouble };

struct Class {
  Floats weight, hi, lo;
};

// Stores the classes that make(j) returns, and takes the side's sums.
template <bool kMean, bool kStoreHi, bool kStoreLo, typename Tile, typename Make>
INLINE void Normalise(const Tile& tile, Side& side, Make make) {
  Floats *const hi = side.hi, *const lo = side.lo, *const weights = side.weight;
  const Floats origin = side.origin;
  Prefetcher ahead = side.ahead;
  Floats sums[kMean ? 3 : 2];
  tile.Sum(sums, make, [&](int64_t j, Class c, auto& sum) {
    ahead.Advance();
    weights[j] = c.weight;
    if constexpr (kStoreHi) hi[j] = c.hi;
    if constexpr (kStoreLo) lo[j] = c.lo;
    // The top class's 1 stays out of the sum, or it would round a peaked row's tail away.
    AddApart(c.weight, 1.f, sum[0], sum[1]);
    if constexpr (kMean) sum[2] += c.weight * Max(c.hi - origin, Splat(kLowest));
  });
  side.ahead = ahead;
  const Floats rest = side.rest = sums[0] + (sums[1] - 1.f);
  side.log_sum = Log1p(rest);
  side.inverse_sum = 1.f / (1.f + rest);
  side.mean_log_weight = kMean ? sums[kMean ? 2 : 0] * side.inverse_sum : Floats{};
  side.valid &= rest == rest;
}

template <bool kMean, typename Tile>
void ReadLogits(const Tile& tile, const Distribution& logits, Side& side) {
  Floats *const hi = side.hi, *const lo = side.lo;
  const Floats removed = Splat(-kInfinity);
  // Two running maxima hide the latency of one.
  Floats top = removed, other_top = removed;
  const auto store = [&](int64_t j, Floats x) {
    hi[j] = x;
    const Floats larger = Max(x, other_top);
    other_top = top;
    top = larger;
  };
  if (logits.where.data) {
    tile.template ReadAs<Storage::kBool>(logits.where, Floats{},
                                         [&](int64_t j, Floats flags) { lo[j] = flags; });
    tile.Read(logits.values, removed,
              [&](int64_t j, Floats x) { store(j, (Ints)lo[j] != 0 ? x : removed); });
  } else {
    tile.Read(logits.values, removed, store);
  }
  side.top = side.origin = top = tile.RowMax(Max(top, other_top));
  side.valid = Abs(top) < kInfinity;

  const int64_t vectors = tile.Vectors();
  // A class masked with finfo.min may overflow below, and must stay in the support.
  const auto saturate = [](Floats result, Floats x) {
    return x == -kInfinity ? x : Max(Splat(kLowest), result);
  };
  side.has_lo = logits.option.data;
  if (side.has_lo) {
    const Floats temperature = tile.PerRow(logits.option, Floats{});
    const Wide wide_top = Widen(top);
    const Wide inverse = Map([](Doubles t) { return 1. / t; }, Widen(temperature));
    for (int64_t j = 0; j < vectors; ++j) {
      const DoubleWord scaled = Split(Map([](Doubles x, Doubles a, Doubles b) { return (x - a) * b; },
                                          Widen(hi[j]), wide_top, inverse));
      hi[j] = saturate(scaled.hi, hi[j]);
      lo[j] = scaled.hi > kLowest ? scaled.lo : Floats{};
    }
    side.origin = Floats{};
    side.valid &= (temperature > 0.f) & (temperature < kInfinity);
  } else if (const Ints far = Abs(top) >= 174.673096f; Any(far)) {
    // A large offset is safe to subtract: that is exact for each class that counts.
    const Floats offset = far ? top : Floats{};
    for (int64_t j = 0; j < vectors; ++j) hi[j] = saturate(hi[j] - offset, hi[j]);
    side.origin = top - offset;
  }
  const Floats origin = side.origin;
  Normalise<kMean, false, false>(tile, side,
                                 [&](int64_t j) { return Class{Exp(hi[j] - origin), hi[j]}; });
}

// Widens x >= 0. XLA's threads flush subnormals, so those are read from their bits.
INLINE Wide WidenWeight(Floats x) {
  const Ints subnormal = (Ints)x < 0x800000;
  return Map([](Doubles normal, Doubles units) { return normal + units * 0x1p-149; },
             Widen(subnormal ? Floats{} : x), Widen(subnormal ? ToFloats((Ints)x) : Floats{}));
}

template <bool kMean, typename Tile>
void ReadWeights(const Tile& tile, const Distribution& weights, Logs logs, Side& side) {
  Floats* const hi = side.hi;
  // Positive floats are ordered as their bits are, and NaN's bits lie above infinity's.
  Ints largest{}, negative{};
  Naturals smallest = ~Naturals{};  // Less 1, so that 0 wraps round and does not count.
  tile.Read(weights.values, Floats{}, [&](int64_t j, Floats x) {
    const Ints magnitude = (Ints)x & 0x7fffffff;
    hi[j] = (Floats)magnitude;
    largest = magnitude > largest ? magnitude : largest;
    smallest = (Naturals)magnitude - 1 < smallest ? (Naturals)magnitude - 1 : smallest;
    negative = magnitude != 0 ? negative | (Ints)x : negative;
  });
  if (Tile::kRows == 1) {
    largest = (Ints)Fold((Floats)largest, [](Floats a, Floats b) { return (Ints)a > (Ints)b ? a : b; });
  }
  const Floats pseudocount = tile.PerRow(weights.option, Floats{});
  const Floats top = pseudocount == 0.f ? (Floats)largest : (Floats)largest + pseudocount;
  side.valid = ~tile.RowAny(negative < 0) & (largest < 0x7f800000) & ((Ints)top != 0) &
               (pseudocount >= 0.f) & (pseudocount < kInfinity);
  side.top = side.valid ? top : Splat(kNan);
  side.origin = Floats{};

  // Float32 will do unless a weight, or its ratio to the top, may be subnormal or rounded.
  const Ints extreme = (smallest < 0x800000) | (largest > 0x7e000000) | (pseudocount != 0.f);
  side.has_lo = logs == Logs::kDouble || Any(extreme);
  if (side.has_lo) {
    const Wide extra = Widen(pseudocount);
    const Wide inverse = Map([](Doubles x, Doubles c) { return 1. / (x + c); },
                             WidenWeight((Floats)largest), extra);
    const auto precisely = [&](Floats x, Wide wide, Ints present) {
      const Wide ratio =
          Map([](Doubles x, Doubles c, Doubles scale) { return (x + c) * scale; }, wide, extra, inverse);
      const DoubleWord log = Split(Map([](Doubles x) { return Log(x); }, ratio));
      return Class{present ? Narrow(ratio) : Floats{},
                   present ? ((Ints)x == largest ? Floats{} : log.hi) : Splat(-kInfinity),
                   (Ints)x == largest ? Floats{} : log.lo};
    };
    const int32_t classes = tile.task.classes;
    if (Any(extreme)) {
      Normalise<kMean, true, true>(tile, side, [&](int64_t j) {
        const Ints counted = (tile.Classes(j) < classes) & (pseudocount != 0.f);
        return precisely(hi[j], WidenWeight(hi[j]), ((Ints)hi[j] | counted) != 0);
      });
    } else {
      Normalise<kMean, true, true>(
          tile, side, [&](int64_t j) { return precisely(hi[j], Widen(hi[j]), hi[j] != 0.f); });
    }
  } else {
    const Floats inverse = 1.f / top;
    const auto roughly = [&](Floats x, Floats log) {
      return Class{x == top ? Splat(1.f) : x * inverse, x == 0.f ? Splat(-kInfinity) : log};
    };
    if (logs == Logs::kNone) {
      Normalise<kMean, true, false>(tile, side, [&](int64_t j) { return roughly(hi[j], Floats{}); });
    } else {
      Normalise<kMean, true, false>(tile, side,
                                    [&](int64_t j) { return roughly(hi[j], LogRatio(hi[j], top)); });
    }
  }
  if (weights.form == kProbabilities) side.valid &= Abs(top / side.inverse_sum - 1.f) <= 0.020001f;
}

// Labels, class by class. The smoothing reaches the classes that logits `q` have not removed.
template <typename Tile>
void ReadLabels(const Tile& tile, const Distribution& labels, const Side& q, Side& side) {
  const Ints label = (Ints)tile.PerRow(labels.values, Floats{});
  const Floats share = tile.PerRow(labels.option, Floats{});
  const int32_t classes = tile.task.classes;
  const Floats* const q_hi = q.hi;
  const bool removable = tile.task.q.form == kLogits;
  const auto other = [&](int64_t j) {
    const Ints reached = removable ? q_hi[j] != -kInfinity : tile.Classes(j) < classes;
    return reached & (tile.Classes(j) != label) & (share > 0.f);
  };
  Floats others[1];
  tile.Sum(others, other, [](int64_t, Ints is_other, auto& sum) { sum[0] -= ToFloats(is_other); });

  // With smoothing s over K classes, the weights are s + K(1 - s) and s.
  const Wide ratio = Map([](Doubles s, Doubles k) { return s / (s + (k + 1.) * (1. - s)); },
                         Widen(share), Widen(others[0]));
  const DoubleWord log = Split(Map(Log, ratio));
  const Floats weight = Narrow(ratio);
  side.top = Splat(1.f);
  side.origin = Floats{};
  side.has_lo = true;
  side.valid = (label >= 0) & (label < classes) & (share >= 0.f) & (share <= 1.f);
  Normalise<true, true, true>(tile, side, [&](int64_t j) {
    const Ints is_label = tile.Classes(j) == label, is_other = other(j);
    return Class{is_other ? weight : is_label ? Splat(1.f) : Floats{},
                 is_other ? log.hi : is_label ? Floats{} : Splat(-kInfinity),
                 is_other ? log.lo : Floats{}};
  });
}

template <typename Tile>
void AddLowWords(const Tile& tile, const Operand& low, Side& side) {
  tile.template ReadAs<Storage::kFloat32>(
      low, Floats{}, [&](int64_t j, Floats x) { side.lo[j] = side.has_lo ? side.lo[j] + x : x; });
  side.has_lo = true;
}

template <bool kMean, typename Tile>
INLINE void ReadSide(const Tile& tile, const Distribution& distribution, Logs logs, Side& side) {
  if (distribution.form == kLogits) {
    ReadLogits<kMean>(tile, distribution, side);
  } else {
    ReadWeights<kMean>(tile, distribution, logs, side);
  }
  if (distribution.low.data) AddLowWords(tile, distribution.low, side);
}

}  // namespace
}  // namespace divax
