// A Program's operations on what is kept for each position.
#include "runners/program.h"

namespace paddock {

void Program::use_pages(int blocks, int block_size, int group) {
  require(block_size_ == 0 || block_size_ == block_size, "the caches' block sizes differ");
  block_size_ = block_size;
  groups_ = std::max(groups_, group + 1);
  block_limit_ = std::min(block_limit_, blocks);
}

void Program::attention(const Buffer& qkv, const KvCache& cache, float scale, int window,
                        std::vector<float> slopes, std::vector<float> sinks, const Buffer& output,
                        MaskKind mask, const std::optional<Buffer>& distance_biases) {
  const int kv_width = cache.heads * cache.head_size;
  require_rows(qkv, output, qkv.width == output.width ? qkv.width : qkv.width - 2 * kv_width);
  require(output.width % kv_width == 0, "the query heads must be a multiple of the KV heads");
  use_pages(cache.blocks, cache.block_size, cache.group);
  require(window >= 0, "the window cannot be negative");
  require(mask != MaskKind::all || slopes.empty(), "slopes need causal attention");
  if (distance_biases) {
    require(output.width == kv_width && distance_biases->rows == cache.heads &&
                distance_biases->width % 2,
            "the biases do not fit the heads");
    position_limit_ = std::min(position_limit_, distance_biases->width / 2 + 1);
  }
  for (const int count : {slopes.size(), sinks.size()}) {
    require(count == 0 || count == output.width / cache.head_size,
            "there must be one slope or sink for each query head");
  }
  sees_ahead_ |= mask == MaskKind::pictures;
  runtime_.require_teams(cache.owners);
  const AttentionShape shape{
      cache.group, output.width / kv_width, cache.head_size, window ? window : kUnlimited, mask,
      cache.owners};
  const AttentionOperands operands{qkv,   cache,  scale, slopes,
                                   sinks, output, shape, distance_biases};
  const auto store = [=, this](int row, int first, int end) {
    attention_.store(operands, row, places_[row], first, end);
  };
  if (qkv.width > output.width) add({store, qkv, nullptr, cache.head_size});
  Job& job =
      add_after_all_rows([=, this](Job& job) { attention_.run(operands, *batch_, job.after); });
  // No head has the padding.
  if (output.width % kSlab == 0) job.after.open(qkv, output, cache.head_size);
}

void Program::store(const Buffer& entries, const LatentCache& cache) {
  require(entries.rows >= max_rows_ && entries.width == cache.width(),
          "the entries do not fit the cache");
  use_pages(cache.pages.count, cache.block_size, cache.group);
  add({[=, this](int row, int, int) {
         cache.store(runtime_.kernels, places_[row], entries.row(row));
       },
       entries});
}

void Program::latent_attention(const LatentOperands& operands) {
  const auto& [cache, summaries, value_queries, key_queries, selected, run, scale, sinks, output] =
      operands;
  const EntryForm& form = cache.form;
  require(form.value_size > 0 && output.width % (cache.heads * form.value_size) == 0 &&
              cache.rate == 1 && run > 0 && (value_queries || key_queries),
          "the output does not fit the cache");
  const int heads = operands.query_heads();
  if (value_queries) require_rows(*value_queries, output, value_queries->width);
  if (key_queries) require_rows(*key_queries, output, output.width);
  if (selected) require_rows(*selected, output, output.width);
  require(!key_queries || key_queries->width == heads * form.key_size,
          "the queries do not fit the keys");
  require(sinks.empty() || std::ssize(sinks) == heads,
          "there must be one sink for each query head");
  use_pages(cache.pages.count, cache.block_size, cache.group);
  if (summaries) {
    require(summaries->form.value_size == form.value_size &&
                summaries->form.key_size == form.key_size &&
                summaries->form.value_bits == form.value_bits && summaries->heads == cache.heads,
            "the summaries do not fit the entries");
    use_pages(summaries->pages.count, summaries->block_size, summaries->group);
  }
  if (output.width % kSlab) add(output, [output = output](int row) { output.clear_padding(row); });
  add_after_all_rows([=, this](Job&) { latent_.run(operands, places_); });
}

void Program::select(const SelectionOperands& operands) {
  const auto& [cache, queries, weights, output] = operands;
  const int size = cache.form.key_size;
  require(cache.width() == size && queries.width % size == 0 &&
              queries.width / size <= kMaxLatentRows &&
              (!weights || weights->width == queries.width / size),
          "the indexer's heads do not fit its cache");
  require_rows(queries, output, output.width);
  if (weights) require_rows(*weights, output, output.width);
  use_pages(cache.pages.count, cache.block_size, cache.group);
  position_limit_ = std::min(position_limit_, 1 << 24);  // an index is kept in a float
  add_after_all_rows([=, this](Job&) { select_entries(runtime_, operands, places_); });
}

void Program::summarize(const SummaryOperands& operands) {
  const auto& [cache, rate, biases, output] = operands;
  const int width = cache.form.value_size;
  require(output.rows >= max_rows_ && rate > 0 && cache.rate == 1 && cache.heads == 1 &&
              (width == output.width || width == 2 * output.width) &&
              (cache.form.key_size == 0 || cache.form.key_size == width) &&
              (!biases || (biases->rows == rate && biases->width == width)),
          "the summaries do not fit the cache");
  use_pages(cache.pages.count, cache.block_size, cache.group);
  add_after_all_rows([=, this](Job&) { summarize_runs(runtime_, operands, places_); });
}

}  // namespace paddock
