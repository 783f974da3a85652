// Light operations on a token's row get no job of their own, since a barrier would cost more than
// they do. They run at the end of the job that makes their input, or as the next job asks for rows.
#pragma once

#include <functional>

#include "runtime/buffer.h"

namespace paddock {

struct RowStep {
  // For columns [first, end) of its input, where the last range includes the padding.
  std::function<void(int row, int first, int end)> apply;
  Buffer input;
  const float* output = nullptr;  // if it writes a buffer
  int grain = 0;                  // ranges start at multiples of this; 0 needs all inputs whole
};

// How far ahead a step asks for the lines that it will write.
constexpr int kRowsAhead = 4;

// Steps on whole rows, before a job's own work.
class Prologue {
 public:
  void add(RowStep step, int max_rows);

  // As a job of their own.
  void run(ThreadPool& pool, int rows) const;

  // Or within a job: call start() before it, and need() in each chunk. A thread makes those of its
  // rows that nobody has taken, so it waits only for rows that are in others' hands. It starts at
  // `place`, from 0 to 1, among all the rows.
  void start(ThreadPool& pool, int rows);
  void need(int first, int end, int team, double place);

 private:
  void apply(int first, int end) const;

  std::vector<RowStep> steps_;
  Trace* trace_ = nullptr;
  int rows_ = 0, rows_each_ = 1;
  // A lot of rows has this state once it is taken in the current run, and one more once it is made.
  uint64_t taken_ = 0;
  std::vector<std::atomic<uint64_t>> states_;
};

// Steps on a few columns at a time, as soon as a job has made them.
class Epilogue {
 public:
  // The job makes `output` from `input`. If it makes only whole multiples of `fixed_grain`, no step
  // may need more than that; with 0, finish() counts what is missing in so many tiles of rows.
  void open(const Buffer& input, const Buffer& output, int fixed_grain, int tiles = 0);
  // Unless the step must wait for the whole job.
  bool try_to_add(const RowStep& step);

  // For columns that are whole.
  void apply(int first_row, int end_row, int first, int end) const;
  // For any columns. Rows must be whole tiles, but for the last.
  void finish(int first_row, int end_row, int tile_rows, int first, int end);

 private:
  std::vector<RowStep> steps_;
  const float *job_input_ = nullptr, *newest_ = nullptr;
  int width_ = 0, fixed_grain_ = 0, tiles_ = 0, block_ = 1;
  std::vector<std::atomic<int>> made_;  // columns so far, by [block][tile]
};

}  // namespace paddock
