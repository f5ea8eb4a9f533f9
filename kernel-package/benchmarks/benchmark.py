from kernels.benchmarks import GeluAndMulBenchmark, SiluAndMulBenchmark


class SiluAndMul(SiluAndMulBenchmark):
    pass


class GeluAndMul(GeluAndMulBenchmark):
    pass
