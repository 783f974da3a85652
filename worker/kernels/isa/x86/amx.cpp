// Linear layers and attention on AMX. Every product is of bf16, on tiles of full depth, for one row
// as for many: no vector instruction is sure to give a tile's bits.
#include "isa/x86/amx_tiles.h"
#include "isa/x86/amx_weights.h"
#include "math/attention/bf16_attention.h"

namespace paddock {
namespace {

// The first tile of rows unpacks a chunk as it goes, so that vector and tile units work together.
template <Format kWeights>
class OnTiles {
  static constexpr bool kInPlace = kWeights == Format::bf16;
  // A tile cannot load what is still in the store buffer, so unpacking runs some groups ahead.
  static constexpr int kLead = 2;

 public:
  static constexpr Format kFormat = kWeights;
  static constexpr int kRows = TileRegisters::kMostRows;
  static constexpr int kPanels = TileRegisters::kPanels;
  static constexpr int kChunkSlabs = kChunkBytes / kPanels / slab_bytes(Format::bf16);
  static constexpr int kInputSlabBytes = kSlab * sizeof(uint16_t);
  static constexpr auto kPrepare = round_to_bf16;
  static constexpr int look_ahead(int) { return kLookAhead + kLead * group_bytes(kFormat); }

  static void multiply(const LinearTask& task) { multiply_in_chunks<OnTiles>(task); }

  explicit OnTiles(int rows) : registers_(rows) {}

  void multiply_rows(int, int panels, Tile tile) {
    const int groups = 2 * tile.slabs;
    const auto unpack = PADDOCK_LAMBDA(int group) {
      if constexpr (!kInPlace) {
        if (is_unpacked || group >= groups) return;
        PADDOCK_KEEP_LOOP for (int v = 0; v < panels; ++v) {
          unpack_group<kFormat>(tile.panels + v * tile.panel_stride, group, unpacked_[group][v]);
        }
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
      if (group % 2 == 0) tile.prefetch<kPanels, header_bytes(kFormat)>();
      tile.prefetch<kPanels, group_bytes(kFormat)>();
      registers_.add<true>(tile.input + group * TileRegisters::kRowBytes, tile.input_stride,
                           weights(group, 0), panels > 1 ? weights(group, 1) : nullptr);
    }
    registers_.store_sums(tile.sums, kSlab, panels);
    is_unpacked = true;
  }

  bool is_unpacked = false;

 private:
  TileRegisters registers_;
  RegBits unpacked_[kInPlace ? 1 : 2 * kChunkSlabs][kPanels][kGroup / 2];
};

class TileMultiplier {
 public:
  static constexpr int kRows = TileRegisters::kMostRows, kPanels = TileRegisters::kPanels;
  explicit TileMultiplier(int rows) : registers_(rows) {}

  void multiply(int, int panels, const PairProduct& product) {
    registers_.clear_sums();
    for (int i = 0; i < 2 * product.pairs; i += kGroup) {
      alignas(64) std::byte padded[kPanels][TileRegisters::kPanelBytes];
      const void* weights[kPanels] = {};
      for (int v = 0; v < panels; ++v) {
        weights[v] = product.panels[v] + i * kLanes;
        if (i + kGroup <= 2 * product.pairs) continue;
        // What follows half a group may be NaN.
        __builtin_memset(padded[v], 0, sizeof padded[v]);
        weights[v] = __builtin_memcpy(padded[v], weights[v], sizeof padded[v] / 2);
      }
      registers_.add<false>(product.rows + i, product.row_stride * sizeof(uint16_t), weights[0],
                            weights[1]);
    }
    registers_.store_sums(product.sums, product.sum_stride, panels);
  }

 private:
  TileRegisters registers_;
};

}  // namespace

// f32 weights are asked for to be exact, and keep their vector kernel.
constinit const Upgrade kAmx = {.bf16 = kLinear<OnTiles<Format::bf16>>,
                                .f16 = kLinear<OnTiles<Format::f16>>,
                                .int8 = kLinear<OnTiles<Format::int8>>,
                                .int4 = kLinear<OnTiles<Format::int4>>,
                                .offset4 = kLinear<OnTiles<Format::offset4>>,
                                .fp4 = kLinear<OnTiles<Format::fp4>>,
                                .attention = kBf16Attention<TileMultiplier>};

}  // namespace paddock
