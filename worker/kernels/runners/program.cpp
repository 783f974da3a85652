#include "runners/program.h"

#include <algorithm>

namespace paddock {
namespace {

// With more, threads are bound by arithmetic, and prefetch as they go.
constexpr int kMostRowsToReadAhead = 8;

}  // namespace

Program::Program(Runtime& runtime, int max_rows)
    : runtime_(runtime),
      max_rows_(max_rows),
      inputs_(runtime),
      adapters_(runtime),
      linear_(runtime),
      experts_(runtime, linear_),
      attention_(runtime),
      latent_(runtime),
      recurrent_(runtime) {
  require(max_rows > 0, "a program needs room for a row");
}

void Program::require_rows(const Buffer& input, const Buffer& output, int output_width) const {
  require(input.rows >= max_rows_ && output.rows >= max_rows_, "a buffer has too few rows");
  require(output.width == output_width, "the output has the wrong width");
  require(input.data != output.data, "an operation cannot write over its input");
}

Program::Job& Program::open_job() {
  return jobs_.empty() || jobs_.back().run ? jobs_.emplace_back() : jobs_.back();
}

void Program::add(RowStep step) {
  if (!jobs_.empty() && jobs_.back().after.try_to_add(step)) return;
  open_job().before.add(std::move(step), max_rows_);
}

void Program::check_states(const Segment& segment) const {
  const auto is_slot = [&](int slot) { return slot >= 0 && slot < state_slots_; };
  require(is_slot(segment.state) && (segment.restore == -1 || is_slot(segment.restore)),
          "a state's slot is out of range");
  int last = segment.first_position;
  for (const auto& [position, slot] : segment.snapshots) {
    require(is_slot(slot) && slot != segment.state, "a snapshot's slot is out of range");
    require(position > last && position <= segment.first_position + segment.tokens,
            "a snapshot's position is out of order");
    last = position;
  }
}

void Program::check(const Batch& batch) const {
  require(batch.rows() > 0 && batch.rows() <= max_rows_, "a step has no rows, or too many");
  for (int32_t index : batch.indices) {
    require(index >= 0 && index < index_limit_, "a token or row is out of range");
  }
  require(batch.adapters.empty() || std::ssize(batch.adapters) == batch.rows(),
          "there must be one adapter for each row, or none");
  for (const Adapter* adapter : batch.adapters) {
    require(!adapter || &adapter->runtime() == &runtime_, "an adapter is of another runtime");
  }
  const bool needs_segments =
      needs_segments_ || position_limit_ != kUnlimited || block_size_ || state_slots_;
  if (!needs_segments && batch.segments.empty()) return;
  int64_t rows = 0;
  for (const Segment& segment : batch.segments) {
    const int64_t end = int64_t{segment.first_position} + segment.tokens;
    require(segment.first_position >= 0 && segment.tokens > 0 && segment.rope_offset >= 0 &&
                end + segment.rope_offset <= position_limit_,
            "a position is out of range");
    int64_t unused = 0;
    for (const auto& [first, tokens, columns] : segment.pictures) {
      require(first >= unused && tokens > 0 && columns > 0 && tokens % columns == 0,
              "a picture is out of order, or is not a whole grid");
      unused = int64_t{first} + tokens;
      require(!sees_ahead_ || first >= end || unused <= end, "a segment ends within a picture");
    }
    require(std::ssize(segment.tables) >= groups_, "a block table is missing");
    for (const auto& table : std::span(segment.tables).first(groups_)) {
      require(end <= std::ssize(table) * block_size_, "a block table is too short");
      const auto is_page = [&](int32_t page) { return page >= 0 && page < block_limit_; };
      require(std::ranges::all_of(table, is_page), "a block number is out of range");
    }
    if (state_slots_) check_states(segment);
    rows += segment.tokens;
  }
  require(rows == batch.rows(), "the segments do not cover the rows");
}

void Program::run(const Batch& batch, int first, int end) {
  require(0 <= first && first <= end && end <= jobs(), "a job is out of range");
  check(batch);
  places_.clear();
  for (const Segment& segment : batch.segments) {
    for (int i = 0; i < segment.tokens; ++i) {
      places_.push_back({&segment, segment.first_position + i});
    }
  }
  if (state_slots_) recurrent_.plan(batch);
  batch_ = &batch;
  inputs_.start(batch.rows());
  adapters_.start(batch.adapters);
  attention_.start();
  const bool reads_ahead = batch.rows() <= kMostRowsToReadAhead;
  for (int index = first; index < end; ++index) {
    Job& job = jobs_[index];
    runtime_.pool.read_ahead(std::span(job.next).first(reads_ahead ? job.next.size() : 0));
    job.run ? job.run(job) : job.before.run(runtime_.pool, batch.rows());
  }
}

}  // namespace paddock
