"""`--fit-int8`: a Q/DQ model is quantized anew, with its own ranges, in the form that TensorRT runs in INT8."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from rewriter.api import interface
from rewriter.api.settings import Settings
from rewriter.api.without_quantizers import large_error, missing_scales, plain_for, worst
from rewriter.config.choices import is_dla
from rewriter.convert.pair_places import completed
from rewriter.convert.pairs import with_quantizers
from rewriter.convert.scales import Scales
from rewriter.errors import InputError
from rewriter.graph.feeds import Feed, checked_inputs
from rewriter.graph.inputs import Shapes, shape_sets
from rewriter.graph.load import reload
from rewriter.graph.model import Model
from rewriter.graph.weight_grids import INT8_MAX
from rewriter.report.records import Finding
from rewriter.report.report import Facts
from rewriter.text import counted

FLAG, CODE = "--fit-int8", "fit-int8"


def _require_usable(settings: Settings) -> None:
    if settings.fix:
        raise InputError(f"--fix makes only exact changes, and {FLAG} is lossy; use optimize")
    if settings.calibration_cache is not None:
        raise InputError(f"{FLAG} keeps Q/DQ nodes, and --calibration-cache removes them; give only one")
    if is_dla(settings.target):
        raise InputError(f"{FLAG} is for a GPU; for the DLA, give --calibration-cache")
    if settings.precision not in (None, "int8"):
        raise InputError(f"{FLAG} is for an INT8 build, not {settings.precision}; give --precision int8")


class Fitting:
    """One conversion. `model` is the fitted model, which a run then cuts and rewrites."""

    def __init__(self, quantized: Model, settings: Settings) -> None:
        _require_usable(settings)
        self._quantized, self._settings = quantized, settings
        self._plain = plain_for(FLAG, quantized)
        self._measured: dict[str, float] = {}
        scales = Scales(self._plain.model.graph, self._plain.scales)
        scales.complete()
        self._places = completed(self._plain, scales.current(), self._measure)
        if not self._places.layers:
            raise InputError(f"{FLAG} cannot convert this model: no convolution or matrix product reads quantized data")
        fitted = with_quantizers(self._plain.model, self._places)
        self.model, self._rounded = fitted.model, fitted.rounded

    @staticmethod
    def asked_for(quantized: Model, settings: Settings) -> Fitting | None:
        return Fitting(quantized, settings) if settings.fit_int8 else None

    @functools.cached_property
    def _feeds(self) -> list[Feed]:
        """The user's data, as the model takes it before its inputs are changed."""
        if self._settings.inputs is None:
            return []
        changed, borders = interface.bordered(reload(self._quantized), self._settings)
        return [borders.fed(self._quantized, feed) for feed in checked_inputs(changed, self._settings.inputs)]

    def _measure(self, names: list[str]) -> Mapping[str, float]:
        if not self._feeds:
            return {}
        from rewriter.verify import quantization

        peaks = quantization.peaks(reload(self._plain.model), names, self._feeds)
        self._measured |= peaks
        return {name: peak / INT8_MAX for name, peak in peaks.items()}

    def findings(self) -> list[Finding]:
        """For `check`."""
        return [Finding(CODE, "note", "", f"the findings are about the model as {FLAG} leaves it"), *self._missing()]

    def _missing(self) -> list[Finding]:
        return missing_scales(self._places.missing[::-1], self._settings.inputs is not None)

    def finish(self, facts: Facts, shapes: Shapes | None) -> None:
        """For `optimize`: measure the loss, and report it."""
        from rewriter.verify import quantization

        section: dict[str, Any] = {
            "layers": len(self._places.layers),
            "pairs": len(self._places.readers),
            "asymmetric": self._plain.asymmetric,
            "restored": self._plain.restored,
            "rounded_weights": self._rounded,
            "measured": list(self._measured),
            "missing": self._places.missing,
            "errors": None,
        }
        if self._settings.verify:
            feeds, fitted = self._feeds, reload(self.model)
            data = feeds or [quantization.random_feed(fitted, shape_sets(fitted, shapes)[0], self._plain.input_ranges)]
            errors = quantization.errors(reload(self._quantized), fitted, data)
            section["errors"] = {"data": "given" if feeds else "random", "fitted": errors}
            facts.findings += large_error(errors.values(), bool(feeds))
        facts.sections["fit"] = section
        facts.conversions[FLAG] = "quantize it anew for TensorRT, which is lossy; see the notes"
        facts.notes += _notes(section)
        facts.findings += self._missing()


def _notes(section: dict[str, Any]) -> list[str]:
    if (errors := section["errors"]) is None:
        loss = "the error was not measured"
    else:
        loss = (
            f"on {errors['data']} inputs, the relative L2 error against the Q/DQ model is {worst(errors['fitted'])}; "
            "the rewrites were verified against the fitted model"
        )
    done = {
        f"made {counted(section['asymmetric'], 'range')} symmetric": section["asymmetric"],
        f"restored {counted(section['restored'], 'Relu or Clip node')}": section["restored"],
        f"rounded the weights of {counted(section['rounded_weights'], 'layer')}": section["rounded_weights"],
        f"measured {counted(len(section['measured']), 'range')} on --inputs": section["measured"],
        f"placed {counted(section['pairs'], 'Q/DQ pair')} for {counted(section['layers'], 'layer')}": True,
    }
    return [f"fitted the model to INT8, which is lossy: {loss}", f"{FLAG} {', '.join(filter(done.get, done))}"]
