"""Fast twins for CUDA, in Triton. Each kernel sums a row in one fixed order, so bit-exact mode shares most of them."""
