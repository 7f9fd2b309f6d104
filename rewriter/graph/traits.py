"""What a pass declares about a rewrite, beyond the nodes that it removes and adds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """Targets, choosers, the tuner and the verifier read these, and never a pass's name.

    Attributes:
        required: TensorRT cannot build the model without the rewrite, so it is applied whatever it costs.
        neutral: TensorRT's parser makes the same rewrite itself. It opens the nodes to other passes at no cost, so it
            is applied unless it would grow the file by much.
        repairs: the codes of the findings that the rewrite is the right repair for, such as "dla-cbuf".
        proven_on: the GPU targets on which it was seen to pay. On another, an estimated gain only makes it worth
            tuning. None trusts the estimate on all.
        doubt: why it is not trusted on the other targets, as a clause for the remark.
        margin: the share of the affected time that it must be estimated to save; None for the target's own.
        least_gain_us: the microseconds that it must be estimated to save.
        partial_sums: it adds tensors that hold parts of a sum. They need INT8 scales, and are tried in FP16.
        rescales: the nodes that it copies see other values than their originals. They need INT8 scales of their own.
        composes: other rewrites of the same nodes stay possible after it, so it is not compared with them.
        marks: words without commas, left on every node that it adds. Copies inherit them and files keep them, so
            that a pass can tell its own results by `Node.marks`.
        prevents_overflow: the nodes that it replaces can overflow in FP16, and its own cannot. It is applied whatever
            it costs at the precisions fp16 and int8.
        resizes_layers: it gives every layer that it lists other sizes, and removes none. So it cannot save their
            launches, and is not even written for a long region whose time is little else.
        tidies: it only says the same more plainly. It is applied without being judged or timed, and `check` does not
            ask for it.
        by_value: what the pass finds depends on the weights' values, as with a bias of zeros. It waits until no other
            pass has anything left to do, so that plans fit retrained models. It counts only in a pass's `traits`.
    """

    required: bool = False
    neutral: bool = False
    repairs: tuple[str, ...] = ()
    proven_on: tuple[str, ...] | None = None
    doubt: str = ""
    margin: float | None = None
    least_gain_us: float = 0.0
    partial_sums: bool = False
    marks: tuple[str, ...] = ()
    composes: bool = False
    prevents_overflow: bool = False
    resizes_layers: bool = False
    tidies: bool = False
    by_value: bool = False
    rescales: bool = False

    def __post_init__(self) -> None:
        for name in ("repairs", "proven_on", "marks"):
            words = getattr(self, name)
            if words is None and name == "proven_on":
                continue
            if not isinstance(words, tuple) or not all(isinstance(word, str) and "," not in word for word in words):
                raise TypeError(f"the trait '{name}' must be a tuple of words without commas, not {words!r}")
