#include "kernels/cuda/nvrtc.h"

#include <c10/core/Device.h>
#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <memory>

namespace anf::kernels::cuda {
namespace {

namespace fs = std::filesystem;

// Two folders above torch/lib, which holds this function of c10.
fs::path site_packages() {
  Dl_info c10{};
  dladdr(reinterpret_cast<void*>(&c10::DeviceTypeName), &c10);
  return fs::path(c10.dli_fname != nullptr ? c10.dli_fname : "").parent_path() / "../..";
}

std::vector<std::string> candidates() {
  std::vector<std::string> files = {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"};
  for (const std::string& file : files) {
    if (dlopen(file.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr) return {file};
  }
  for (const char* wheel : {"cu13/lib/libnvrtc.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"}) {
    const fs::path file = site_packages() / "nvidia" / wheel;
    std::error_code absent;
    // NVRTC asks for its built-ins by name alone, so they must be loaded already.
    for (const fs::path& sibling : fs::directory_iterator(file.parent_path(), absent)) {
      if (sibling.filename().string().starts_with("libnvrtc-builtins.so")) {
        dlopen(sibling.c_str(), RTLD_NOW | RTLD_LOCAL);
      }
    }
    files.push_back(file);
  }
  return files;
}

}  // namespace

Library open_nvrtc() { return open_library(candidates()); }

Nvrtc::Nvrtc(const Library& library) {
  find(library, "nvrtcCreateProgram", create_);
  find(library, "nvrtcCompileProgram", compile_);
  find(library, "nvrtcDestroyProgram", destroy_);
  find(library, "nvrtcGetProgramLogSize", log_size_);
  find(library, "nvrtcGetProgramLog", log_);
  find(library, "nvrtcGetCUBINSize", code_size_);
  find(library, "nvrtcGetCUBIN", code_);
  find(library, "nvrtcGetPTXSize", ptx_size_);
  find(library, "nvrtcGetPTX", ptx_);
  find(library, "nvrtcGetNumSupportedArchs", count_architectures_);
  find(library, "nvrtcGetSupportedArchs", list_architectures_);
  find(library, "nvrtcGetErrorString", describe_);
}

int Nvrtc::nearest_architecture(int architecture) const {
  int count = 0;
  std::vector<int> known(count_architectures_(&count) == 0 ? count : 0);
  if (!known.empty() && list_architectures_(known.data()) != 0) known.clear();
  std::erase_if(known, [&](int x) { return x > architecture; });
  if (known.empty())
    throw Unavailable("NVRTC has no code for the architecture " + std::to_string(architecture));
  return std::ranges::max(known);
}

std::string Nvrtc::compile(const std::string& source, int architecture) const {
  const auto check = [&](int status, const std::string& log = "") {
    if (status != 0) throw Unavailable(describe_(status) + (log.empty() ? "" : ": " + log));
  };
  Program program = nullptr;
  check(create_(&program, source.c_str(), "anf.cu", 0, nullptr, nullptr));
  const std::unique_ptr<Program, int (*)(Program*)> owner(&program, destroy_);
  const auto read = [&](auto size_of, auto copy) {
    size_t size = 0;
    check(size_of(program, &size));
    std::string bytes(size, '\0');
    check(copy(program, bytes.data()));
    return bytes;
  };
  const int nearest = nearest_architecture(architecture);
  const bool is_known = nearest == architecture;
  const std::string target = std::string("--gpu-architecture=") + (is_known ? "sm_" : "compute_") +
                             std::to_string(nearest);
  // No contraction: a recomputed value must have the bits that it had before.
  const std::array options = {target.c_str(), "--std=c++17", "--fmad=false"};
  if (const int status = compile_(program, options.size(), options.data())) {
    const std::string log = read(log_size_, log_);
    check(status, log.substr(0, log.find('\0')));
  }
  return is_known ? read(code_size_, code_) : read(ptx_size_, ptx_);
}

}  // namespace anf::kernels::cuda
