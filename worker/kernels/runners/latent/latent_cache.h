// A view of one layer's entries.
#pragma once

#include "runners/batch.h"
#include "runtime/buffer.h"

namespace paddock {

// Each head has an entry for every `rate` positions, in the page of the last of them. A row that
// is to be stored has all the heads' values, and then their keys.
struct LatentCache {
  LatentCache(Slots pages, EntryForm form, int block_size, int heads, int rate, int window,
              int group)
      : pages(pages),
        form(form),
        block_size(block_size),
        heads(heads),
        rate(rate),
        window(window),
        group(group) {
    require(pages.count > 0 && block_size > 0 && heads > 0 && rate > 0 && window >= 0 && group >= 0,
            "a latent cache needs blocks and heads");
    require(form.value_size >= 0 && form.key_size >= 0 && width() > 0 &&
                (form.value_bits == 32 || form.value_bits == 16 || form.value_bits == 8),
            "the form of the entries is not valid");
    require(pages.is_aligned() && pages.bytes >= heads * slots() * entry_bytes(form),
            "the pages do not fit the entries");
  }

  int width() const { return heads * (form.value_size + form.key_size); }
  int slots() const { return divide_up(block_size, rate); }
  // How many entries are complete with this position.
  int count(int position) const { return (position + 1) / rate; }

  std::byte* entry(const Segment& segment, int index, int head = 0) const {
    const int position = (index + 1) * rate - 1;
    return pages.data + segment.tables[group][position / block_size] * pages.stride +
           (head * slots() + position % block_size / rate) * entry_bytes(form);
  }

  void store(const KernelSet& kernels, Place place, const float* row) const {
    if ((place.position + 1) % rate) return;
    for (int head = 0; head < heads; ++head) {
      kernels.latent.store(form, row + head * form.value_size,
                           row + heads * form.value_size + head * form.key_size,
                           entry(*place.segment, place.position / rate, head));
    }
  }

  const LatentKernel& kernel(const KernelSet& kernels) const {
    return form.value_bits == 32 ? kernels.latent.of_floats : kernels.latent.of_levels;
  }

  Slots pages;
  EntryForm form;
  int block_size, heads, rate, window, group;
};

// What a thread needs for a LatentTask.
struct LatentScratch {
  static LatentScratch& own() {
    thread_local LatentScratch scratch;
    return scratch;
  }

  Scratch<std::byte> memory;
  std::vector<const std::byte*> list;
};

}  // namespace paddock
