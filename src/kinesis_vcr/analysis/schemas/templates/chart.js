const intervals = data.all.counts.map((_, interval) => interval);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

function appendSvg(parent, name, attributes, text = "") {
  const element = document.createElementNS(parent.namespaceURI, name);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function attachTooltip(element, getLines) {
  element.onpointermove = (event) => showTooltip(event, getLines());
  element.onpointerleave = hideTooltip;
}

const formatShare = (part, whole) => (part / whole < 0.005 ? "<1%" : `${Math.round((100 * part) / whole)}%`);
const formatSeriesShare = (label, part, whole) => `${label}: ${formatShare(part, whole)} (${formatCount(part)})`;
const formatIntervalStart = (interval) => formatTime(data.startMs + interval * data.intervalMs);

// Returns a series for each of the largest schemas, and one series for all the others.
function buildSeries() {
  const largest = data.schemas
    .slice(0, data.colourCount)
    .map((schema, n) => ({ ...schema, label: `Schema ID ${schema.id}`, colour: `colour-${n}` }));
  const others = {
    label: "Others",
    colour: "colour-other",
    records: data.all.records - sum(largest.map((schema) => schema.records)),
    counts: intervals.map((interval) => data.all.counts[interval] - sum(largest.map((schema) => schema.counts[interval]))),
  };
  return others.records ? [...largest, others] : largest;
}

// Scales `counts` to add up to `whole`. A nonzero count gets at least about `minimum`, so that it is visible.
function scaleWithMinimum(counts, whole, minimum) {
  const total = sum(counts);
  const parts = counts.map((count) => count && Math.max((whole * count) / total, minimum));
  return parts.map((part) => part && (part * whole) / sum(parts));
}

function drawPie(svg, series) {
  const toPoint = (turn, radius) => [radius * Math.sin(2 * Math.PI * turn), -radius * Math.cos(2 * Math.PI * turn)];
  let from = 0;
  scaleWithMinimum(series.map((entry) => entry.records), 1, 0.003).forEach((turn, n) => {
    const middle = from + turn / 2;
    // Two arcs, since a single arc cannot draw a full circle.
    const arcs = [middle, from + turn].map((to) => `A100 100 0 0 1 ${toPoint(to, 100)}`).join("");
    const slice = appendSvg(svg, "path", { class: series[n].colour, d: `M0 0L${toPoint(from, 100)}${arcs}Z` });
    attachTooltip(slice, () => [formatSeriesShare(series[n].label, series[n].records, data.all.records)]);
    const [x, y] = toPoint(middle, 68);
    if (turn >= 0.05) appendSvg(svg, "text", { x, y: y + 4 }, formatShare(series[n].records, data.all.records));
    from += turn;
  });
}

const formatBarPath = (x, bottom, width, height) => (height ? `M${x} ${bottom}h${width}v${-height}h${-width}Z` : "");

function drawTimeline(svg, series) {
  const left = 38, top = 8, width = 760, height = 218, intervalWidth = width / intervals.length;
  for (const percent of [0, 25, 50, 75, 100]) {
    const y = top + height * (1 - percent / 100);
    appendSvg(svg, "line", { class: "grid", x1: left - 3, x2: left + width, y1: y, y2: y });
    appendSvg(svg, "text", { x: left - 6, y: y + 4, "text-anchor": "end" }, `${percent}%`);
  }
  const stacks = intervals.map((interval) => scaleWithMinimum(series.map((entry) => entry.counts[interval]), height, 2));
  series.forEach((entry, n) => {
    const bars = stacks.map((stack, interval) => formatBarPath(left + interval * intervalWidth, top + height - sum(stack.slice(0, n)), intervalWidth, stack[n]));
    appendSvg(svg, "path", { class: entry.colour, d: bars.join("") });
  });
  const middle = intervals.length > 2 ? [[Math.floor(intervals.length / 2), "middle"]] : [];
  for (const [interval, anchor] of [[0, "start"], ...middle, [intervals.length, "end"]]) {
    appendSvg(svg, "text", { x: left + interval * intervalWidth, y: top + height + 18, "text-anchor": anchor }, formatIntervalStart(interval));
  }
  for (const interval of intervals) {
    const present = series.filter((entry) => entry.counts[interval]);
    const lines = present.map((entry) => formatSeriesShare(entry.label, entry.counts[interval], data.all.counts[interval]));
    const target = appendSvg(svg, "rect", { class: "step", x: left + interval * intervalWidth, y: top, width: intervalWidth, height });
    attachTooltip(target, () => [formatIntervalStart(interval), ...(lines.length ? lines : ["No record with a schema"])]);
  }
}

// Draws a schema's share over time, scaled to its own peak so that a rare schema is visible.
function drawSparkline(svg, schema) {
  const shares = intervals.map((interval) => schema.counts[interval] && schema.counts[interval] / data.all.counts[interval]);
  const peak = Math.max(...shares), width = 200 / intervals.length;
  const bars = shares.map((share, interval) => formatBarPath(interval * width, 28, width, share && Math.max((28 * share) / peak, 2)));
  appendSvg(svg, "path", { d: bars.join("") });
}

const series = buildSeries();
for (const svg of document.querySelectorAll("#pie")) drawPie(svg, series);
for (const svg of document.querySelectorAll("#timeline")) drawTimeline(svg, series);
document.querySelectorAll(".spark").forEach((svg, row) => drawSparkline(svg, data.schemas[row]));
