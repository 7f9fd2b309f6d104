"""Limits that keep a small file from costing unbounded time or memory."""

MAX_ELEMENTS = 2**33  # of any one tensor that a model declares or computes
MAX_COMPUTED_ELEMENTS = 2**26  # of a constant that we compute beyond the size of the data it comes from
MAX_VERIFIED_ELEMENTS = 2**30  # of any one tensor in a model that we run
MAX_NESTING = 16  # of subgraphs, and of function calls
MAX_EXPANDED_NODES = 5_000_000  # with every function call inlined
MAX_PROTOBUF_BYTES = 2**31 - 1
