// One call of the kernel: what handler.cc hands to rows.cc.
#pragma once

#include <cstdint>

namespace divax {

// __init__.py lists these three enums in the same order.
enum InstructionSet : int32_t { kBaseline, kAvx2, kAvx512 };
enum Form : int32_t { kAbsent, kLogits, kCounts, kProbabilities, kLabels };
enum Statistic : int32_t {
  kPTop,
  kPLogSum,
  kQTop,
  kQLogSum,
  kMeanLogWeight,
  kEntropy,
  kMeanQLogWeight,
  kTailQLogWeight,
  kCrossEntropy,
  kDrift,
  kIdentical,
  kFiniteKl,
  kTailLogRatio,
  kKlDivergence,
  kScaledJs,
  kStatisticCount,
};

enum class Storage { kFloat32, kBfloat16, kFloat16, kBool };

// A row-major array whose batch axes broadcast against the results'.
struct Operand {
  const char* data;  // Null if the operand is absent.
  const char* end;
  Storage storage;
  int64_t rows;
  int64_t row_bytes;
  const int64_t* shape;
};

struct Distribution {
  Form form;
  Operand values, option, where, low;
};

struct Task {
  int64_t rows, classes;
  int64_t batch_rank;
  const int64_t* batch_shape;
  Distribution p, q;
  Operand keep, parameter;
  float* results[kStatisticCount];  // Null where a statistic is not wanted.
  // With a cotangent, the call writes the gradients of `measure` instead of statistics.
  Operand cotangent;
  Statistic measure;
  char* gradients[2];  // In P and in Q, null if not wanted. bfloat16 if the input is.
};

// Up to this many classes, each vector lane holds a row of its own.
constexpr int64_t kShortRow = 128;
constexpr int64_t kWidestVector = 16;
// Each distribution's log-weights, their low words and its weights; then the log-ratios.
constexpr int64_t kScratchArrays = 7;

// Computes rows [begin, end). `scratch` holds kScratchArrays arrays of `stride` floats.
using RowRange = void(const Task&, int64_t begin, int64_t end, float* scratch, int64_t stride);
namespace baseline { RowRange Run; }
namespace avx2 { RowRange Run; }
namespace avx512 { RowRange Run; }

}  // namespace divax
