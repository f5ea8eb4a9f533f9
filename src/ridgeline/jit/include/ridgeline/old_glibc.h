// For code that is shipped: binds what glibc has versioned again since 2.28 to its first version,
// so that a library built on a new system loads on an old one. Every later glibc keeps those.
#pragma once

// Including a header here would settle the feature macros before the kernel could.
#if __has_include(<gnu/libc-version.h>) && (defined(__x86_64__) || defined(__aarch64__))
#ifdef __x86_64__
#define RL_FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.2.5")
#else
#define RL_FIRST_VERSION(name) __asm__(".symver " #name "," #name "@GLIBC_2.17")
#endif
RL_FIRST_VERSION(pthread_create);
RL_FIRST_VERSION(pthread_join);
RL_FIRST_VERSION(pthread_once);
RL_FIRST_VERSION(exp);
RL_FIRST_VERSION(exp2);
RL_FIRST_VERSION(exp10);
RL_FIRST_VERSION(exp10f);
RL_FIRST_VERSION(fmod);
RL_FIRST_VERSION(fmodf);
RL_FIRST_VERSION(hypot);
RL_FIRST_VERSION(hypotf);
RL_FIRST_VERSION(log);
RL_FIRST_VERSION(log2);
RL_FIRST_VERSION(pow);
#endif
