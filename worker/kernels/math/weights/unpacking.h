// From a block in any layout to a byte for each level, or to floats.
#pragma once

#include "math/weights/coded_blocks.h"
#include "math/weights/headers.h"
#include "math/weights/levels.h"

namespace paddock {
namespace {

template <Format kFormat>
void unpack_levels(const std::byte* lines, int groups, UnpackedBlock& to) {
  for (int group = 0; group < groups; ++group, lines += group_bytes(kFormat)) {
    PADDOCK_KEEP_LOOP for (int lane = 0; lane < kLanes; lane += kRegLanes) {
      const Levels<kFormat> levels{lines + 4 * lane};
      RegBits quads[kGroupQuads];
      PADDOCK_UNROLL for (int i = 0; i < kGroupQuads; ++i) quads[i] = levels.quad(i, 0);
      PADDOCK_UNROLL for (int i = 0; i < kGroupQuads; ++i) {
        store_bits(to.quads[group * kGroupQuads + i] + lane, quads[i]);
      }
    }
  }
}

// By Format, from int8.
constexpr decltype(&unpack_levels<Format::int8>) kUnpackers[] = {
    unpack_levels<Format::int8>, unpack_levels<Format::int6>,   unpack_levels<Format::int5>,
    unpack_levels<Format::int5>, unpack_levels<Format::int4>,   unpack_levels<Format::int4>,
    unpack_levels<Format::iq4>,  unpack_levels<Format::fp4>,    unpack_levels<Format::fp4>,
    unpack_levels<Format::int3>, unpack_levels<Format::offset2>};

void unpack(const Layout& layout, const std::byte* block, size_t stride, int panels, int groups,
            UnpackedBlock* to) {
  if (layout.format >= Format::coded) {
    const int index = static_cast<int>(layout.encoding) - static_cast<int>(Encoding::tq1_0);
    return kDecoders[index](layout, block, stride, panels, to);
  }
  read_scales(layout, block, stride, panels, to);
  const auto each = kUnpackers[static_cast<int>(layout.format) - static_cast<int>(Format::int8)];
  for (int panel = 0; panel < panels; ++panel) {
    each(block + panel * stride + layout.header_lines * kLineBytes, groups, to[panel]);
  }
}

void widen(const Layout& layout, const std::byte* block, int groups, FloatBlock& to) {
  const FormatInfo& info = info_of(layout.format);
  const bool is_fp8 = layout.format == Format::fp8;
  UnpackedBlock from;
  is_fp8 ? read_scales(layout, block, 0, 1, &from) : unpack(layout, block, 0, 1, groups, &from);
  for (int quad = 0; quad < groups * kGroupQuads; ++quad) {
    const int part = quad * info.parts / kGroupQuads;
    PADDOCK_KEEP_LOOP for (int lane = 0; lane < kLanes; lane += kRegLanes) {
      const Reg step = load_reg(from.steps[part] + lane);
      const Reg offset = info.has_offsets ? load_reg(from.offsets[part] + lane) : Reg{};
      PADDOCK_UNROLL for (int i = 0; i < 4; ++i) {
        const Reg level =
            is_fp8
                ? read_fp8(block + (layout.header_lines + quad) * kLineBytes, i, lane) * kFp8Factor
                : to_floats((load_bits(from.quads[quad] + lane) >> 8 * i & 255) - info.zero);
        store_reg(to.weights[4 * quad + i] + lane, level * step + offset);
      }
    }
  }
}

}  // namespace
}  // namespace paddock
