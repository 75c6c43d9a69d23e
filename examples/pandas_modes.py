"""Find and plot the modes in a pandas DataFrame. Needs pandas and matplotlib.

python examples/pandas_modes.py modes.png
"""

import sys

import matplotlib.pyplot as plt
import pandas as pd

import edgesketch
from edgesketch.testing import Pump

# Two days of a simulated pump. For a log of your own: pd.read_csv(path, index_col="time", parse_dates=True)
samples = Pump(rate_hz=0.1, start_s=1_767_225_600).read_for(2 * 86_400)
frame = pd.DataFrame(samples.values, columns=samples.channels, index=pd.to_datetime(samples.times, unit="s"))

sketch = edgesketch.Sketch(frame.columns)
sketch.update(frame, times=frame.index)
mode_ids = sketch.predict(frame)

figure, axes = plt.subplots(layout="constrained")
for mode in sketch.modes():
    label = f"{mode.id}: {mode.description} ({mode.share:.0%})"
    print(label)
    axes.scatter("current_a", "vibration_mm_s", data=frame[mode_ids == mode.id], s=3, label=label)
axes.set(xlabel="current (A)", ylabel="vibration (mm/s)")
axes.legend(markerscale=3, fontsize="small")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "modes.png")
