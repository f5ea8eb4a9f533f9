// The macros with which a [torch] project registers its operators.
//
// Their namespace is the build's id, which changes with every edit. Where the sources pass
// TORCH_EXTENSION_NAME to these macros and use it nowhere else, it stays undefined and the id comes
// from a file that is linked in, so that an edit recompiles only the edited source.
#pragma once

#define RIDGELINE_PASTE(a, b) a##b
#define RIDGELINE_QUOTE(a) #a
#define CONCAT(a, b) RIDGELINE_PASTE(a, b)
#define STRINGIFY(a) RIDGELINE_QUOTE(a)

extern "C" __attribute__((visibility("hidden"))) const char ridgeline_namespace[];

namespace ridgeline_detail {
inline __attribute__((visibility("hidden"))) const char* namespace_of(const char* spelled) {
  return __builtin_strcmp(spelled, "TORCH_EXTENSION_NAME") ? spelled : ridgeline_namespace;
}
}  // namespace ridgeline_detail

#define RIDGELINE_REGISTER(Library, Registrar, kind, name, key, parameter, function)              \
  static void function(Library&);                                                                 \
  static const Registrar CONCAT(function, _registrar)(                                            \
      kind, &function, ridgeline_detail::namespace_of(STRINGIFY(name)), key, __FILE__, __LINE__); \
  static void function(Library& parameter)

#define RIDGELINE_LIBRARY(kind, name, key, parameter)                                             \
  RIDGELINE_REGISTER(torch::Library, torch::detail::TorchLibraryInit, torch::Library::kind, name, \
                     key, parameter, CONCAT(ridgeline_register_, __COUNTER__))

#define RIDGELINE_STABLE_LIBRARY(kind, name, key, parameter)                                 \
  RIDGELINE_REGISTER(torch::stable::detail::StableLibrary,                                   \
                     torch::stable::detail::StableTorchLibraryInit,                          \
                     torch::stable::detail::StableLibrary::Kind::kind, name, key, parameter, \
                     CONCAT(ridgeline_register_, __COUNTER__))

#define TORCH_LIBRARY_EXPAND(name, parameter) RIDGELINE_LIBRARY(DEF, name, std::nullopt, parameter)
#define TORCH_LIBRARY_IMPL_EXPAND(name, device, parameter) \
  RIDGELINE_LIBRARY(IMPL, name, std::make_optional(c10::DispatchKey::device), parameter)
#define STABLE_TORCH_LIBRARY_EXPAND(name, parameter) \
  RIDGELINE_STABLE_LIBRARY(DEF, name, nullptr, parameter)
#define STABLE_TORCH_LIBRARY_IMPL_EXPAND(name, device, parameter) \
  RIDGELINE_STABLE_LIBRARY(IMPL, name, STRINGIFY(device), parameter)

// torch.ops.load_library loads the library, so it needs no Python module and no Python headers.
#define REGISTER_EXTENSION(name)
