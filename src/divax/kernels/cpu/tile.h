// Reads rows into vectors, and reduces over them.
//
// A tile is one long row laid along the lanes, or several short rows with a lane each. Either
// way it is a sequence of vectors, and a per-row number is a vector, so one body of
// mathematics serves both.
#pragma once

#include "simd.h"
#include "task.h"

namespace divax {
namespace {

// Reads one vector. If kChecked, lanes beyond the end of the operand read as 0.
template <typename Vector, bool kChecked>
INLINE Vector LoadRaw(const char* from, const char* end) {
  Vector x;
  if (!kChecked || __builtin_expect(end - from >= int64_t{sizeof x}, 1)) {
    std::memcpy(&x, from, sizeof x);
    return x;
  }
  Vector padded{};
  std::memcpy(&padded, from, end - from);
  return padded;
}

INLINE Ints ZeroExtend(Shorts x) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Ints);
#endif
}

template <Storage storage, bool kChecked = true>
INLINE Floats Load(const char* row, int64_t index, const char* end) {
  if constexpr (storage == Storage::kFloat32) {
    return LoadRaw<Floats, kChecked>(row + 4 * index, end);
  } else if constexpr (storage == Storage::kBool) {
    const Shorts flags = __builtin_convertvector(LoadRaw<Bytes, kChecked>(row + index, end), Shorts);
    return (Floats)ZeroExtend(flags);
  } else {
    const Ints bits = ZeroExtend(LoadRaw<Shorts, kChecked>(row + 2 * index, end));
    if constexpr (storage == Storage::kBfloat16) return (Floats)(bits << 16);
    const Ints magnitude = bits & 0x7fff;
    const Ints rebiased = (magnitude << 13) + (magnitude >= 0x7c00 ? 0x70000000 : 0x38000000);
    const Ints subnormal = (Ints)(ToFloats(magnitude) * 0x1p-24f);
    return (Floats)((magnitude < 0x400 ? subnormal : rebiased) | (bits ^ magnitude) << 16);
  }
}

// Rounds to nearest even, and writes the first `count` lanes.
template <Storage storage>
INLINE void Store(char* row, int64_t index, Floats x, int64_t count) {
  const auto write = [&](auto vector) {
    constexpr int64_t kSize = sizeof vector / kLanes;
    if (__builtin_expect(count >= kLanes, 1)) {
      std::memcpy(row + kSize * index, &vector, sizeof vector);
    } else {
      const auto spilled = vector;
      std::memcpy(row + kSize * index, &spilled, kSize * count);
    }
  };
  if constexpr (storage == Storage::kFloat32) {
    write(x);
  } else {
    const Ints bits = x == x ? (Ints)x : Ints{} + 0x7fc00000;
    write(__builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Shorts));
  }
}

// Fetches the next tile's input a little at a time, while this tile is being computed.
struct Prefetcher {
  uintptr_t next = 0;
  int64_t step = 0;

  INLINE void Advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    next += step;
  }
};

constexpr int kInterleave = 4;  // Even with 16 registers, the spills cost less than the latency.

template <bool kAcross>
struct Tile {
  static constexpr int kRows = kAcross ? kLanes : 1;

  const Task& task;
  int64_t first, count;

  int64_t Vectors() const { return kAcross ? task.classes : (task.classes - 1) / kLanes + 1; }

  // The class that each lane of vector `j` holds.
  INLINE Ints Classes(int64_t j) const {
    return kAcross ? Ints{} + int32_t(j) : LaneNumbers(LaneSequence{}) + int32_t(j * kLanes);
  }

  // The start of a lane's row. Spare lanes repeat the last row.
  INLINE const char* Row(const Operand& operand, int lane) const {
    int64_t row = first + (lane < count ? lane : count - 1);
    if (operand.rows == task.rows) return operand.data + row * operand.row_bytes;
    if (operand.rows == 1) return operand.data;
    int64_t offset = 0, stride = operand.row_bytes;
    for (int64_t axis = task.batch_rank - 1; axis >= 0; --axis) {
      if (operand.shape[axis] > 1) offset += row % operand.shape[axis] * stride;
      stride *= operand.shape[axis];
      row /= task.batch_shape[axis];
    }
    return operand.data + offset;
  }

  // Whether each lane has a row of `operand`, right after the last lane's.
  INLINE bool Adjacent(const Operand& operand) const {
    return count == kRows && operand.rows == task.rows;
  }

  // An operand with one number a row. Integers and booleans arrive as bits.
  INLINE Floats PerRow(const Operand& operand, Floats absent) const {
    return operand.data ? PerRow(operand) : absent;
  }

  Floats PerRow(const Operand& operand) const {
    const bool flags = operand.storage == Storage::kBool;
    if (kAcross && Adjacent(operand)) {
      return flags ? Load<Storage::kBool, false>(operand.data, first, operand.end)
                   : Load<Storage::kFloat32, false>(operand.data, first, operand.end);
    }
    const auto word = [&](int lane) {
      const char* from = Row(operand, lane);
      int32_t bits = *from;
      if (!flags) std::memcpy(&bits, from, 4);
      return bits;
    };
    Ints bits = Ints{} + word(0);
    for (int lane = 1; lane < kRows && operand.rows > 1; ++lane) bits[lane] = word(lane);
    return (Floats)bits;
  }

  // Not inlined, as few tiles need it.
  template <Storage storage>
  __attribute__((noinline)) Floats LoadLane(const Operand& operand, int lane, int64_t start) const {
    return Load<storage>(Row(operand, lane), start, operand.end);
  }

  // Calls use(j, vector) for each vector. Lanes past the last class hold `padding`.
  template <Storage storage, typename Use>
  INLINE void ReadAs(const Operand& operand, Floats padding, Use use) const {
    const char* end = operand.end;
    const int64_t classes = task.classes;
    if constexpr (kAcross) {
      // A row's last vector reads into the rows after it, so the final ones take the careful route.
      const bool direct = Adjacent(operand) && first + 2 * kLanes <= task.rows;
      const int64_t row_bytes = operand.row_bytes;
      const char* const row = operand.data + (direct ? first * row_bytes : 0);
      for (int64_t start = 0; start < classes; start += kLanes) {
        Floats block[kLanes];
        if (direct) {
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) block[i] = Load<storage, false>(row + i * row_bytes, start, end);
        } else {
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) block[i] = LoadLane<storage>(operand, i, start);
        }
        Transpose(block);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (start + i < classes) use(start + i, block[i]);
        }
      }
    } else {
      const char* row = Row(operand, 0);
      const int64_t last = Vectors() - 1;
#pragma GCC unroll 4
      for (int64_t j = 0; j < last; ++j) use(j, Load<storage, false>(row, j * kLanes, end));
      use(last, Classes(last) < int32_t(classes) ? Load<storage>(row, last * kLanes, end) : padding);
    }
  }

  template <typename Use>
  INLINE void Read(const Operand& operand, Floats padding, Use use) const {
    switch (operand.storage) {
      case Storage::kBfloat16: return ReadAs<Storage::kBfloat16>(operand, padding, use);
      case Storage::kFloat16: return ReadAs<Storage::kFloat16>(operand, padding, use);
      default: return ReadAs<Storage::kFloat32>(operand, padding, use);
    }
  }

  // Writes make(j) for each vector into this tile's rows of a full-size result.
  template <Storage storage, typename Make>
  INLINE void WriteAs(char* result, Make make) const {
    const int64_t classes = task.classes;
    const int64_t row_bytes = classes * (storage == Storage::kFloat32 ? 4 : 2);
    char* const row = result + first * row_bytes;
    if constexpr (kAcross) {
      // A row's last vector may spill into the tile's later rows, which are written after it.
      for (int64_t start = (classes - 1) / kLanes * kLanes; start >= 0; start -= kLanes) {
        Floats made[kLanes], block[kLanes];
        const int64_t filled = classes - start < kLanes ? classes - start : kLanes;
        for (int i = 0; i < filled; ++i) made[i] = make(start + i);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) block[i] = i < filled ? made[i] : Floats{};
        Transpose(block);
#pragma GCC unroll 16
        for (int lane = 0; lane < kLanes; ++lane) {
          const int64_t room = (count - lane) * classes - start;
          if (lane < count) Store<storage>(row + lane * row_bytes, start, block[lane], room);
        }
      }
    } else {
      for (int64_t start = 0; start < classes; start += kLanes) {
        Store<storage>(row, start, make(start / kLanes), classes - start);
      }
    }
  }

  // Covers the next tile's rows of `operand` in the given number of passes over this one.
  Prefetcher Ahead(const Operand& operand, int passes) const {
    if (operand.rows != task.rows) return {reinterpret_cast<uintptr_t>(&task), 0};
    const int64_t bytes = kLanes * (operand.storage == Storage::kFloat32 ? 4 : 2);
    const uintptr_t next = reinterpret_cast<uintptr_t>(Row(operand, 0)) + kRows * operand.row_bytes;
    return {next, (bytes + passes - 1) / passes};
  }

  INLINE Floats RowSum(Floats x) const {
    return kAcross ? x : Fold(x, [](Floats a, Floats b) { return a + b; });
  }
  INLINE Floats RowMax(Floats x) const { return kAcross ? x : Fold(x, Max); }
  INLINE Ints RowAny(Ints mask) const { return kAcross ? mask : Ints{} - int32_t(Any(mask)); }

  // Runs add(j, make(j), partial) over the tile, and leaves each row's totals in `sums`. Short
  // runs are summed in float32 and gathered in float64, so the error does not grow with the row.
  // `make` stores nothing, so the compiler can interleave several of its long dependency chains.
  template <int n, typename Make, typename Add>
  INLINE void Sum(Floats (&sums)[n], Make make, Add add) const {
    constexpr int64_t kRun = 32;
    const int64_t vectors = Vectors();
    Wide totals[n] = {};
    for (int64_t start = 0; start < vectors; start += kRun) {
      Floats partial[n] = {};
      const int64_t stop = start + kRun < vectors ? start + kRun : vectors;
      int64_t j = start;
      for (; j + kInterleave <= stop; j += kInterleave) {
        decltype(make(j)) made[kInterleave];
#pragma GCC unroll 4
        for (int i = 0; i < kInterleave; ++i) made[i] = make(j + i);
#pragma GCC unroll 4
        for (int i = 0; i < kInterleave; ++i) add(j + i, made[i], partial);
      }
      for (; j < stop; ++j) add(j, make(j), partial);
#pragma GCC unroll 8
      for (int i = 0; i < n; ++i) {
        if (vectors <= kRun) {
          sums[i] = partial[i];
        } else {
          totals[i] = Map([](Doubles a, Doubles b) { return a + b; }, totals[i], Widen(partial[i]));
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < n; ++i) sums[i] = RowSum(vectors <= kRun ? sums[i] : Narrow(totals[i]));
  }

  INLINE void Write(Statistic statistic, Floats value) const {
    float* to = task.results[statistic];
    if (!to) return;
    if (count == kRows) {
      std::memcpy(to + first, &value, 4 * kRows);
    } else {
      for (int lane = 0; lane < count; ++lane) to[first + lane] = value[lane];
    }
  }
};

}  // namespace
}  // namespace divax
