// Renders the specification from charts.py in each data-chart attribute. It needs Plotly, times.js and style.css, but no server.
"use strict";

const drawCharts = (() => {
  // Further charts are drawn when they scroll into view.
  const MAX_EAGER_CHARTS = 30;
  // Plotly parses HTML tags in labels, and %{…} in templates.
  const escapeLabel = (label) => label.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
  // Plotly has no time zone support. It shows a string as it is, but shifts a number to the browser's zone.
  const toWallTime = (unixS) => formatWallTime(unixS * 1000);
  // In a log without timestamps, the time of a reading is its zero-based index.
  const getTimeAxis = (chart) =>
    chart.numbered ? { toX: (seconds) => seconds + 1, unit: 1, type: "linear" } : { toX: toWallTime, unit: 1000, type: "date" };

  function resolveColor(name, opacity = 1) {
    const probe = document.body.appendChild(document.createElement("i"));
    probe.style.color = `var(--${name})`;
    const [red, green, blue] = getComputedStyle(probe).color.match(/[\d.]+/g);
    probe.remove();
    return `rgba(${red},${green},${blue},${opacity})`;
  }

  const buildAxis = (overrides) => ({ gridcolor: resolveColor("line"), zeroline: false, automargin: true, fixedrange: true, ...overrides });

  function buildModesPlot(chart) {
    const traces = chart.series.map((series) => ({
      x: series.x,
      y: series.y,
      mode: "markers",
      marker: { size: series.size, color: resolveColor(series.colour), opacity: 0.65, line: { width: 0 } },
      hovertemplate: `${escapeLabel(series.name)}<br>%{x:.4~g}, %{y:.4~g}<extra></extra>`,
    }));
    const buildTitledAxis = (title) => buildAxis({ title: { text: escapeLabel(title), standoff: 8 } });
    return [traces, { xaxis: buildTitledAxis(chart.x), yaxis: buildTitledAxis(chart.y), hovermode: "closest" }];
  }

  function buildTimelinePlot(chart) {
    const { toX, unit, type } = getTimeAxis(chart);
    // A bar extends to the next one unless the gap is longer than the bar.
    const widths = chart.spans.map(([start, end], index) => {
      const next = chart.spans[index + 1]?.[0] ?? end;
      return unit * Math.max(next > start && next - end <= end - start ? next - start : end - start, 1);
    });
    const traces = chart.series.map((series) => ({
      type: "bar",
      x: chart.spans.map(([start]) => toX(start)),
      y: series.shares.map((fraction) => fraction || null),
      width: widths,
      offset: 0,
      marker: { color: resolveColor(series.colour), line: { width: 0 } },
      hovertemplate: `${escapeLabel(series.name)}: %{y:.0%}<extra></extra>`,
    }));
    const [first, last] = [chart.spans[0][0], chart.spans.at(-1)[1]];
    const range = first < last ? [toX(first), toX(last)] : undefined;
    const yaxis = buildAxis({ tickformat: ".0%", range: [0, 1], dtick: 0.5 });
    return [traces, { barmode: "stack", xaxis: buildAxis({ type, range }), yaxis }];
  }

  function buildBandPlot(chart) {
    const { toX, type } = getTimeAxis(chart);
    const segments = [[]];
    for (const point of chart.points) point[1] === null ? segments.push([]) : segments.at(-1).push(point);
    const outline = segments.flatMap((segment) => [
      ...segment.map(([time, , low]) => [toX(time), low]),
      ...segment.map(([time, , , high]) => [toX(time), high]).reverse(),
      [null, null],
    ]);
    const traces = [
      {
        x: outline.map(([time]) => time),
        y: outline.map(([, value]) => value),
        mode: "lines",
        fill: "toself",
        fillcolor: resolveColor("quiet", 0.2),
        // The outline keeps a band of zero height visible.
        line: { width: 1, color: resolveColor("quiet", 0.5) },
        hoverinfo: "skip",
      },
      {
        x: chart.points.map(([time]) => toX(time)),
        y: chart.points.map(([, value]) => value),
        customdata: chart.points.map((point) => point.slice(2)),
        mode: chart.points.length < 40 ? "lines+markers" : "lines",
        line: { color: resolveColor("link"), width: 1.6 },
        marker: { size: 4 },
        hovertemplate:
          `${escapeLabel(chart.line)}: %{y:.6~g}<br>` +
          `${escapeLabel(chart.band)}: %{customdata[0]:.6~g} to %{customdata[1]:.6~g}<extra></extra>`,
      },
    ];
    const [first, last] = [chart.points[0][0], chart.points.at(-1)[0]];
    const buildShapes = (spans, color) => {
      const style = { fillcolor: resolveColor(color, 0.14), line: { width: 1, color: resolveColor(color, 0.35) } };
      return spans.map((bounds) => {
        const [x0, x1] = bounds.map((time) => toX(Math.min(Math.max(time, first), last)));
        return { type: "rect", yref: "paper", x0, x1, y0: 0, y1: 1, ...style };
      });
    };
    const shapes = [...buildShapes(chart.gaps, "check"), ...buildShapes(chart.marks, "visit")];
    // With an automatic range, a channel that starts late or ends early would have its own time axis.
    const range = first < last ? [toX(first), toX(last)] : undefined;
    return [traces, { xaxis: buildAxis({ type, range, showgrid: false }), yaxis: buildAxis({ nticks: 5 }), shapes }];
  }

  const plotBuilders = { modes: buildModesPlot, timeline: buildTimelinePlot, band: buildBandPlot };

  function drawChart(element) {
    const renderKey = resolveColor("card") + element.dataset.chart;
    if (element.renderKey === renderKey) return;
    element.renderKey = renderKey;
    const chart = JSON.parse(element.dataset.chart);
    const [traces, layout] = plotBuilders[chart.kind](chart);
    const baseLayout = {
      margin: { l: 40, r: 8, t: 8, b: 24 },
      paper_bgcolor: resolveColor("card"),
      plot_bgcolor: resolveColor("card"),
      font: { color: resolveColor("quiet"), family: getComputedStyle(document.body).fontFamily, size: 11 },
      hoverlabel: { bgcolor: resolveColor("card"), bordercolor: resolveColor("line"), font: { color: resolveColor("text") } },
      hovermode: "x unified",
      showlegend: false,
      dragmode: false,
    };
    Plotly.react(element, traces, { ...baseLayout, ...layout }, { displayModeBar: false, responsive: true });
  }

  const observer = new IntersectionObserver((entries) => entries.forEach((entry) => entry.isIntersecting && drawChart(entry.target)), {
    rootMargin: "600px",
  });

  function drawAllCharts() {
    observer.disconnect();
    document.querySelectorAll("[data-chart]").forEach((element, index) => (index < MAX_EAGER_CHARTS ? drawChart(element) : observer.observe(element)));
  }

  addEventListener("DOMContentLoaded", drawAllCharts);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAllCharts);
  return drawAllCharts;
})();
