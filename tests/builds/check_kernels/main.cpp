// Checks every instruction set that the CPU offers against plain loops in double precision, on
// awkward shapes, and checks that batching changes no bit. For each set that passes, it prints its
// name and a digest of its float and quantized results, by which sets can be compared.
#include <cstring>

#include "checker.h"

using namespace paddock;

int main(int count, char** arguments) {
  const int threads = count > 1 && !std::strcmp(arguments[1], "--one-thread") ? 1 : 3;
  for (const InstructionSet& set : usable_instruction_sets()) {
    Runtime runtime(set.name, std::vector<std::vector<int>>(threads));
    uint64_t digests[2] = {};
    const Checker checker{runtime, digests};
    check_linear_layers(checker);
    if (threads > 1) runtime.pool.reshape({{}, {}});
    check_attention(checker);
    check_row_operations(checker);
    check_teams(checker, threads > 1);
    std::printf("%s %016lx %016lx\n", set.name.c_str(), digests[0], digests[1]);
  }
}
