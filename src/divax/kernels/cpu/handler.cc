// The XLA FFI entry point: unpacks a call and shares its rows among XLA's threads.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <vector>

#include "task.h"
#include "xla/ffi/api/ffi.h"

namespace divax {
namespace {

namespace ffi = xla::ffi;

// Less work than this is not worth waking a thread for.
constexpr int64_t kChunkElements = 1 << 16;

struct Job {
  Task task{};
  RowRange* run;
  int64_t chunk_rows;
  std::atomic<int64_t> next_row{0};
  // XLA's shape arrays do not outlive the handler, and the workers do.
  std::vector<std::vector<int64_t>> shapes;

  const int64_t* Keep(ffi::AnyBuffer::Dimensions shape) {
    return shapes.emplace_back(shape.begin(), shape.end()).data();
  }

  Operand Unpack(ffi::AnyBuffer buffer) {
    if (buffer.element_count() == 0) return {};
    const auto* data = static_cast<const char*>(buffer.untyped_data());
    const int64_t rows = buffer.element_count() / buffer.dimensions().back();
    const int64_t bytes = buffer.size_bytes();
    const Storage storage = buffer.element_type() == ffi::BF16   ? Storage::kBfloat16
                            : buffer.element_type() == ffi::F16  ? Storage::kFloat16
                            : buffer.element_type() == ffi::PRED ? Storage::kBool
                                                                 : Storage::kFloat32;
    return {data, data + bytes, storage, rows, bytes / rows, Keep(buffer.dimensions())};
  }

  ffi::Error Work() {
    const int64_t vectors =
        task.classes <= kShortRow ? task.classes : task.classes / kWidestVector + 1;
    // The odd padding keeps the arrays from competing for the same cache sets.
    const int64_t stride = (vectors + 5) * kWidestVector;
    const std::unique_ptr<void, decltype(&std::free)> scratch(
        std::aligned_alloc(64, kScratchArrays * stride * sizeof(float)), std::free);
    if (!scratch) return ffi::Error::Internal("divax: out of memory for one row's scratch");
    for (int64_t row; (row = next_row.fetch_add(chunk_rows)) < task.rows;) {
      run(task, row, std::min(row + chunk_rows, task.rows), static_cast<float*>(scratch.get()),
          stride);
    }
    return ffi::Error::Success();
  }
};

// XLA maps a large result afresh on every call, and faulting it in 4 KiB at a time costs more
// than computing it. NumPy gives the same advice for its large arrays.
void AskForHugePages([[maybe_unused]] ffi::AnyBuffer result) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto data = reinterpret_cast<uintptr_t>(result.untyped_data());
  const uintptr_t begin = (data + kHugePage - 1) & -kHugePage;
  const uintptr_t end = (data + result.size_bytes()) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

RowRange* Variant([[maybe_unused]] int32_t instruction_set) {
#ifdef DIVAX_X86
  if (instruction_set == kAvx512) return avx512::Run;
  if (instruction_set == kAvx2) return avx2::Run;
#endif
  return baseline::Run;
}

ffi::Future Rows(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                 int32_t p_form, int32_t q_form, int64_t classes, ffi::Span<const int32_t> wanted,
                 int32_t measure, int32_t instruction_set) {
  const auto job = std::make_shared<Job>();
  Task& task = job->task;
  const auto operand = [&](size_t i) { return job->Unpack(*arguments.get<ffi::AnyBuffer>(i)); };
  task.p = {static_cast<Form>(p_form), operand(0), operand(1), operand(2), operand(3)};
  task.q = {static_cast<Form>(q_form), operand(4), operand(5), operand(6), operand(7)};
  task.keep = operand(8);
  task.parameter = operand(9);
  task.cotangent = operand(10);
  task.measure = static_cast<Statistic>(measure);
  const ffi::AnyBuffer first = **results.get<ffi::AnyBuffer>(0);
  task.rows = first.element_count() / first.dimensions().back();
  for (size_t i = 0; i < wanted.size() && task.rows > 0; ++i) {
    const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
    AskForHugePages(result);
    if (task.cotangent.data) {
      task.gradients[wanted[i]] = static_cast<char*>(result.untyped_data());
    } else {
      task.results[wanted[i]] = static_cast<float*>(result.untyped_data());
    }
  }
  task.classes = classes;
  task.batch_rank = first.dimensions().size() - 1;
  task.batch_shape = job->Keep(first.dimensions());
  job->run = Variant(instruction_set);

  const int64_t threads = std::max<int64_t>(1, pool.num_threads());
  // Several chunks a thread even out a busy core; long chunks keep the prefetcher ahead.
  const int64_t chunk = std::max({int64_t{1}, kChunkElements / classes, task.rows / threads / 16});
  job->chunk_rows = classes <= kShortRow ? chunk / kWidestVector * kWidestVector : chunk;
  const int64_t workers = std::clamp<int64_t>(task.rows / job->chunk_rows, 1, threads);

  ffi::CountDownPromise done(workers);
  ffi::Future future(done);
  for (int64_t i = 1; i < workers; ++i) {
    pool.Schedule([job, done]() mutable { done.CountDown(job->Work()); });
  }
  done.CountDown(job->Work());
  return future;
}

}  // namespace
}  // namespace divax

#pragma GCC visibility push(default)

extern "C" int32_t DivaxBestInstructionSet() {
#ifdef DIVAX_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    return divax::kAvx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return divax::kAvx2;
#endif
  return divax::kBaseline;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(DivaxRows, divax::Rows,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int32_t>("p_form")
                                  .Attr<int32_t>("q_form")
                                  .Attr<int64_t>("classes")
                                  .Attr<xla::ffi::Span<const int32_t>>("wanted")
                                  .Attr<int32_t>("measure")
                                  .Attr<int32_t>("instruction_set"));

#pragma GCC visibility pop
