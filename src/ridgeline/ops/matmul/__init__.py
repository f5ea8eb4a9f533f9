"""Matrix products: a skeleton of scheduler, loaders, math, epilogue and storers."""
