// AMX linear layers. Panels already have the layout of a B tile, so weights are read in place.
//
// Tiles 0 to 3 are sums, for two halves of the rows by two panels; 4 and 5 are the halves' inputs,
// and 6 and 7 the panels' weights. A half always has sixteen rows, and those past the task's are
// ignored.
#include "isa/x86/avx512_registers.h"
#include "math/linear/float_linear.h"

namespace paddock {
namespace {

constexpr int kHalf = 16;

struct alignas(64) TileShapes {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

// For 32 inputs of so many bytes each.
constexpr TileShapes shapes_for(int value_bytes) {
  TileShapes shapes;
  for (int tile = 0; tile < 8; ++tile) {
    shapes.row_bytes[tile] = tile == 4 || tile == 5 ? kGroup * value_bytes : 64;
    shapes.rows[tile] = tile >= 6 ? kGroup * value_bytes / 4 : kHalf;
  }
  return shapes;
}

// Some compilers do not know which memory the tile instructions touch.
PADDOCK_INLINE void fence() { asm volatile("" ::: "memory"); }

template <class Product>
void multiply_on_tiles(const LinearTask& task) {
  static constexpr TileShapes kShapes = shapes_for(value_bits(Product::kFormat) / 8);
  fence();
  _tile_loadconfig(&kShapes);
  multiply<Product>(task);
  _tile_release();
}

constexpr int kPanels = 2;

// `Self` has multiply_tile(), for two panels.
template <class Self>
struct TileProduct {
  static constexpr int kRows = 2 * kHalf, kMinPanels = kPanels;

  static void multiply_rows(int rows, int panels, Tile tile) {
    for (; panels > 0; panels -= kPanels, tile.skip_panels(kPanels)) {
      if (panels == 1) tile.panel_stride = 0;  // it runs twice, and the second result is ignored
      Self::multiply_tile(rows, tile);
    }
  }

  static PADDOCK_INLINE void clear_sums() {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  static PADDOCK_INLINE void load_operands(const Tile& tile, const std::byte* input,
                                           const std::byte* weights, bool both_halves) {
    _tile_loadd(4, input, tile.input_stride);
    if (both_halves) _tile_loadd(5, input + kHalf * tile.input_stride, tile.input_stride);
    _tile_loadd(6, weights, 64);
    _tile_loadd(7, weights + tile.panel_stride, 64);
  }

  template <class Sum>
  static PADDOCK_INLINE void store_sums(Sum* sums, bool both_halves) {
    fence();
    _tile_stored(0, sums, kSlab * sizeof(Sum));
    _tile_stored(1, sums + kLanes, kSlab * sizeof(Sum));
    if (both_halves) {
      _tile_stored(2, sums + kHalf * kSlab, kSlab * sizeof(Sum));
      _tile_stored(3, sums + kHalf * kSlab + kLanes, kSlab * sizeof(Sum));
    }
    fence();
  }
};

struct Bf16Tiles : TileProduct<Bf16Tiles> {
  static constexpr Format kFormat = Format::bf16;
  static constexpr int kInputSlabBytes = kSlab * sizeof(uint16_t);
  static constexpr auto kPrepare = round_to_bf16;

  static void multiply_tile(int rows, Tile tile) {
    constexpr int kStepBytes = slab_bytes(kFormat) / 2;
    clear_sums();
    if (tile.resumes) {
      fence();
      _tile_loadd(0, tile.sums, kSlab * sizeof(float));
      _tile_loadd(1, tile.sums + kLanes, kSlab * sizeof(float));
      _tile_loadd(2, tile.sums + kHalf * kSlab, kSlab * sizeof(float));
      _tile_loadd(3, tile.sums + kHalf * kSlab + kLanes, kSlab * sizeof(float));
    }
    for (int step = 0; step < 2 * tile.slabs; ++step) {
      tile.prefetch<kPanels, kStepBytes>();
      load_operands(tile, tile.input + step * kInputSlabBytes / 2, tile.panels + step * kStepBytes,
                    rows > kHalf);
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      if (rows > kHalf) {
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
    }
    store_sums(tile.sums, rows > kHalf);
  }
};

template <class Product>
constexpr LinearKernel on_tiles() {
  LinearKernel kernel = kLinear<Product>;
  kernel.multiply = multiply_on_tiles<Product>;
  return kernel;
}

}  // namespace

constinit const LinearUpgrade kAmx = {.bf16 = on_tiles<Bf16Tiles>()};

}  // namespace paddock
