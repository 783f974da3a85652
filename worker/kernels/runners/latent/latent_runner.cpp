#include "runners/latent/latent_runner.h"

#include <limits>

namespace paddock {
namespace {

// Strips are cut by spans until each thread has so many pieces.
constexpr int kPiecesEach = 4;

// One token's list.
class List {
 public:
  List(const LatentOperands& operands, Place place, int row)
      : operands_(operands),
        segment_(*place.segment),
        selected_(operands.selected ? operands.selected->row(row) : nullptr) {
    const int context = place.position + 1, window = operands.cache.window;
    const int rate = operands.summaries ? operands.summaries->rate : operands.run;
    candidates_ = context / rate;
    const int chosen = std::min(candidates_, selected_ ? operands.selected->width : context);
    if (selected_ && !operands.summaries) {
      runs_ = chosen * rate;
      first_ = candidates_ * rate;
    } else if (window) {
      first_ = std::max(0, context - window);
    }
    positions_ = runs_ + context - first_;
    size = positions_ + (operands.summaries ? chosen : 0);
  }

  const std::byte* entry(int index, int head) const {
    if (index >= positions_) {
      return operands_.summaries->entry(segment_, choice(index - positions_), head);
    }
    const int run = operands_.run;
    const int position =
        index < runs_ ? choice(index / run) * run + index % run : first_ + index - runs_;
    return operands_.cache.entry(segment_, position, head);
  }

  int size;

 private:
  int choice(int rank) const {
    return selected_ ? std::clamp<int>(selected_[rank], 0, candidates_ - 1) : rank;
  }

  const LatentOperands& operands_;
  const Segment& segment_;
  const float* const selected_;
  int candidates_, runs_ = 0, first_ = 0, positions_;
};

}  // namespace

void LatentRunner::make_strips(const LatentOperands& operands, std::span<const Place> places) {
  const int heads = operands.cache.heads, group = operands.query_heads() / heads;
  const bool shares_lists = !operands.selected && !operands.summaries && !operands.cache.window;
  strips_.clear();
  for (int token = 0, end; token < std::ssize(places); token = end) {
    end = token + (shares_lists ? places[token].segment->tokens : 1);
    for (int row = token * group; row < end * group; row += kMaxLatentRows) {
      const int rows = std::min(kMaxLatentRows, end * group - row), last = (row + rows - 1) / group;
      const int entries = List(operands, places[last], last).size;
      for (int head = 0; head < heads; ++head) strips_.push_back({head, row, rows, entries});
    }
  }
}

void LatentRunner::run(const LatentOperands& operands, std::span<const Place> places) {
  make_strips(operands, places);
  const EntryForm& form = operands.cache.form;
  const LatentKernel& kernel = operands.cache.kernel(runtime_.kernels);
  const int group = operands.query_heads() / operands.cache.heads,
            threads = runtime_.pool.threads();
  const auto spans_of = [](const Strip& strip) { return divide_up(strip.entries, kLatentSpan); };
  int64_t spans = 0;
  for (const Strip& strip : strips_) spans += spans_of(strip);
  // A strip that is no longer than a thread's share gains less than its partial results cost.
  const int fair = (spans - 1) / threads + 1, longest = divide_up(fair, kPiecesEach);
  size_t used = 0;
  ends_.clear();
  std::vector<int> splits;
  for (Strip& strip : strips_) {
    const size_t floats = spans_of(strip) * latent_partial_floats(form, strip.rows);
    const bool is_even = strips_.size() % threads == 0 && spans_of(strip) <= fair;
    const bool is_split =
        !is_even && spans_of(strip) > longest && used + floats <= runtime_.partial_floats();
    if (is_split) splits.push_back(ends_.size());
    strip.partials = std::exchange(used, used + is_split * floats);
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) +
                    (is_split ? divide_up(spans_of(strip), longest) : 1));
  }
  float* partials = runtime_.partials.take(runtime_.partial_floats());

  const auto task_of = [&](const Strip& strip, LatentRow* rows) {
    for (int r = 0; r < strip.rows; ++r) {
      const int token = (strip.first_row + r) / group;
      const int head = strip.head * group + (strip.first_row + r) % group;
      const auto query = [&](const std::optional<Buffer>& all, int size) {
        return all ? all->row(token) + head * size : nullptr;
      };
      rows[r] = {
          query(operands.value_queries, form.value_size),
          query(operands.key_queries, form.key_size),
          operands.output.row(token) + head * form.value_size,
          List(operands, places[token], token).size,
          operands.sinks.empty() ? -std::numeric_limits<float>::infinity() : operands.sinks[head]};
    }
    std::byte* scratch = LatentScratch::own().memory.take(latent_scratch_bytes(form));
    return LatentTask{form,       nullptr,        0,       strip.entries, rows,
                      strip.rows, operands.scale, scratch, nullptr};
  };

  const auto attend = [&](int piece) {
    const int index = std::ranges::upper_bound(ends_, piece) - ends_.begin();
    const Strip& strip = strips_[index];
    const int first_piece = index ? ends_[index - 1] : 0;
    LatentRow rows[kMaxLatentRows];
    LatentTask task = task_of(strip, rows);
    if (ends_[index] - first_piece > 1) {
      const int span = (piece - first_piece) * longest;
      task.first = span * kLatentSpan;
      task.end = std::min<int64_t>(task.end, int64_t{span + longest} * kLatentSpan);
      task.partials = partials + strip.partials + span * latent_partial_floats(form, strip.rows);
    }
    const int token = (strip.first_row + strip.rows - 1) / group;
    const List own(operands, places[token], token);
    std::vector<const std::byte*>& list = LatentScratch::own().list;
    list.clear();
    for (int i = task.first; i < task.end; ++i) list.push_back(own.entry(i, strip.head));
    task.entries = list.data();
    kernel.attend(task);
    if (TracedWork* work = Trace::current()) {
      work->products += list.size() * strip.rows * (2 * form.value_size + form.key_size);
      for (const std::byte* entry : list) work->read(true, entry, entry_bytes(form));
    }
  };
  runtime_.pool.run(ends_.back(), attend, "attention");

  const auto merge = [&](int split) {
    const Strip& strip = strips_[splits[split]];
    LatentRow rows[kMaxLatentRows];
    LatentTask task = task_of(strip, rows);
    task.partials = partials + strip.partials;
    kernel.finish(task);
  };
  if (!splits.empty()) runtime_.pool.run(splits.size(), merge, "merge");
}

}  // namespace paddock
