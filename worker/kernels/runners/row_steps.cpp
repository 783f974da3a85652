#include "runners/row_steps.h"

#include <numeric>

namespace paddock {
namespace {

// The thread that completes a block runs its steps alone.
constexpr int kWidestBlock = 1024;

// One at a time, unless there are so many that claiming them would show.
int rows_in_a_lot(const ThreadPool& pool, int rows) { return rows > 16 * pool.threads() ? 4 : 1; }

void count(uint64_t values) {
  if (TracedWork* work = Trace::current()) work->values += values;
}

}  // namespace

void Prologue::add(RowStep step, int max_rows) {
  if (steps_.empty()) states_ = std::vector<std::atomic<uint64_t>>(max_rows);
  steps_.push_back(std::move(step));
}

void Prologue::apply(int first, int end) const {
  for (int row = first; row < end; ++row) {
    for (const RowStep& step : steps_) {
      step.apply(row, 0, step.input.stride);
      count(step.input.stride);
    }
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
  taken_ += 2;
}

void Prologue::need(int first, int end, int team, double place) {
  if (steps_.empty()) return;
  const int first_lot = first / rows_each_, end_lot = divide_up(end, rows_each_);
  int missing = first_lot;
  const auto has_all = [&] {
    while (missing < end_lot && states_[missing].load(std::memory_order_acquire) > taken_)
      ++missing;
    return missing == end_lot;
  };
  if (has_all()) return;
  const Trace::Scope waiting(trace_, TracedWork::Kind::wait, team, 0);
  const int lots = end_lot - first_lot;
  const int start = std::clamp<int>(place * rows_ / rows_each_, first_lot, end_lot) - first_lot;
  for (int turn = 0; turn < lots; ++turn) {
    const int lot = first_lot + (start + turn) % lots;
    uint64_t state = states_[lot].load(std::memory_order_relaxed);
    if (state >= taken_ || !states_[lot].compare_exchange_strong(state, taken_)) continue;
    const Trace::Scope making(trace_, TracedWork::Kind::row, team, lot);
    apply(lot * rows_each_, std::min(rows_, (lot + 1) * rows_each_));
    states_[lot].store(taken_ + 1, std::memory_order_release);
  }
  ThreadPool::wait_until(has_all);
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
  for (const RowStep& step : steps_) {
    for (int row = first_row; row < end_row; ++row) {
      // A few lines of each row, which the hardware does not foresee.
      for (int i = first; step.output && row + kRowsAhead < end_row && i < end; i += kLanes) {
        __builtin_prefetch(step.output + size_t{1} * (row + kRowsAhead) * width_ + i, 1);
      }
      step.apply(row, first, end);
    }
  }
  if (!steps_.empty()) count(steps_.size() * (end_row - first_row) * (end - first));
}

void Epilogue::finish(int first_row, int end_row, int tile_rows, int first, int end) {
  if (steps_.empty()) return;
  const int left = std::min<int>(end, round_up(first, block_));
  const int right = end == width_ ? end : std::max(left, end / block_ * block_);
  if (left < right) apply(first_row, end_row, left, right);
  for (const auto& [from, to] : {std::pair{first, left}, {right, end}}) {
    const int block = from / block_, start = block * block_,
              size = std::min(block_, width_ - start);
    for (int row = first_row; from < to && row < end_row; row += tile_rows) {
      std::atomic<int>& made = made_[block * tiles_ + row / tile_rows];
      if (made.fetch_add(to - from, std::memory_order_acq_rel) + to - from < size) continue;
      made.store(0, std::memory_order_relaxed);
      apply(row, std::min(end_row, row + tile_rows), start, start + size);
    }
  }
}

}  // namespace paddock
