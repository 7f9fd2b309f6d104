"""The user's model as the reference for one whose interface or opset is another."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

from rewriter.graph.borders import Borders
from rewriter.graph.feeds import Feed
from rewriter.graph.load import reload
from rewriter.graph.model import Model
from rewriter.graph.tensors import Array

Inference = Callable[[Feed], dict[str, Array]]


@dataclass(frozen=True)
class Original:
    """The steps at the borders are done in NumPy, so that they share no code with the nodes under test."""

    model: Model
    borders: Borders = field(default_factory=Borders)

    def runner(self, cleanup: ExitStack, wide: bool) -> Inference:
        from rewriter.runtime.runner import Runner
        from rewriter.runtime.variants import repeatable

        run = Runner(reload(self.model), cleanup, repeatable, wide)
        return lambda feed: self.borders.given(run(self.borders.fed(self.model, feed)))
