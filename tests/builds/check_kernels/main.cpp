// Checks every instruction set that the CPU offers against plain loops in double precision, on
// awkward shapes, and checks that batching changes no bit. For each set that passes, it prints its
// name and a digest of its float and quantized results, by which sets can be compared.
//
//   check_kernels [--one-thread] [SET TO NAME ONLY...]
#include <set>

#include "checker.h"

using namespace paddock;

int main(int count, char** arguments) {
  const std::set<std::string> given(arguments + 1, arguments + count);
  const int threads = given.contains("--one-thread") ? 1 : 3;
  for (const InstructionSet& set : usable_instruction_sets()) {
    if (given.contains(set.name)) {
      std::puts(set.name.c_str());
      continue;
    }
    Runtime runtime(set.name, std::vector<std::vector<int>>(threads));
    uint64_t digests[2] = {};
    const Checker checker{runtime, digests};
    check_linear_layers(checker);
    if (threads > 1) runtime.pool.reshape({{}, {}});
    check_attention(checker);
    check_latent(checker);
    check_row_operations(checker);
    check_teams(checker, threads > 1);
    std::printf("%s %016lx %016lx\n", set.name.c_str(), digests[0], digests[1]);
  }
}
