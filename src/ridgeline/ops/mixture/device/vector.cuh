// What a thread moves with one load or store.
#pragma once

template <class Element> struct alignas(LENGTH * sizeof(Element)) Vector {
  Element at[LENGTH];
};
