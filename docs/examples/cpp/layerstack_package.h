// Run a package that layerstack.export(..., native=True) wrote, by name. Needs only libtorch.
// Opening a package loads its compiled code, so open only files that you trust.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>
#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <optional>
#include <regex>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

namespace layerstack {

using Tensors = std::map<std::string, at::Tensor>;

// An input, an output or a weight. A size is a number, or an expression such as "2*s0 + 1".
struct Entry {
  std::string name, dtype;
  std::vector<std::string> shape;
};

// A weight. If it is quantized, it stands for (values - zero_point) * scale.
struct Weight {
  at::Tensor values, scale, zero_point;
  std::optional<int64_t> axis;  // The dim along which the scales differ, if there is just one.
  bool quantized() const { return scale.defined(); }
};

namespace detail {

using Row = std::vector<std::string>;

inline Row split(const std::string& text, char separator) {
  Row parts;
  for (size_t start = 0, end = 0; !text.empty() && end != std::string::npos; start = end + 1) {
    end = text.find(separator, start);
    parts.push_back(text.substr(start, end - start));
  }
  return parts;
}

inline std::vector<int64_t> numbers(const std::string& text) {
  std::vector<int64_t> result;
  for (const auto& part : split(text, ';')) result.push_back(std::stoll(part));
  return result;
}

inline std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw std::runtime_error(c10::str(parts...));
}

}  // namespace detail

inline at::ScalarType dtype_named(const std::string& name) {
  for (int i = 0; i < static_cast<int>(at::ScalarType::Undefined); ++i) {
    auto dtype = static_cast<at::ScalarType>(i);
    if (detail::dtype_name(dtype) == name) return dtype;
  }
  detail::fail("this libtorch has no dtype ", name);
}

inline std::string spell(const std::vector<std::string>& shape) {
  return "[" + c10::Join(", ", shape) + "]";
}

class Package {
 public:
  static constexpr int kFormatVersion = 1;

  explicit Package(const std::string& path) : archive_(path) {
    if (!archive_.hasRecord(kTable)) detail::fail(path, " was not written by layerstack.export");
    auto [data, size] = archive_.getRecord(kTable);
    for (const auto& line : detail::split({static_cast<const char*>(data.get()), size}, '\n')) {
      if (!line.empty()) read_row(detail::split(line, '\t'));
    }
    auto records = archive_.getAllRecords();
    auto is_compiled = [](const std::string& name) { return name.rfind("data/aotinductor/", 0) == 0; };
    if (std::none_of(records.begin(), records.end(), is_compiled)) {
      detail::fail(path, " has no compiled code: export it with native=True");
    }
    loader_ = std::make_unique<torch::inductor::AOTIModelPackageLoader>(path);
  }

  const std::vector<Entry>& inputs() const { return inputs_; }
  const std::vector<Entry>& outputs() const { return outputs_; }
  const std::vector<Entry>& weights() const { return weights_; }

  // Compiled code checks nothing, and would read out of bounds, so every input is checked here.
  Tensors run(const Tensors& given) {
    for (const auto& [name, tensor] : given) {
      if (!devices_.count(name)) detail::fail("unknown input ", name, "; ", expected());
    }
    std::vector<at::Tensor> flat;
    std::map<std::string, int64_t> symbols;
    for (const auto& input : inputs_) {
      auto found = given.find(input.name);
      if (found == given.end() || !found->second.defined()) {
        detail::fail("missing input ", input.name, "; ", expected());
      }
      check(input, found->second, symbols);
      flat.push_back(found->second.resolve_conj().resolve_neg().contiguous());
    }
    auto results = loader_->run(flat);
    for (size_t i = 0; i < flat.size(); ++i) {
      const auto& original = given.at(inputs_[i].name);
      if (written_.count(inputs_[i].name) && !original.is_same(flat[i])) original.copy_(flat[i]);
    }
    Tensors named;
    for (size_t i = 0; i < outputs_.size(); ++i) named[outputs_[i].name] = results.at(positions_[i]);
    return named;
  }

  // Read a weight from the file, onto the CPU.
  Weight weight(const std::string& name) {
    Weight result{stored(name), {}, {}, std::nullopt};
    if (auto found = quantized_.find(name); found != quantized_.end()) {
      const auto& row = found->second;
      result.scale = stored_or_number(row.at(2));
      result.zero_point = stored_or_number(row.at(3));
      if (!row.at(4).empty()) result.axis = std::stoll(row[4]);
    }
    return result;
  }

 private:
  static constexpr const char* kTable = "extra/layerstack.tsv";

  void read_row(const detail::Row& row) {
    const auto &kind = row.at(0), &name = row.at(1);
    auto entry = [&] { return Entry{name, row.at(2), detail::split(row.at(3), ';')}; };
    if (kind == "format" && std::stoi(name) > kFormatVersion) {
      detail::fail("the package has format ", name, ", and this header reads up to ", +kFormatVersion);
    } else if (kind == "size") {
      ranges_[name] = {std::stoll(row.at(2)), row.at(3).empty() ? INT64_MAX : std::stoll(row[3])};
    } else if (kind == "input") {
      inputs_.push_back(entry());
      devices_.emplace(name, at::Device(row.at(4)));
    } else if (kind == "output") {
      outputs_.push_back(entry());
      positions_.push_back(result_count_++);
    } else if (kind == "constant") {
      ++result_count_;
    } else if (kind == "written") {
      written_.insert(name);
    } else if (kind == "weight") {
      weights_.push_back(entry());
      stored_[name] = row;
    } else if (kind == "quantized") {
      quantized_[name] = row;
    }
  }

  std::string expected() const {
    std::vector<std::string> names;
    for (const auto& input : inputs_) names.push_back(input.name);
    return "the inputs are " + c10::Join(", ", names);
  }

  void check(const Entry& input, const at::Tensor& x, std::map<std::string, int64_t>& symbols) const {
    if (auto dtype = detail::dtype_name(x.scalar_type()); dtype != input.dtype) {
      detail::fail(input.name, " has dtype ", dtype, ", but must be ", input.dtype);
    }
    if (auto device = devices_.at(input.name).type(); x.device().type() != device) {
      detail::fail(input.name, " is on ", x.device(), ", but must be on ", device);
    }
    auto refuse = [&](const auto&... why) {
      detail::fail(input.name, " has shape ", x.sizes(), ", but must be ", spell(input.shape), why...);
    };
    if (x.dim() != static_cast<int64_t>(input.shape.size())) refuse();
    static const std::regex linear(R"((?:(\d+)\*)?([A-Za-z_]\w*)(?: \+ (-?\d+))?)");
    for (int64_t dim = 0; dim < x.dim(); ++dim) {
      const auto& size = input.shape[dim];
      std::smatch parts;
      if (size.find_first_not_of("0123456789") == std::string::npos) {
        if (std::stoll(size) != x.size(dim)) refuse();
      } else if (std::regex_match(size, parts, linear)) {
        int64_t factor = parts[1].matched ? std::stoll(parts[1]) : 1;
        int64_t scaled = x.size(dim) - (parts[3].matched ? std::stoll(parts[3]) : 0);
        std::string symbol = parts[2];
        int64_t value = scaled / factor, low = 0, high = INT64_MAX;
        if (ranges_.count(symbol)) std::tie(low, high) = ranges_.at(symbol);
        if (scaled % factor) refuse();
        if (value < low) refuse(" with ", symbol, " >= ", low);
        if (value > high) refuse(" with ", symbol, " <= ", high);
        int64_t earlier = symbols.emplace(symbol, value).first->second;
        if (earlier != value) refuse(", and an earlier size makes ", symbol, " = ", earlier);
      }
    }
  }

  at::Tensor stored(const std::string& name) {
    auto found = stored_.find(name);
    if (found == stored_.end()) detail::fail("no weight is named ", name);
    const auto& row = found->second;
    if (row.at(4).empty()) detail::fail(name, " is pickled, so only Python can read it");
    auto dtype = dtype_named(row[2]);
    auto [data, size] = archive_.getRecord(row[4]);
    auto flat = at::empty({static_cast<int64_t>(size / c10::elementSize(dtype))}, dtype);
    if (flat.numel()) std::memcpy(flat.data_ptr(), data.get(), flat.nbytes());
    return flat.as_strided(detail::numbers(row[3]), detail::numbers(row.at(5)), std::stoll(row.at(6)));
  }

  at::Tensor stored_or_number(const std::string& text) {
    return stored_.count(text) ? stored(text) : at::scalar_tensor(std::stod(text), at::kDouble);
  }

  caffe2::serialize::PyTorchStreamReader archive_;
  std::unique_ptr<torch::inductor::AOTIModelPackageLoader> loader_;
  std::vector<Entry> inputs_, outputs_, weights_;
  std::vector<size_t> positions_;  // Of each output among all that the compiled code returns.
  size_t result_count_ = 0;
  std::map<std::string, at::Device> devices_;
  std::map<std::string, std::pair<int64_t, int64_t>> ranges_;
  std::map<std::string, detail::Row> stored_, quantized_;
  std::set<std::string> written_;
};

}  // namespace layerstack
