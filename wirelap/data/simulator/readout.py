"""From the charge that reaches a wire to its waveform, and back through a deconvolution."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from wirelap.configs.training_simulation import SimulationConfig
from wirelap.data.simulator.pulses import Waves, keep_pulses

# The cut-offs, in MHz, of the filters that Wire-Cell applies to ProtoDUNE's signals.
_LOW_CUTS = {"loose_lf": 0.002, "tight_lf": 0.016}
_HIGH_CUT = 0.12
PULSES = "gauss"
WAVEFORM_TAGS = ("raw", *_LOW_CUTS, PULSES)

# A pulse is where a waveform passes one of these, in standard deviations of its noise.
_TIGHT, _LOOSE, _COLLECTED, _EDGE = 3.6, 10.0, 5.0, 1.0
_PAD = 2.5  # µs that are kept before and after it
_QUIETEST = 20.0  # electrons a µs: the noise that is assumed of a detector with less

# An electron passing an induction plane draws up to this share of its charge onto the plane, and
# gives it back. The pulse's area is that of a triangle over the two 5 mm gaps either side.
_INDUCED_SHARE = 0.7
_INDUCTION_TIME = 1.5  # µs
_COLLECTION_TIME = 0.5  # µs
INDUCTION_SPREAD = 0.7  # in pitches: the Gaussian over which that charge is shared between wires

MARGIN = 32  # ticks simulated before the first and after the last, for pulses that straddle them
_BLOCK = 64  # rows at a time, which stay in the cache


class Readout:
    """The response and the noise of the channels, as spectra."""

    def __init__(self, config: SimulationConfig) -> None:
        # At least one period of the lowest filter, or the noise that it lets in would be missing.
        shortest = max(config.ticks + 2 * MARGIN, round(1 / _LOW_CUTS["loose_lf"] / config.tick))
        self._length = -(-shortest // 256) * 256
        self._ticks = config.ticks
        frequency = np.fft.rfftfreq(self._length, config.tick)
        omega = 2 * np.pi * frequency
        rise = np.arange(self._length) * config.tick / config.shaping
        pulse = rise**5 * np.exp(5 * (1 - rise))
        shaper = np.fft.rfft(pulse)
        induced = 2 * _INDUCED_SHARE * _INDUCTION_TIME / (1 + (omega * _INDUCTION_TIME) ** 2)
        bipolar, unipolar = 1j * omega * induced, 1 / (1 + (omega * _COLLECTION_TIME) ** 2)
        smooth = np.exp(-0.5 * (frequency / _HIGH_CUT) ** 2)
        # A bipolar signal has no mean, so none can be recovered.
        undo = np.divide(smooth, bipolar, out=np.zeros_like(bipolar), where=frequency > 0)

        # Each is for (induction, collection). The noise enters before the shaper.
        self._fields = np.array([bipolar, unipolar], np.complex64)
        self._filters = {"raw": np.array([shaper, shaper], np.complex64)}
        for tag, cut in _LOW_CUTS.items():
            high_pass = -np.expm1(-((frequency / cut) ** 2))
            self._filters[tag] = np.array([undo * high_pass, smooth / unipolar], np.complex64)
        self._filters[PULSES] = np.array([undo, smooth / unipolar], np.complex64)
        self._tick = config.tick
        self._noise = [enc * np.sqrt(self._length / 2 / np.sum(pulse**2)) for enc in config.noise]

    def fill(
        self,
        layers: Mapping[str, NDArray[np.float32]],
        charge: NDArray[np.float32],
        rows: NDArray[np.intp],
        plane: int,
        random: np.random.Generator,
    ) -> None:
        """Fill `rows` of each tag's `(C, ticks)`, from `(C, ticks + 2 * MARGIN)` electrons."""
        kind = int(plane == 2)
        for start in range(0, len(rows), _BLOCK):
            block = rows[start : start + _BLOCK]
            shape = (len(block), self._fields.shape[1], 2)
            spectrum = random.standard_normal(shape, np.float32).view(np.complex64)[..., 0]
            spectrum *= np.float32(self._noise[plane])
            hit = charge[block].any(axis=1)
            spectrum[hit] += np.fft.rfft(charge[block[hit]], self._length) * self._fields[kind]
            for tag, layer in layers.items():
                waves: Waves = np.fft.irfft(spectrum * self._filters[tag][kind])
                if tag == PULSES:
                    waves = self._pulses(waves, spectrum, plane)
                layer[block] = waves[:, MARGIN : MARGIN + self._ticks]

    def _pulses(self, waves: Waves, spectrum: NDArray[np.complex64], plane: int) -> Waves:
        def significance(tag: str) -> Waves:
            response = self._filters[tag][int(plane == 2)]
            noise = 2 * self._noise[plane] * float(np.linalg.norm(response)) / self._length
            filtered = waves if plane == 2 else np.fft.irfft(spectrum * response)
            return filtered / np.float32(max(noise, _QUIETEST * self._tick))

        tight, margin = significance("tight_lf"), round(_PAD / self._tick)
        if plane == 2:
            return keep_pulses(waves, tight > _COLLECTED, tight > 1, margin, split=False)
        loose = significance("loose_lf")
        seeds, within = (tight > _TIGHT) | (loose > _LOOSE), (tight > 0.5) | (loose > _EDGE)
        return keep_pulses(waves, seeds, within, margin, split=True)
