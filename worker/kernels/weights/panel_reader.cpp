#include "weights/panel_reader.h"

#include <algorithm>

#include "math/number_formats.h"
#include "math/unaligned.h"

namespace paddock {
namespace {

// Eight bits a value, and an f32 scale for each group.
constexpr size_t kMostBlockBytes = kBlockGroups * (8 + 1) * kLineBytes;

// Copies part of a row into one lane of a panel, kBytes at a time.
template <size_t kBytes>
void scatter(Bytes row, size_t row_bytes, std::byte* lane) {
  size_t at = 0;
  for (; at + kBytes <= row_bytes; at += kBytes) std::memcpy(lane + at * kLanes, row + at, kBytes);
  if (at < row_bytes) std::memcpy(lane + at * kLanes, row + at, row_bytes - at);
}

}  // namespace

PanelReader::PanelReader(const PackingKernels& kernels, const StoredMatrix& matrix, int inputs,
                         int first_output, int first_lane, int lanes)
    : kernels_(kernels), matrix_(matrix), inputs_(inputs), first_lane_(first_lane), lanes_(lanes) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const int output = first_output + std::clamp(lane - first_lane, 0, lanes - 1);
    rows_[lane] = matrix.stored_row(output);
    starts_[lane] = matrix.row_start(output, inputs);
  }
}

int PanelReader::groups_from(int first) const {
  return std::min(kBlockGroups, (inputs_ - first + kGroup - 1) / kGroup);
}

void PanelReader::copy_own_lanes(const void* from, size_t bytes, size_t lane_bytes,
                                 void* to) const {
  for (size_t at = first_lane_ * lane_bytes; at < bytes; at += kLanes * lane_bytes) {
    std::memcpy(static_cast<std::byte*>(to) + at, static_cast<Bytes>(from) + at,
                lanes_ * lane_bytes);
  }
}

void PanelReader::copy(int first, std::byte* block) const {
  if (matrix_.holds_floats()) return copy_floats(first, block);
  if (lanes_ == kLanes) return pack(first, block);
  alignas(64) std::byte all[kMostBlockBytes];
  pack(first, all);
  const Format format = matrix_.layout.format;
  const size_t header = matrix_.layout.header_lines * kLineBytes;
  copy_own_lanes(all, header, 4, block);
  copy_own_lanes(all + header, groups_from(first) * group_bytes(format),
                 format == Format::fp8 ? 2 : 4, block + header);
}

void PanelReader::widen(int first, FloatBlock& to) const {
  FloatBlock all;
  FloatBlock& floats = lanes_ == kLanes ? to : all;
  const int groups = groups_from(first);
  if (matrix_.holds_floats()) {
    for (int at = 0; at < groups * kGroup; at += kGroup)
      widen_floats(first + at, floats.weights[at]);
  } else {
    alignas(64) std::byte block[kMostBlockBytes];
    pack(first, block);
    Layout layout = matrix_.layout;
    layout.grid = matrix_.grid.data();
    kernels_.widen(layout, block, groups, floats);
  }
  if (lanes_ < kLanes) copy_own_lanes(&all, groups * kGroup * kLineBytes, 4, &to);
}

void PanelReader::widen_floats(int first, float* lines) const {
  const size_t size = form_of(matrix_.encoding).bytes;
  const int count = std::min(kGroup, inputs_ - first);
  std::byte padded[kLanes][kGroup * sizeof(float)];
  Bytes rows[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    rows[lane] = starts_[lane] + first * size;
    __builtin_prefetch(rows[lane] + kBlock * size, 0, 2);
    if (count == kGroup) continue;
    std::ranges::fill(padded[lane], std::byte{0});
    std::memcpy(padded[lane], rows[lane], count * size);
    rows[lane] = padded[lane];
  }
  kernels_.transpose_group(rows, matrix_.layout.format, lines);
}

void PanelReader::copy_floats(int first, std::byte* block) const {
  const size_t size = form_of(matrix_.encoding).bytes;
  const bool by_words = matrix_.encoding != Encoding::f16;  // bf16 lies in pairs
  for (int lane = first_lane_; lane < first_lane_ + lanes_; ++lane) {
    (by_words ? scatter<4> : scatter<2>)(starts_[lane] + size * first,
                                         size * std::min(kBlock, inputs_ - first),
                                         block + (by_words ? 4 : 2) * lane);
  }
}

void PanelReader::pack(int first, std::byte* block) const {
  PanelWords words;
  matrix_.is_in_panels ? copy_words(first, words) : turn_blocks(first, words);
  auto* header = reinterpret_cast<uint32_t*>(block);
  has_scales_apart(matrix_.encoding) ? copy_header(first, header)
                                     : gather_header(words, groups_from(first), header);
  kernels_.pack_values(matrix_.encoding, words, groups_from(first),
                       block + matrix_.layout.header_lines * kLineBytes);
}

void PanelReader::turn_blocks(int first_input, PanelWords& to) const {
  const BlockForm form = form_of(matrix_.encoding);
  const int blocks = groups_from(first_input) * kGroup / form.weights;
  const int whole = form.bytes / 4, odd = form.bytes % 4;
  const size_t first = size_t{1} * first_input / form.weights * form.bytes;
  for (int lane = 0; lane < kLanes; lane += 4) {
    Bytes rows[4];
    for (int i = 0; i < 4; ++i) {
      rows[i] = starts_[lane + i] + first;
      for (int at = 0; at < blocks * form.bytes; at += 64) __builtin_prefetch(rows[i] + at + 384);
    }
    for (int block = 0; block < blocks; ++block) {
      const auto words = to.words + block * words_of(form.bytes);
      const int start = block * form.bytes;
      for (int next = 0; next < whole; next += 4) {
        const int word = std::min(next, whole - 4), at = start + form.lead + 4 * word;
        transpose_square({rows[0] + at, rows[1] + at, rows[2] + at, rows[3] + at},
                         reinterpret_cast<std::byte*>(words[word] + lane), sizeof words[0]);
      }
      for (int i = 0; odd && i < 4; ++i) {
        words[whole][lane + i] = read<uint16_t>(rows[i] + start + (form.lead ? 0 : 4 * whole));
      }
    }
  }
}

void PanelReader::copy_words(int first_input, PanelWords& to) const {
  const size_t each = words_of(form_of(matrix_.encoding).bytes);
  const size_t first = first_input / kGroup * each * kLineBytes;
  const size_t words = groups_from(first_input) * each;
  bool is_whole_panel = true;
  for (int lane = 0; lane < kLanes; ++lane)
    is_whole_panel &= starts_[lane] == starts_[0] + 4 * lane;
  if (is_whole_panel) return void(std::memcpy(to.words, starts_[0] + first, words * kLineBytes));
  for (size_t word = 0; word < words; ++word) {
    for (int lane = 0; lane < kLanes; ++lane) {
      to.words[word][lane] = read<uint32_t>(starts_[lane] + first + word * kLineBytes);
    }
  }
}

// The scales of each stored block, one after another.
void PanelReader::gather_header(const PanelWords& from, int groups, uint32_t* header) const {
  const BlockForm form = form_of(matrix_.encoding);
  const int each = words_of(form.bytes), lines = matrix_.layout.header_lines;
  const uint32_t mask = ~0u >> 8 * std::max(0, 4 - form.scale_bytes);
  std::fill_n(header, lines * kLanes, 0);
  for (int block = 0; block < groups * kGroup / form.weights; ++block) {
    for (int word = 0; word < words_of(form.scale_bytes); ++word) {
      const uint32_t* __restrict scales =
          from.words[block * each + (form.scales_at / 4 + word) % each];
      const int at = block * form.scale_bytes + 4 * word;
      uint32_t* __restrict line = header + at / 4 * kLanes;
      for (int lane = 0; lane < kLanes; ++lane) line[lane] |= (scales[lane] & mask) << at % 4 * 8;
    }
  }
  if (matrix_.encoding == Encoding::nvfp4) {
    std::fill_n(header + (lines - 1) * kLanes, kLanes, bits_of(matrix_.factor));
  }
}

void PanelReader::copy_header(int first, uint32_t* header) const {
  const WordTable& table = matrix_.headers;
  const int lines = matrix_.layout.header_lines;
  for (int line = 0; line < lines; ++line) {
    const uint32_t* column = table.words + (first / kBlock * lines + line) * table.column_stride;
    for (int lane = 0; lane < kLanes; ++lane) *header++ = column[rows_[lane] * table.row_stride];
  }
}

}  // namespace paddock
