// run_package FILE                   list the inputs, outputs and weights
// run_package FILE --weight NAME     print a weight, with its scales if it is quantized
// run_package FILE INPUTS            run on a text file with a line "name dtype [shape] values..."
//                                    for each input, and print the outputs in the same way
#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>

#include "layerstack_package.h"

namespace {

void print(const std::string& name, const at::Tensor& tensor) {
  std::cout << name << ' ' << c10::getDtypeNames(tensor.scalar_type()).first << ' ' << tensor.sizes();
  std::cout << std::setprecision(tensor.scalar_type() == at::kFloat ? 9 : 17);
  auto values = tensor.to(at::kCPU, at::kDouble).contiguous();
  for (int64_t i = 0; i < values.numel(); ++i) std::cout << ' ' << values.data_ptr<double>()[i];
  std::cout << '\n';
}

void list(const char* role, const std::vector<layerstack::Entry>& entries) {
  for (const auto& [name, dtype, shape] : entries) {
    std::cout << role << ' ' << name << ' ' << dtype << ' ' << layerstack::spell(shape) << '\n';
  }
}

layerstack::Tensors read_inputs(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot open " + path);
  layerstack::Tensors inputs;
  for (std::string line; std::getline(file, line);) {
    if (line.empty()) continue;
    auto open = line.rfind(" ["), close = line.rfind(']'), space = line.rfind(' ', open - 1);
    if (open == line.npos || close == line.npos || space == line.npos) {
      throw std::runtime_error("expected \"name dtype [shape] values...\", not " + line);
    }
    auto name = line.substr(0, space), sizes = line.substr(open + 2, close - open - 2);
    std::replace(sizes.begin(), sizes.end(), ',', ';');
    auto values = at::empty(layerstack::detail::numbers(sizes), at::kDouble);
    std::istringstream numbers(line.substr(close + 1));
    for (int64_t i = 0; i < values.numel(); ++i) numbers >> values.data_ptr<double>()[i];
    if (std::string rest; !numbers || numbers >> rest) {
      throw std::runtime_error(name + " does not have one number for each element");
    }
    inputs[name] = values.to(layerstack::dtype_named(line.substr(space + 1, open - space - 1)));
  }
  return inputs;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> args(argv + 1, argv + argc);
  if (args.empty() || args.size() > 3 || (args.size() == 3 && args[1] != "--weight")) {
    std::cerr << "usage: run_package FILE [INPUTS | --weight NAME]\n";
    return 2;
  }
  layerstack::Package package(args[0]);
  if (args.size() == 1) {
    list("input", package.inputs());
    list("output", package.outputs());
    list("weight", package.weights());
  } else if (args.size() == 3) {
    auto weight = package.weight(args[2]);
    print("values", weight.values);
    if (weight.quantized()) {
      print("scale", weight.scale);
      print("zero_point", weight.zero_point);
    }
  } else {
    for (const auto& [name, tensor] : package.run(read_inputs(args[1]))) print(name, tensor);
  }
  return 0;
} catch (const c10::Error& error) {
  std::cerr << "error: " << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
