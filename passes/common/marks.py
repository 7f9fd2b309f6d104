"""The marks by which passes tell results that they must not undo."""

FOLDED = "folded"  # the node works on positions that were moved into another axis
KEPT_APART = "kept-apart"  # merging the node with its siblings would bring back the Slices that a pass removed
PARTIAL_SUM = "partial-sum"  # the node is a piece of a split convolution
SCALED = "scaled"  # the node's weights have absorbed a scale and a shift
SHUFFLED = "shuffled"  # the node stands, with a shuffle, for a ConvTranspose
UNSHUFFLED = "unshuffled"  # the node's stride does the work of a shuffle
