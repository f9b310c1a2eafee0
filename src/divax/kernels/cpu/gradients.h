// Writes gradients. Mirrors ../../measures/shannon.py, and `_chain` in ../gradients.py.
#pragma once

#include "pair.h"

namespace divax {
namespace {

template <typename Tile>
struct GradientWriter {
  const Tile& tile;
  Ints keep, valid;

  // `natural(j)` is the derivative in the log-weights for logits, else in the probabilities.
  template <typename Natural>
  INLINE void Write(int index, Side side, Natural natural) const {
    const Task& task = tile.task;
    const Distribution& input = index == 0 ? task.p : task.q;
    const bool linear = input.form != kLogits;
    const Floats cotangent = valid ? tile.PerRow(task.cotangent, Floats{}) : Splat(kNan);
    const Floats unit = linear ? side.inverse_sum / Max(side.top, Splat(__FLT_MIN__))
                               : 1.f / tile.PerRow(input.option, Splat(1.f));
    const Ints kept = keep;
    const auto make = [&](int64_t j) {
      side.ahead.Advance();
      Floats gradient = natural(j) * unit;
      // The gradient at a subnormal weight can overflow.
      gradient = linear ? -Max(Splat(kLowest), -Max(Splat(kLowest), gradient))
                        : (side.hi[j] == -kInfinity ? Floats{} : gradient);
      return kept ? gradient * cotangent : Floats{};
    };
    if (input.values.storage == Storage::kBfloat16) {
      tile.template WriteAs<Storage::kBfloat16>(task.gradients[index], make);
    } else {
      tile.template WriteAs<Storage::kFloat32>(task.gradients[index], make);
    }
  }

  // The same, from a derivative in P's probabilities.
  template <typename Slope>
  INLINE void WriteSlope(Side p, Slope slope) const {
    const bool linear = tile.task.p.form != kLogits;
    Write(0, p, [&](int64_t j) { return linear ? slope(j) : p.Probability(j) * slope(j); });
  }
};

template <typename Tile>
void WriteGradientInP(const GradientWriter<Tile>& writer, const Pair& pair) {
  const Side p = pair.p, q = pair.q;
  const Floats dominant = p.DominantWeight(), others = p.rest * p.inverse_sum;
  // x - mean. At the dominant class that would cancel, so it comes from the other terms.
  const auto centred = [&](int64_t j, Floats x, Floats mean, Floats tail) {
    return p.weight[j] == dominant ? x * others - tail : x - mean;
  };
  const Statistic measure = writer.tile.task.measure;
  if (measure == kEntropy) {
    writer.WriteSlope(p, [&](int64_t j) {
      return p.hi[j] == -kInfinity ? Floats{} : p.mean_log_weight - p.LogWeight(j);
    });
  } else if (measure == kCrossEntropy) {
    const Floats mean = pair.mean_q_log_weight, tail = pair.tail_q_log_weight;
    writer.WriteSlope(p, [&](int64_t j) { return -centred(j, q.LogWeight(j), mean, tail); });
  } else {
    const Floats* const log_ratio = pair.log_ratio;
    const Floats drift = pair.drift, kl = pair.finite_kl;
    const Floats tail = pair.tail_log_ratio - drift * others;
    writer.WriteSlope(p, [&](int64_t j) {
      const Floats ratio = log_ratio[j] == log_ratio[j] ? log_ratio[j] - drift : Floats{};
      return p.hi[j] == -kInfinity ? Floats{} : centred(j, ratio, kl, tail);
    });
  }
}

// Cross-entropy and KL differ by H(P), so they share this.
template <typename Tile>
void WriteGradientInQ(const GradientWriter<Tile>& writer, const Pair& pair) {
  const Side p = pair.p, q = pair.q;
  const Floats* const log_ratio = pair.log_ratio;
  const Floats drift = pair.drift;
  if (writer.tile.task.q.form == kLogits) {
    return writer.Write(1, q, [&](int64_t j) {
      const Floats ratio = log_ratio[j] - drift, prob = p.Probability(j);
      return Abs(ratio) < kKlSeriesRadius ? prob * (KlCurve(ratio) - ratio) : q.Probability(j) - prob;
    });
  }
  writer.Write(1, q, [&](int64_t j) {
    const Floats ratio = log_ratio[j] == log_ratio[j] ? log_ratio[j] - drift : Floats{};
    const Floats far = 1.f - Exp(-Max(-ratio, Splat(-88.f)));
    const Floats slope = Abs(ratio) < kKlSeriesRadius ? -(KlCurve(-ratio) + ratio) : far;
    return p.hi[j] == -kInfinity ? Splat(1.f) : slope;
  });
}

// Logits Q against hard labels: q, less 1 at the label.
template <typename Tile>
void WriteLabelGradient(const GradientWriter<Tile>& writer, Ints label, Side q) {
  const Floats dominant = q.DominantWeight(), others = q.rest * q.inverse_sum;
  writer.Write(1, q, [&](int64_t j) {
    const Floats prob = q.Probability(j);
    return writer.tile.Classes(j) == label ? (q.weight[j] == dominant ? -others : prob - 1.f) : prob;
  });
}

}  // namespace
}  // namespace divax
