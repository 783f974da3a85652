// A view of one layer's keys and values.
#pragma once

#include "runners/batch.h"
#include "runtime/buffer.h"

namespace paddock {

// The heads lie in one or more slices, in each of which a page is laid out as [head][tile]. The
// pages are in one or more equal stripes. Each stripe of each slice is in one team's memory.
class KvCache {
 public:
  // `group` says which of a segment's tables is this layer's. `owners` are by [slice][stripe].
  KvCache(const std::vector<Slots>& slices, KvFormat format, int block_size, int heads,
          int head_size, int group, const std::vector<int>& owners = {0})
      : format(format),
        blocks(slices.empty() ? 0 : slices[0].count),
        block_size(block_size),
        heads(heads),
        head_size(head_size),
        group(group) {
    require(blocks > 0 && heads > 0 && group >= 0, "a KV cache needs blocks and heads");
    require(block_size > 0 && block_size % kLanes == 0, "the block size must be a multiple of 16");
    require(head_size > 0 && head_size <= kMaxHeadSize, "the head size must be from 1 to 512");
    stripes_ = owners.size() / slices.size();
    require(stripes_ > 0 && owners.size() % slices.size() == 0, "each stripe needs an owner");
    auto own = owners.begin();
    for (const Slots& slice : slices) {
      require(slice.count == blocks && slice.bytes % head_bytes() == 0 && slice.is_aligned(),
              "the pages do not fit the heads");
      for (size_t at = 0; at < slice.bytes; at += head_bytes()) {
        heads_.push_back({slice.data + at, blocks, head_bytes(), slice.stride});
        this->owners.insert(this->owners.end(), own, own + stripes_);
      }
      own += stripes_;
    }
    require(std::ssize(heads_) == heads, "the pages do not fit the heads");
  }

  int padded_head() const { return round_up(head_size, kLanes); }
  size_t head_bytes() const { return block_size / kLanes * kv_tile_bytes(format, padded_head()); }

  HeadCache view(int head, const Segment& segment) const {
    return {.first_block = heads_[head].data,
            .block_stride = heads_[head].stride,
            .tiles_per_block = block_size / kLanes,
            .head_size = head_size,
            .padded_head = padded_head(),
            .blocks = segment.tables[group].data()};
  }

  // The team that has a head's keys and values for a position.
  int owner(int head, const Segment& segment, int position) const {
    if (stripes_ == 1) return owners[head];
    const int page = segment.tables[group][position / block_size];
    return owners[head * stripes_ + page / divide_up(blocks, stripes_)];
  }
  bool is_striped(int head) const {
    const auto own = std::span(owners).subspan(head * stripes_, stripes_);
    return std::ranges::count(own, own[0]) < stripes_;
  }

  const KvFormat format;
  const int blocks, block_size, heads, head_size, group;
  std::vector<int> owners;  // by [head][stripe]

 private:
  std::vector<Slots> heads_;
  int stripes_;
};

}  // namespace paddock
