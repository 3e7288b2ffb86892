// Runs a packaged potential with no Python. docs/guide.md shows how to make one, and build this.
//
// Reads x, y and z for each atom from standard input. Prints the energy, and each atom's force.
#include <ATen/ops/eye.h>
#include <ATen/ops/tensor.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <iterator>
#include <vector>

int main(int argc, char** argv) {
  const std::vector<float> numbers(std::istream_iterator<float>(std::cin), {});
  if (argc != 2 || numbers.size() < 6 || numbers.size() % 3 != 0) {
    std::cerr << "usage: run_potential PACKAGE < the coordinates of two or more atoms\n";
    return 2;
  }
  const at::Tensor positions = at::tensor(numbers).view({-1, 3});
  const at::Tensor all_pairs = at::eye(positions.size(0)).eq(0).nonzero().t().contiguous();

  torch::inductor::AOTIModelPackageLoader potential(argv[1]);
  const std::vector<at::Tensor> results = potential.run({positions, all_pairs});

  std::cout << results[0].item<float>() << '\n';
  const auto forces = results[1].accessor<float, 2>();
  for (int64_t atom = 0; atom < forces.size(0); ++atom) {
    std::cout << forces[atom][0] << ' ' << forces[atom][1] << ' ' << forces[atom][2] << '\n';
  }
}
