// Linear layers on integer weights. Inputs are quantized too, in groups that belong to one token.
// Each part of a group has a dot product that is exact, and those are summed in f32, in order. So
// it changes no bit whether levels are read in place or unpacked first.
#pragma once

#include "math/linear/blocks.h"
#include "math/linear/dots.h"

namespace paddock {
namespace {

template <Correction kCorrection>
PADDOCK_INLINE Reg add_part(Reg sum, RegBits dots, Reg steps, Reg input_scales) {
  if constexpr (kCorrection == Correction::as_float) {
    // Two operations in place of three. A step's product with the magic is exact.
    return multiply_add(scale_and_shift((Reg)dots, steps, steps * -kRoundingMagic), input_scales,
                        sum);
  } else {
    return multiply_add(to_floats(dots), steps * input_scales, sum);
  }
}

// With 512 bits, a tile of half the width that keeps its f32 sums in registers too is 15% faster.
constexpr int integer_tile_width(int rows) {
  return tile_width(kAccumulators >= 24 ? 2 * rows : rows);
}

// What a group is cut into. Inputs may have more parts than weights have steps.
struct GroupForm {
  int parts, steps;
  bool has_offsets;
};

// The registers hold one part's integers, and the sums if there is room. kLines is any format that
// has such lines.
template <class Dot, GroupForm kForm, Format kLines, bool kArranged, int kCount, int kWidth>
__attribute__((noinline)) void multiply_block(const BlockTile& given) {
  constexpr int kParts = kForm.parts;
  constexpr bool kHasOffsets = kForm.has_offsets;
  using Group = InputGroup<typename Dot::Value, kParts, kHasOffsets>;
  using SumLayout = typename Dot::Layout;
  constexpr int kQuads = kGroupQuads / kParts, kWide = kWidth * kRegs;
  constexpr bool kIsFull = kFewRegisters || kCount * kWide > 8;
  constexpr bool kHoldsSums = 2 * kCount * kWidth <= kAccumulators;
  BlockTile tile = given;
  Operands<Group, Levels<kLines, kIsFull>, kArranged> at{
      {tile.values, tile.value_stride}, tile.input, tile.input_stride};
  const float* steps = tile.scales->steps[0];
  Vec held[kCount][kWidth];
  if constexpr (kHoldsSums) load_tile(held, tile.sums, kSlab);
  PADDOCK_KEEP_LOOP for (int group = 0; group < tile.groups; ++group) {
    tile.prefetch<kWidth>();
    PADDOCK_UNROLL for (int part = 0; part < kParts; ++part) {
      RegBits dots[kCount][kWide];
      Dot::template dot<kQuads>(dots, at, part * kQuads);
      PADDOCK_UNROLL for (int reg = 0; reg < kWide; ++reg) {
        const float* own =
            steps + reg / kRegs * sizeof(UnpackedBlock) / sizeof(float) + reg % kRegs * kRegLanes;
        const Reg step = load_reg(own);
        const Reg offset = kHasOffsets ? load_reg(own + 2 * kBlockGroups * kLanes) : Reg{};
        PADDOCK_UNROLL for (int r = 0; r < kCount; ++r) {
          float* place = tile.sums + r * kSlab + reg * kRegLanes;
          Reg& sum = held[r][reg / kRegs].reg[reg % kRegs];
          sum = add_part<Dot::kCorrection>(
              kHoldsSums ? sum : load_reg(place), dots[r][reg],
              SumLayout::by_output(r, kCount, step),
              SumLayout::by_row(
                  r, kCount, PADDOCK_LAMBDA(int i) { return at.row(i).scales[part] - Reg{}; }));
          if constexpr (kHasOffsets) {
            const auto total = PADDOCK_LAMBDA(int i) { return at.row(i).totals[part] - Reg{}; };
            add_product(sum, SumLayout::by_output(r, kCount, offset),
                        SumLayout::by_row(r, kCount, total));
          }
          if constexpr (!kHoldsSums) store_reg(place, sum);
        }
      }
      if (kForm.steps == kParts || part) steps += kLanes;
      // Or the compiler would try to keep the sums.
      if constexpr (!kHoldsSums) asm volatile("" : : "r"(tile.sums) : "memory");
    }
    at.input += sizeof(Group);
    at.lines += group_bytes(kLines);
  }
  if constexpr (kHoldsSums) store_tile(tile.sums, kSlab, held);
}

// With few registers, a lone row holds its inputs there, and so loads each line of weights once.
template <class Dot, GroupForm kForm, Format kLines>
__attribute__((noinline)) void multiply_row(const BlockTile& given, int panels) {
  constexpr int kParts = kForm.parts, kQuads = kGroupQuads / kParts;
  constexpr bool kHasOffsets = kForm.has_offsets;
  BlockTile tile = given;
  const auto* row = reinterpret_cast<const InputGroup<int8_t, kParts, kHasOffsets>*>(tile.input);
  RowOperands<Levels<kLines>, kParts> at;
  PADDOCK_KEEP_LOOP for (int group = 0; group < tile.groups; ++group, ++row) {
    panels == kStreams ? tile.prefetch<kStreams>() : tile.prefetch<2>();
    PADDOCK_UNROLL for (int i = 0; i < kGroupQuads; ++i) {
      at.quads[i] = broadcast_bits(row->values + 4 * i);
    }
    PADDOCK_KEEP_LOOP for (int v = 0; v < panels; ++v) {
      PADDOCK_UNROLL for (int lane = 0; lane < kLanes; lane += kRegLanes) {
        at.lines = tile.values + v * tile.value_stride + group * group_bytes(kLines) + 4 * lane;
        const UnpackedBlock& scales = tile.scales[v];
        Reg sum = load_reg(tile.sums + v * kLanes + lane);
        PADDOCK_UNROLL for (int part = 0; part < kParts; ++part) {
          at.corrections[part] = broadcast_bits(row->corrections + part);
          RegBits dots[1][1];
          Dot::template dot<kQuads>(dots, at, part * kQuads);
          const int index = group * kForm.steps + part % kForm.steps;
          sum = add_part<Dot::kCorrection>(sum, dots[0][0], load_reg(scales.steps[index] + lane),
                                           row->scales[part] - Reg{});
          if constexpr (kHasOffsets) {
            add_product(sum, load_reg(scales.offsets[index] + lane), row->totals[part] - Reg{});
          }
        }
        store_reg(tile.sums + v * kLanes + lane, sum);
      }
    }
  }
}

template <class Dot, Format kFormat>
struct Quantized {
  static constexpr FormatInfo kInfo = info_of(kFormat);
  static constexpr bool kIsCoded = kFormat >= Format::coded;
  using Layout = typename Dot::Layout;
  using Value = typename Dot::Value;
  static constexpr int kRows = kTileRows;
  // Short sums take coarser inputs. That shows only beside int8 weights, where a scale for each
  // half of a group more than makes up for it.
  static constexpr bool kHalves =
      kFormat == Format::int8 && Dot::kCorrection == Correction::in_halves;
  static constexpr GroupForm kForm = {kHalves ? 2 : kInfo.parts, kInfo.parts, kInfo.has_offsets};
  static constexpr int kInputSlabBytes =
      kSlab / kGroup * sizeof(InputGroup<Value, kForm.parts, kInfo.has_offsets>);
  static constexpr auto kPrepare = quantize_inputs < Value, kForm.parts, kInfo.has_offsets,
                        Dot::kIsSigned ? 0 : kInfo.zero, Dot::kCorrection > ;
  static constexpr auto multiply = multiply_blocks<Quantized>;

  // Each format has kernels for whole tiles only, which keeps their number down.
  static bool unpacks(int rows, int shortest, int panels) {
    if (kFormat == Format::int8 && !Dot::kArranges) return false;
    return kIsCoded || rows >= Dot::kRowsToUnpack ||
           (rows > 1 && panels % integer_tile_width(shortest));
  }

  static void arrange(UnpackedBlock& block, int groups) {
    if constexpr (Dot::kArranges) {
      for (int quad = 0; quad < groups * kGroupQuads; quad += 2) {
        PADDOCK_UNROLL for (int lane = 0; lane < kLanes; lane += kRegLanes) {
          RegBits first = load_bits(block.quads[quad] + lane);
          RegBits second = load_bits(block.quads[quad + 1] + lane);
          Dot::arrange(first, second);
          store_bits(block.quads[quad] + lane, first);
          store_bits(block.quads[quad + 1] + lane, second);
        }
      }
    }
  }

  static void multiply_tile(int rows, int panels, bool is_unpacked, const BlockTile& tile) {
    if constexpr (!kIsCoded && Dot::kRowsToUnpack > 1) {
      if (!is_unpacked) return read<kFormat, false>(rows, panels, tile);
    }
    read<Format::int8, Dot::kArranges>(rows, panels, tile);
  }

  template <Format kLines, bool kArranged>
  static PADDOCK_INLINE void read(int rows, int panels, const BlockTile& tile) {
    constexpr bool kHasRest = kLines == Format::int8 && kArranged == Dot::kArranges;
    constexpr bool kHoldsRow = kFewRegisters && sizeof(Value) == 1;
    if constexpr (kHoldsRow) {
      if (rows == 1) return multiply_row<Dot, kForm, kLines>(tile, panels);
    }
    across_panels<integer_tile_width, kHasRest>(
        rows, panels, tile, []<int kCount, int kWidth>(const BlockTile& own) {
          if constexpr (kCount > 1 || !kHoldsRow) {
            multiply_block<Dot, kForm, kLines, kArranged, kCount, kWidth>(own);
          }
        });
  }
};

// A narrow format's levels are below 64.
template <class WideDot, class NarrowDot, int kIndex = static_cast<int>(Format::int8)>
constexpr LinearKernels with_integers(LinearKernels kernels = {}) {
  if constexpr (kIndex == kFormatCount) {
    return kernels;
  } else {
    constexpr auto kFormat = static_cast<Format>(kIndex);
    if constexpr (info_of(kFormat).zero == 128) {
      kernels.by_format[kIndex] = kLinear<Quantized<WideDot, kFormat>>;
    } else if constexpr (!info_of(kFormat).zero && requires { typename NarrowDot::WithoutZero; }) {
      kernels.by_format[kIndex] = kLinear<Quantized<typename NarrowDot::WithoutZero, kFormat>>;
    } else {
      kernels.by_format[kIndex] = kLinear<Quantized<NarrowDot, kFormat>>;
    }
    return with_integers<WideDot, NarrowDot, kIndex + 1>(kernels);
  }
}

}  // namespace
}  // namespace paddock
