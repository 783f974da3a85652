#include "runners/row_steps.h"

#include <numeric>

namespace paddock {
namespace {

// The thread that completes a block runs its steps alone.
constexpr int kWidestBlock = 1024;

// One at a time, unless there are so many that claiming them would show.
int rows_in_a_lot(const ThreadPool& pool, int rows) { return rows > 16 * pool.threads() ? 4 : 1; }

void count(const RowStep& step, int row, int first, int end) {
  step.apply(row, first, end);
  if (TracedWork* work = Trace::current()) work->values += end - first;
}

}  // namespace

void Prologue::add(RowStep step, int max_rows) {
  if (steps_.empty()) made_in_ = std::vector<std::atomic<uint64_t>>(max_rows);
  steps_.push_back(std::move(step));
}

void Prologue::apply(int first, int end) const {
  for (int row = first; row < end; ++row) {
    for (const RowStep& step : steps_) count(step, row, 0, step.input.stride);
  }
}

void Prologue::run(ThreadPool& pool, int rows) const {
  if (steps_.empty()) return;
  const int each = rows_in_a_lot(pool, rows);
  const auto body = [&](int lot) { apply(lot * each, std::min(rows, (lot + 1) * each)); };
  pool.run(divide_up(rows, each), body, "rows");
}

void Prologue::start(ThreadPool& pool, int rows) {
  if (steps_.empty()) return;
  trace_ = pool.trace.get();
  rows_ = rows;
  rows_each_ = rows_in_a_lot(pool, rows);
  ++run_;
  next_lot_.store(0, std::memory_order_relaxed);
}

void Prologue::need(int team, int first, int end) {
  if (steps_.empty()) return;
  const int lots = divide_up(rows_, rows_each_), end_lot = divide_up(end, rows_each_);
  int missing = first / rows_each_;
  const auto has_all = [&] {
    while (missing < end_lot && made_in_[missing].load(std::memory_order_acquire) == run_) {
      ++missing;
    }
    return missing == end_lot;
  };
  if (has_all()) return;
  const Trace::Scope waiting(trace_, TracedWork::Kind::wait, team, 0);
  ThreadPool::wait_until([&] {
    while (!has_all()) {
      if (next_lot_.load(std::memory_order_relaxed) >= lots) return false;
      const int lot = next_lot_.fetch_add(1, std::memory_order_relaxed);
      if (lot >= lots) return false;
      const Trace::Scope making(trace_, TracedWork::Kind::row, team, lot);
      apply(lot * rows_each_, std::min(rows_, (lot + 1) * rows_each_));
      made_in_[lot].store(run_, std::memory_order_release);
    }
    return true;
  });
}

void Epilogue::open(const Buffer& input, const Buffer& output, int fixed_grain, int tiles) {
  job_input_ = input.data;
  newest_ = output.data;
  width_ = output.stride;
  fixed_grain_ = fixed_grain;
  tiles_ = tiles;
}

bool Epilogue::try_to_add(const RowStep& step) {
  // Buffers are used again, and other chunks still read the job's input.
  if (!step.grain || step.input.data != newest_ || step.output == job_input_) return false;
  const int64_t block = std::lcm<int64_t>(block_, step.grain);
  if (block > kWidestBlock || fixed_grain_ % block) return false;
  block_ = block;
  if (!fixed_grain_) made_ = std::vector<std::atomic<int>>(divide_up(width_, block_) * tiles_);
  steps_.push_back(step);
  if (step.output) newest_ = step.output;
  return true;
}

void Epilogue::apply(int first_row, int end_row, int first, int end) const {
  for (int row = first_row; row < end_row; ++row) {
    for (const RowStep& step : steps_) count(step, row, first, end);
  }
}

void Epilogue::finish(int first_row, int end_row, int tile_rows, int first, int end) {
  if (steps_.empty()) return;
  if (fixed_grain_) return apply(first_row, end_row, first, end);
  for (int block = first / block_; block * block_ < end; ++block) {
    const int left = block * block_, right = std::min(width_, left + block_);
    const int ours = std::min(end, right) - std::max(first, left);
    for (int row = first_row; row < end_row; row += tile_rows) {
      std::atomic<int>& made = made_[block * tiles_ + row / tile_rows];
      if (ours < right - left) {
        if (made.fetch_add(ours, std::memory_order_acq_rel) + ours < right - left) continue;
        made.store(0, std::memory_order_relaxed);
      }
      apply(row, std::min(end_row, row + tile_rows), left, right);
    }
  }
}

}  // namespace paddock
