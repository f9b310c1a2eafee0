// Decides which passes a call needs, and runs them on each tile. Compiled once for each
// instruction set.
#include "jensen_shannon.h"

namespace divax {
namespace {

struct Passes {
  bool gradient, hard_labels, mean, cross_entropy, js, kl, detail;
  Logs p_logs, q_logs;
  int count;

  explicit Passes(const Task& task) {
    const auto wants = [&](auto... statistics) { return (false || ... || task.results[statistics]); };
    const auto in_p = [&](Statistic measure) { return task.gradients[0] && task.measure == measure; };
    gradient = task.cotangent.data;
    mean = in_p(kEntropy) || wants(kEntropy, kMeanLogWeight);
    cross_entropy = in_p(kCrossEntropy) || wants(kCrossEntropy, kMeanQLogWeight, kTailQLogWeight);
    detail = task.gradients[1] || in_p(kKlDivergence) ||
             wants(kDrift, kIdentical, kFiniteKl, kTailLogRatio);
    js = gradient ? task.measure == kScaledJs : wants(kScaledJs);
    kl = js || detail || wants(kKlDivergence);
    hard_labels = task.p.form == kLabels && !task.p.option.data && task.q.form == kLogits && !js;
    q_logs = kl ? Logs::kDouble : Logs::kSingle;
    p_logs = kl || mean ? q_logs : Logs::kNone;
    count = 1 + (hard_labels ? gradient : cross_entropy + kl);
  }
};

// With a one-hot P, everything follows from one class of Q.
template <typename Tile>
void PickLabel(const Tile& tile, Ints label, Pair& pair) {
  Side& p = pair.p;
  p.valid = (label >= 0) & (label < int32_t(tile.task.classes));
  p.top = Splat(1.f);
  p.log_sum = p.mean_log_weight = pair.drift = Floats{};
  const Ints index = p.valid ? label : Ints{};
  const float* const hi = reinterpret_cast<const float*>(pair.q.hi);
  Floats picked;
  for (int lane = 0; lane < kLanes; ++lane) {
    picked[lane] = hi[Tile::kRows == 1 ? index[0] : index[lane] * kLanes + lane];
  }
  pair.mean_q_log_weight = picked - pair.q.origin;
  pair.finite_kl = pair.q.log_sum - pair.mean_q_log_weight;
}

template <typename Ratios, typename Tile>
INLINE void SumDivergenceBy(const Tile& tile, const Passes& passes, Pair& pair) {
  if (passes.js) return SumJs<Ratios>(tile, pair);
  passes.detail ? SumKl<true, Ratios>(tile, pair) : SumKl<false, Ratios>(tile, pair);
}

template <typename Tile>
INLINE void SumDivergence(const Tile& tile, const Passes& passes, Pair& pair) {
  const bool p = pair.p.has_lo, q = pair.q.has_lo;
  if (p && q) return SumDivergenceBy<LogRatios<true, true>>(tile, passes, pair);
  if (p) return SumDivergenceBy<LogRatios<true, false>>(tile, passes, pair);
  if (q) return SumDivergenceBy<LogRatios<false, true>>(tile, passes, pair);
  SumDivergenceBy<LogRatios<false, false>>(tile, passes, pair);
}

template <typename Tile>
void WriteStatistics(const Tile& tile, const Pair& pair, Ints keep, Ints valid) {
  const auto value = [&](Statistic statistic, Floats x, Ints infinite) {
    tile.Write(statistic, keep ? (valid ? (infinite ? Splat(kInfinity) : x) : Splat(kNan)) : Floats{});
  };
  value(kEntropy, pair.p.log_sum - pair.p.mean_log_weight, Ints{});
  value(kCrossEntropy, pair.q.log_sum - pair.mean_q_log_weight, pair.unsupported);
  value(kKlDivergence, pair.finite_kl, pair.unsupported);
  value(kScaledJs, pair.scaled_js, pair.unsupported);
  tile.Write(kPTop, pair.p.top);
  tile.Write(kPLogSum, pair.p.log_sum);
  tile.Write(kQTop, pair.q.top);
  tile.Write(kQLogSum, pair.q.log_sum);
  tile.Write(kMeanLogWeight, pair.p.mean_log_weight);
  tile.Write(kMeanQLogWeight, pair.mean_q_log_weight);
  tile.Write(kTailQLogWeight, pair.tail_q_log_weight);
  tile.Write(kDrift, pair.drift);
  tile.Write(kIdentical, pair.identical ? Splat(1.f) : Floats{});
  tile.Write(kFiniteKl, pair.finite_kl);
  tile.Write(kTailLogRatio, pair.tail_log_ratio);
}

template <typename Tile>
void Compute(const Tile& tile, const Passes& passes, Pair& pair) {
  const Task& task = tile.task;
  const Ints keep = (Ints)tile.PerRow(task.keep, Splat(1.f)) != 0;
  const Ints label = task.p.form == kLabels ? (Ints)tile.PerRow(task.p.values, Floats{}) : Ints{};
  // A masked tile is not read. Its results are selected away below, whatever `pair` holds.
  if (Any(keep)) {
    if (task.q.form != kAbsent) {
      pair.q.ahead = tile.Ahead(task.q.values, passes.count);
      ReadSide<false>(tile, task.q, passes.q_logs, pair.q);
    }
    if (passes.hard_labels) {
      PickLabel(tile, label, pair);
    } else {
      if (task.p.form == kLabels) {
        ReadLabels(tile, task.p, pair.q, pair.p);
      } else {
        pair.p.ahead = tile.Ahead(task.p.values, passes.count);
        passes.mean ? ReadSide<true>(tile, task.p, passes.p_logs, pair.p)
                    : ReadSide<false>(tile, task.p, passes.p_logs, pair.p);
      }
      if (passes.cross_entropy) SumCrossEntropy(tile, pair);
      if (passes.kl) SumDivergence(tile, passes, pair);
    }
  }
  const Ints valid = pair.p.valid & pair.q.valid;
  if (!passes.gradient) return WriteStatistics(tile, pair, keep, valid);
  const GradientWriter<Tile> writer{tile, keep, valid};
  if (passes.hard_labels) return WriteLabelGradient(writer, label, pair.q);
  pair.p.ahead.step = pair.q.ahead.step = 0;
  if (passes.js) return WriteJsGradients(writer, pair);
  if (task.gradients[0]) WriteGradientInP(writer, pair);
  if (task.gradients[1]) WriteGradientInQ(writer, pair);
}

}  // namespace

void DIVAX_VARIANT::Run(const Task& task, int64_t begin, int64_t end, float* scratch,
                        int64_t stride) {
  const Passes passes(task);
  const auto array = [&](int i) { return reinterpret_cast<Floats*>(scratch + i * stride); };
  Pair pair{{array(0), array(1), array(2)}, {array(3), array(4), array(5)}, array(6)};
  pair.q.valid = ~Ints{};
  if (task.classes <= kShortRow) {
    for (int64_t row = begin; row < end; row += kLanes) {
      Compute(Tile<true>{task, row, end - row < kLanes ? end - row : kLanes}, passes, pair);
    }
  } else {
    for (int64_t row = begin; row < end; ++row) Compute(Tile<false>{task, row, 1}, passes, pair);
  }
}

}  // namespace divax
