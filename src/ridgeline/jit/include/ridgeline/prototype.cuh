// Compares a kernel's prototype with its `args`. The driver copies bytes and converts nothing,
// so each parameter has to have exactly the representation that the launcher passes.
#pragma once
#include "ridgeline/types.cuh"

// The toolkit's 16-bit floats, for sources that include their headers.
struct __half;
struct __nv_bfloat16;

namespace rl_prototype {

template <class Type> struct Bare {
  using type = Type;
};
template <class Type> struct Bare<const Type> : Bare<Type> {};
template <class Type> struct Bare<volatile Type> : Bare<Type> {};
template <class Type> struct Bare<const volatile Type> : Bare<Type> {};
template <class Type> struct Bare<Type* __restrict__> {
  using type = Type*;
};
template <> struct Bare<long long> {
  using type = long;
};
template <> struct Bare<unsigned long long> {
  using type = unsigned long;
};
template <> struct Bare<char> {
  using type = signed char;
};
template <> struct Bare<__half> {
  using type = rl_float16;
};
template <> struct Bare<__nv_bfloat16> {
  using type = rl_bfloat16;
};

template <class Left, class Right> constexpr bool same = false;
template <class Type> constexpr bool same<Type, Type> = true;

template <class Type, class = void> constexpr bool is_foreign_struct = false;
template <class Type>
constexpr bool is_foreign_struct<Type, decltype(void(static_cast<int Type::*>(nullptr)))> =
    !same<Type, rl_float16> && !same<Type, rl_bfloat16>;

template <class Given, class Wanted> constexpr bool fits = same<Given, Wanted>;
// A struct such as float4 is a deliberate view of the elements, and void is no claim at all.
template <class Given, class Wanted>
constexpr bool fits<Given*, Wanted*> =
    same<Given, typename Bare<Wanted>::type> || same<Given, void> ||
    same<typename Bare<Wanted>::type, void> || is_foreign_struct<typename Bare<Wanted>::type>;

// A tensor that the kernel writes must not arrive as const: most likely two args are swapped.
template <class Element> struct Written;
template <class Given, class Wanted>
constexpr bool fits<Written<Given>, Wanted*> = fits<Given*, Wanted*> && !same<Wanted, const Wanted>;

template <int index, class Given, class... Wanted> constexpr bool fits_at = true;
template <int index, class Given, class First, class... Rest>
constexpr bool fits_at<index, Given, First, Rest...> =
    index == 0 ? fits<Given, typename Bare<First>::type> : fits_at<index - 1, Given, Rest...>;

template <class Function> struct Of;
template <class... Wanted> struct Of<void (*)(Wanted...)> {
  static constexpr int count = sizeof...(Wanted);
  template <int index, class Given> static constexpr bool takes = fits_at<index, Given, Wanted...>;
};

}  // namespace rl_prototype
