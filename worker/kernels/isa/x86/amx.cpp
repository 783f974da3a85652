// Linear layers and attention on AMX. Every product is of bf16, on tiles of full depth, for one row
// as for many: no vector instruction is sure to give a tile's bits.
#include "isa/x86/amx_attention.h"
#include "isa/x86/amx_tiles.h"
#include "isa/x86/amx_weights.h"
#include "math/linear/bf16_linear.h"

namespace paddock {
namespace {

// The first tile of rows unpacks a chunk as it goes, so that vector and tile units work together.
template <Format kWeights>
class OnTiles {
  static constexpr bool kInPlace = kWeights == Format::bf16;
  // A tile cannot load what is still in the store buffer, so unpacking runs some groups ahead.
  static constexpr int kLead = 2;

 public:
  static constexpr int kRows = TileRegisters::kMostRows;
  static constexpr int kPanels = TileRegisters::kPanels;
  static constexpr int kChunkSlabs = kChunkBytes / kPanels / slab_bytes(Format::bf16);
  static constexpr int kInputSlabBytes = kSlab * sizeof(uint16_t);
  static constexpr auto kPrepare = round_to_bf16;
  static constexpr int look_ahead(int) { return kLookAhead + kLead * group_bytes(kWeights); }

  static void multiply(const LinearTask& task) { multiply_in_chunks<OnTiles>(task); }

  OnTiles(const LinearTask& task, int rows)
      : layout_(*task.layout), reader_(*task.reader), registers_(rows) {}

  void multiply_rows(int, int panels, Tile tile) {
    const int groups = 2 * tile.slabs;
    const std::byte* next = tile.panels;
    const auto unpack = PADDOCK_LAMBDA(int group) {
      if constexpr (!kInPlace) {
        if (is_unpacked || group >= groups) return;
        if (has_headers(kWeights) && group % kBlockGroups == 0) {
          kWeights >= Format::coded
              ? reader_.unpack(layout_, next, tile.panel_stride, panels, kBlockGroups, read_)
              : reader_.read_scales(layout_, next, tile.panel_stride, panels, read_);
          next += layout_.header_lines * kLineBytes;
        }
        PADDOCK_KEEP_LOOP for (int v = 0; v < panels; ++v) {
          unpack_group<kWeights>(next + v * tile.panel_stride, read_[v], group % kBlockGroups,
                                 unpacked_[group][v]);
        }
        next += group_bytes(kWeights);
      }
    };
    const auto weights = PADDOCK_LAMBDA(int group, int v)->const void* {
      if (!kInPlace) return unpacked_[group][v];
      return tile.panels + v * tile.panel_stride + group * TileRegisters::kPanelBytes;
    };
    if (panels == 1) tile.panel_stride = 0;  // so that no other panel is prefetched
    tile.resumes ? registers_.load_sums(tile.sums, kSlab, panels) : registers_.clear_sums();
    PADDOCK_KEEP_LOOP for (int group = -kLead; group < groups; ++group) {
      unpack(group + kLead);
      if (group < 0) continue;
      if (group % kBlockGroups == 0) {
        for (int line = 0; line < layout_.header_lines; ++line)
          tile.prefetch<kPanels, kLineBytes>();
      }
      tile.prefetch<kPanels, group_bytes(kWeights)>();
      registers_.add<true>(tile.input + group * TileRegisters::kRowBytes, tile.input_stride,
                           weights(group, 0), panels > 1 ? weights(group, 1) : nullptr);
    }
    registers_.store_sums(tile.sums, kSlab, panels);
    is_unpacked = true;
  }

  bool is_unpacked = false;

 private:
  const Layout& layout_;
  const BlockReader& reader_;
  TileRegisters registers_;
  UnpackedBlock read_[kPanels];
  RegBits unpacked_[kInPlace ? 1 : 2 * kChunkSlabs][kPanels][kGroup / 2];
};

// f32 weights are asked for to be exact, and keep their vector kernel.
template <int kIndex = 0>
constexpr LinearKernels on_tiles(LinearKernels kernels = {}) {
  if constexpr (kIndex == kFormatCount) {
    return kernels;
  } else {
    constexpr auto kFormat = static_cast<Format>(kIndex);
    if constexpr (kFormat != Format::f32) kernels.by_format[kIndex] = kLinear<OnTiles<kFormat>>;
    return on_tiles<kIndex + 1>(kernels);
  }
}

}  // namespace

constinit const Upgrade kAmx = {.linear = on_tiles(), .attention = kBf16Attention<TileMultiplier>};

}  // namespace paddock
