// A Program's operations on what is kept for a whole sequence.
#include "runners/program.h"

namespace paddock {

States Program::view_states(const std::vector<Slots>& slices, const std::vector<int>& owners,
                            int parts, size_t part_floats) {
  runtime_.require_teams(owners);
  const States states(slices, owners, parts, part_floats);
  require(state_slots_ == 0 || state_slots_ == states.slots(),
          "the layers' numbers of slots differ");
  state_slots_ = states.slots();
  return states;
}

void Program::convolve(const Buffer& input, const Buffer& weights, const std::vector<Slots>& slices,
                       const Buffer& output, const std::vector<int>& owners) {
  require_rows(input, output, weights.width);
  require(weights.width <= input.width && weights.rows > 2, "the taps do not fit the input");
  const States states = view_states(slices, owners, divide_up(weights.width, kConvolvedChannels),
                                    size_t{kConvolvedChannels} * (weights.rows - 2));
  const ConvolutionOperands operands{input, weights, states, output};
  add_after_all_rows([=, this](Job&) { recurrent_.run(operands); });
}

States Program::view_heads(const Buffer& input, const DeltaShape& shape,
                           const std::vector<Slots>& slices, const std::vector<int>& owners,
                           const Buffer& output) {
  const int64_t key_heads = shape.key_heads, heads = shape.value_heads;
  require(key_heads > 0 && heads > 0 && heads % key_heads == 0 && shape.key_size > 0 &&
              shape.key_size <= kMaxStateKeys && heads * shape.value_size == output.width &&
              2 * key_heads * shape.key_size + output.width == input.width,
          "the heads do not fit the input");
  require_rows(input, output, output.width);
  return view_states(slices, owners, heads,
                     shape.key_size * round_up(shape.value_size, kStateColumns));
}

void Program::delta_rule(const Buffer& qkv, const Buffer& gates, const Buffer& decays,
                         DeltaShape shape, const std::vector<Slots>& slices, const Buffer& output,
                         const std::vector<int>& owners) {
  const States states = view_heads(qkv, shape, slices, owners, output);
  require(decays.width == shape.value_heads * shape.decays_a_head() && decays.rows == 2 &&
              gates.width == shape.value_heads + decays.width,
          "each value head needs its gates, a rate and its biases");
  require_rows(gates, output, output.width);
  const DeltaOperands operands{qkv, gates, decays, shape, states, output};
  add_after_all_rows([=, this](Job&) { recurrent_.run(operands); });
}

void Program::state_space(const Buffer& input, const Buffer& steps, const Buffer& constants,
                          DeltaShape shape, float least_step, float most_step,
                          const std::vector<Slots>& slices, const Buffer& output,
                          const std::vector<int>& owners) {
  require(steps.width == shape.value_heads && constants.width == steps.width && constants.rows == 3,
          "each head needs a step and three constants");
  require_rows(steps, output, output.width);
  const States states = view_heads(input, shape, slices, owners, output);
  const StateSpaceOperands operands{input,      steps,     constants, shape,
                                    least_step, most_step, states,    output};
  add_after_all_rows([=, this](Job&) { recurrent_.run(operands); });
}

}  // namespace paddock
